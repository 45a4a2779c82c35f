//! Runs [`tagwire_fuzz::packets`].

#![cfg_attr(fuzzing, no_main)]

tagwire_fuzz::target!(packets);
