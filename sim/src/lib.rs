//! Simulated Mellanox InfiniHost InfiniBand cards.
