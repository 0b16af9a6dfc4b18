//! Feeds [`mthca_fuzz::mad`].

#![cfg_attr(fuzzing, no_main)]

mthca_fuzz::target!(mad);
