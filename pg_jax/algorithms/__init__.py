"""Learning algorithms: pytrees with `init` and `step`, whose floats are leaves and whose shapes are static."""
