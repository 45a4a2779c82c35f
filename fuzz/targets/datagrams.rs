//! Runs [`tagwire_fuzz::datagrams`].

#![cfg_attr(fuzzing, no_main)]

tagwire_fuzz::target!(datagrams);
