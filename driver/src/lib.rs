//! Userspace driver and safe verbs for Mellanox InfiniHost InfiniBand cards.
