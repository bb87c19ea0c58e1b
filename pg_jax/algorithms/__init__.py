"""Learning algorithms: pytrees with `init` and `step`, with floats as leaves and static shapes."""
