"""Where an estimator is checked: an environment, a policy and a collector, with the exact target."""
