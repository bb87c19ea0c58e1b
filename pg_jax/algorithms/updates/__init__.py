"""Update rules: from one batch's `Problem` to new parameters. A new rule subclasses `Update`."""

from pg_jax.algorithms.updates.descent import descend
from pg_jax.algorithms.updates.problem import History, Learners, Problem, Samples
from pg_jax.algorithms.updates.rules import Clipped, Minibatched, Update

__all__ = ["Clipped", "History", "Learners", "Minibatched", "Problem", "Samples", "Update", "descend"]
