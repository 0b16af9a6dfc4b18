//! Feeds [`mthca_fuzz::switch`].

#![cfg_attr(fuzzing, no_main)]

mthca_fuzz::target!(switch);
