//! Typed firmware commands for Mellanox InfiniHost InfiniBand cards.
