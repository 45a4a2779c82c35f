//! Runs [`tagwire_fuzz::cards`].

#![cfg_attr(fuzzing, no_main)]

tagwire_fuzz::target!(cards);
