//! Runs [`tagwire_fuzz::ethernet`].

#![cfg_attr(fuzzing, no_main)]

tagwire_fuzz::target!(ethernet);
