//! Runs [`tagwire_fuzz::operations`].

#![cfg_attr(fuzzing, no_main)]

tagwire_fuzz::target!(operations);
