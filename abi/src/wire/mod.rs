//! What travels on an InfiniBand link.
