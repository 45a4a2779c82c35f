//! Runs [`tagwire_fuzz::shm_ring`].

#![cfg_attr(fuzzing, no_main)]

tagwire_fuzz::target!(shm_ring);
