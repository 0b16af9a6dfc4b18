//! Feeds [`mthca_fuzz::registers`].

#![cfg_attr(fuzzing, no_main)]

mthca_fuzz::target!(registers);
