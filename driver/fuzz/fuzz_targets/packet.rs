//! Feeds [`mthca_fuzz::packet`].

#![cfg_attr(fuzzing, no_main)]

mthca_fuzz::target!(packet);
