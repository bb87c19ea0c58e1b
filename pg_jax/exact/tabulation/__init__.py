"""From an environment to its exact table."""
