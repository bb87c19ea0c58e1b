"""From an environment and a policy to a `Batch`."""
