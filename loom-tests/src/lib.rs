//! loom models of the driver's lock-free rings.
