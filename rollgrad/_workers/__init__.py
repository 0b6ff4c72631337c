"""Groups of environments in other processes: the pool, and its two transports."""
