"""Notes on what the checked cases could not have shown."""

from collections.abc import Iterator

import numpy as np

from pg_jax._util.trees import flatten
from pg_jax.networks.memory import has_memory
from pg_jax.objectives.reading import usual_group
from pg_jax.verification.problems.tabular import TableWorld
from pg_jax.verification.problems.world import World
from pg_jax.verification.reporting.case import Case
from pg_jax.verification.reporting.formatting import listed, percent


def caveats(cases: list[Case], is_biased: bool) -> Iterator[str]:
    """Where the way that the question was put may have decided the verdict."""
    worlds = [case.world for case in cases]
    if is_biased:
        if any(usual_group(world.objective) and not world.group_size for world in worlds):
            yield "The objective is of episodes from one start, but these share none. Pass group_size."
        return
    if all(world.batch_size == 1 for world in worlds):
        yield "Only B = 1 was checked, where no bias from comparing episodes can show."
    if all(world.batch_size == world.group_size for world in worlds):
        yield "Each batch was one group, where no bias from mixing groups can show. Raise batch_size."
    if all(map(_is_at_its_reference, worlds)):
        yield "The reference is the policy itself, where every KL term has a gradient of 0. Use another."
    if any(has_memory(world.function) and world.collector.resets for world in worlds):
        yield (
            "Not covered: in training, a segment's first carry was made by earlier parameters. Where it "
            "begins in mid-episode the gradient also stops there, which only a table can show."
        )
    tables = [world for world in worlds if isinstance(world, TableWorld)]
    if tables and all(each.collector.resets and not each.meets_reset for each in tables):
        yield "No reset falls inside these segments, so no mistake at one can show. Raise num_steps."


def sampled_aside(aside: list[Case], kept: list[Case]) -> list[str]:
    """A note on the cases that could only be sampled, showed no bias, and are left out of the verdict."""
    if not aside:
        return []
    why = {
        "keys": "The estimate depends on batch.key",
        "orders": "The estimate depends on the order of the columns",
        "batches": "Some batches were too many to list",
    }[aside[0].evidence.sampled]
    sizes = sorted({case.batch_size for case in aside} - {case.batch_size for case in kept})
    among = f", all those at B = {listed(list(map(str, sizes)))} among them" if sizes else ""
    least, *_, most = (percent(bound) for bound in sorted(2 * [case.ruled_out for case in aside]))
    return [
        f"{why}, so {len(aside)} further cases were sampled{among}. They showed no bias, and the verdict "
        f"leaves them out. The sharpest rules out a bias above {least}, and the weakest above {most}."
    ]


def _is_at_its_reference(world: World) -> bool:
    is_needed = world.objective is not None and world.objective.needs_reference
    return is_needed and np.array_equal(flatten(world.params), flatten(world.reference))
