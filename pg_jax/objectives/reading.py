"""Reading `objective=`, and which batches an objective can be estimated from."""

import re
from collections.abc import Callable
from typing import Any

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax.objectives import best_of, entropy_regularized, kl_regularized, of_episodes
from pg_jax.types import Collector, EpisodeObjective, Objective, StepObjective

_BY_NAME: dict[str, tuple[Callable[[Any], Objective], str]] = {
    "entropy_regularized": (entropy_regularized, "alpha"),
    "kl_regularized": (kl_regularized, "beta"),
    "best_of": (best_of, "k"),
}


def read_objective(given: Any) -> Objective | None:
    """From an objective, a function of listed episodes, or text such as "best_of(4)". None is the return."""
    if checks.is_none(given) or (isinstance(given, str) and given.strip().lower() == "return"):
        return None
    if isinstance(given, StepObjective | EpisodeObjective):
        return given
    if any(given is make for make, _ in _BY_NAME.values()):
        given = given.__name__
    if isinstance(given, str):
        name, _, inside = given.strip().removesuffix(")").partition("(")
        name = checks.choice("objective", name, _BY_NAME)
        make, setting = _BY_NAME[name]
        if not inside.strip():
            raise InputError(f"The objective {name} needs its {setting}, as in {name}(2).")
        return make(re.sub(rf"^\s*{setting}\s*=", "", inside, flags=re.IGNORECASE))
    if not callable(given):
        raise InputError(f"objective must be one from pg.objectives or a function, not {given!r:.80}.")
    return of_episodes(given)


def usual_group(objective: Objective | None) -> int | None:
    """The size of group to check `objective` in, where the caller gives no sizes."""
    least = objective.least_group if isinstance(objective, EpisodeObjective) else 1
    return 2 * least if least > 1 else None


def require_batches_for(objective: Objective | None, collector: Collector, time_limit: str) -> None:
    """Refuses batches that cannot serve `objective`. A `num_envs` of 0 is left open."""
    if not isinstance(objective, EpisodeObjective):
        return
    if collector.resets:
        raise InputError(
            f"{objective.name} is a function of whole episodes, but these batches are {collector.kind}. Use "
            "pg.reinforce or pg.grpo, or outside a recipe leave num_steps out."
        )
    if time_limit != "terminal":
        raise InputError(
            f'{objective.name} is a function of whole episodes, so it needs time_limit="terminal".'
        )
    size = collector.group_size or collector.num_envs
    if 0 < size < objective.least_group:
        raise InputError(
            f"{objective.name} needs k = {objective.least_group} episodes from one start, but k is above the "
            f"group size, {size}. Raise group_size, or lower k."
        )
