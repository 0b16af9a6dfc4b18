//! Feeds [`mthca_fuzz::descriptor`].

#![cfg_attr(fuzzing, no_main)]

mthca_fuzz::target!(descriptor);
