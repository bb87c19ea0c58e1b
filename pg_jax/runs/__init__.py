"""Training runs and sweeps: the one loop, and where it runs."""
