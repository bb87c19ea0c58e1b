"""Environments whose gradient is known: finite MDPs and LQG."""
