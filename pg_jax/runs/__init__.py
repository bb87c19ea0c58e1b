"""Training runs and sweeps: the one loop, where it runs, what is stored, and what is made of the results."""
