"""From the evidence to a verdict, a diagnosis and a table."""
