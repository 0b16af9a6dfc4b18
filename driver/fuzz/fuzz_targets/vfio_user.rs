//! Feeds [`mthca_fuzz::vfio_user`].

#![cfg_attr(fuzzing, no_main)]

mthca_fuzz::target!(vfio_user);
