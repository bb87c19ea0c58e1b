"""From the arguments of `train` and `sweep` to checked groups of runs, before anything compiles."""
