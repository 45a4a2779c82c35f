//! Runs [`tagwire_fuzz::frames`].

#![cfg_attr(fuzzing, no_main)]

tagwire_fuzz::target!(frames);
