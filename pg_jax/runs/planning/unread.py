"""Refusing a grid over a setting that no program reads, whose points would all give the same runs."""

import functools
import numbers
from typing import Any

import jax
import numpy as np

from pg_jax._util.checks import InputError
from pg_jax._xla.jaxprs import inputs_read, inputs_used
from pg_jax._xla.tracing import keyed_on, same_code
from pg_jax.fingerprints import is_built_in, one_step
from pg_jax.runs.loop import Loop
from pg_jax.runs.planning.experiment import Experiment
from pg_jax.runs.planning.groups import flat


@same_code()
def check_grid_is_read(experiment: Experiment) -> None:
    """A setting passes if it matters at any point. Estimators, algorithms and other code always pass."""
    grid, loops = experiment.grid, {loop.structure: loop for loop, _ in experiment.traced}
    reads = functools.cache(_leaves_read)

    def program_at(changes: dict[str, Any]) -> tuple[Loop, list[bytes]] | None:
        """None for a point that is not like any of the grid's."""
        try:
            structure, leaves = flat(experiment.algorithm, experiment.env, changes)
        except InputError:
            return None
        if (loop := loops.get(structure)) is None:
            return None
        return loop, [leaf.tobytes() for leaf, is_read in zip(leaves, reads(loop)) if is_read]

    def matters(changes: dict[str, Any], name: str, values: list[Any]) -> bool:
        first = program_at(changes)
        for other in (program_at(changes | {name: value}) for value in values):
            if first is None or other is None or first[1] != other[1]:
                return True
            if first[0] is not other[0] and first[0].whole_code != other[0].whole_code:
                return True
        return False

    starts = [grid.changes(group.points[0]) for group in experiment.groups]
    for name, column in grid.columns.items():
        if len(column.values) < 2 or name == "estimator" or not all(map(_is_plain, column.values)):
            continue
        values = column.values if column.numbers is None else [min(column.values), max(column.values)]
        tried = [changes for changes in starts if name in changes]
        if tried and not any(matters(changes, name, values) for changes in tried):
            raise InputError(
                f"The grid varies {name}, but training on {experiment.env.name} never reads it with these "
                "settings, so all its values would give the same runs. Leave it out, or vary what is read, "
                "such as a parameter that was worked out from it."
            )


def _leaves_read(loop: Loop) -> np.ndarray:
    """A mask over the leaves of (algorithm, env)."""
    count = len(loop.structure.leaves)
    read = np.any([inputs_used(program)[:count] for program in loop.programs], axis=0)
    if is_built_in(type(loop.algorithm)):
        # In a `while` loop, all that is passed to a jitted function counts as read. One step shows better.
        with keyed_on(loop.key):
            read[count - len(jax.tree.leaves(loop.env)) :] = inputs_read(one_step, loop.env)(True)
    return read


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | numbers.Number)
