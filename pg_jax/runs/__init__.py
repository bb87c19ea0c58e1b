"""Training runs and sweeps: the one loop, where it runs, what is stored, and what is made of the results."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["plots", "stats"])
