//! Runs [`tagwire_fuzz::text`].

#![cfg_attr(fuzzing, no_main)]

tagwire_fuzz::target!(text);
