"""What is kept on disk: the results folder, its identity, checkpoints and policies."""
