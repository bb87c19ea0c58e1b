"""An estimator's bias as the acting policy falls behind, as it does when a batch is used again."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.optimize import brentq
from scipy.special import rel_entr

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.configured import Configured
from pg_jax.exact.policies import Parameters
from pg_jax.surrogate import is_loss
from pg_jax.types import Params
from pg_jax.verification.methods.bounds import norm
from pg_jax.verification.methods.choice import measure
from pg_jax.verification.methods.job import Job, Options
from pg_jax.verification.problems.tabular import TableWorld
from pg_jax.verification.problems.world import World

# Around the KL of one update of PPO, which is usually 0.01.
_USUAL = 0.001, 0.01, 0.1
_DOUBLINGS, _SHORT = 60, 4
# The part of the sampling budget for each.
_SHARE = 1 / 8


class Behind(NamedTuple):
    """The bias where the acting policy is a mean `kl` per step behind, back along the exact gradient.

    Attributes:
        ratio_range: The least and greatest probability ratio of a step.
        detectable_bias: The margin on `relative_bias`; 0 unless it was sampled.
    """

    kl: float
    ratio_range: tuple[float, float]
    relative_bias: float
    detectable_bias: float


def read_behind(given: Any, estimators: list[Configured], has_table: bool) -> tuple[float, ...]:
    """The KLs that the caller asks for. By default a loss gets three, and any other estimator none."""
    if given is None:
        return _USUAL if has_table and any(map(is_loss, estimators)) else ()
    given = given.split(",") if isinstance(given, str) else np.ravel(np.asarray(given, object))
    kls = tuple(checks.number("Each KL of behind", kl, 1e-12, 100) for kl in given)
    if kls and not has_table:
        raise InputError("behind= steps back along the exact gradient of a TabularMDP. Here, use behaviour=.")
    return kls


def richness(world: World, critic: str) -> tuple[float, ...]:
    """Greatest for the best case to measure in: plain, of a few steps, and with many possible columns."""
    assert isinstance(world, TableWorld)
    is_plain = not (world.off_policy or world.is_extra or world.collector.resets)
    return is_plain, world.longest <= _SHORT, world.longest > 1, critic == "exact", world.num_columns


def falling_behind(
    world: World, jobs: list[Job], kls: tuple[float, ...], options: Options
) -> list[tuple[Behind, ...]]:
    """For each job, its bias at each of `kls`. All jobs share a critic and a target."""
    if not kls:
        return [()] * len(jobs)
    assert isinstance(world, TableWorld)
    jobs, table = [job._replace(share=_SHARE) for job in jobs], []
    options = dataclasses.replace(options, method="sampling" if options.method == "sampling" else None)
    for wanted in kls:
        behaviour, kl = _earlier(world, world.targets(jobs[0].critic, jobs[0].time_limit)[0], wanted)
        stale = dataclasses.replace(world, behaviour=behaviour)
        table.append(
            [
                Behind(kl, stale.ratio_range, found.relative_bias, found.radius / found.unit)
                for found in measure(stale, jobs, options)
            ]
        )
    return list(zip(*table))


def _earlier(world: TableWorld, gradient: np.ndarray, wanted: float) -> tuple[Params, float]:
    """Parameters back along `gradient` [P] at a KL of `wanted`, or as near as any comes; and their KL."""
    uphill = Parameters(world.params).unravel(gradient / (norm(gradient) or 1))
    visits = world.chain.visits(world.gamma)

    def back(distance: float) -> Params:
        return jax.tree.map(lambda x, up: np.asarray(x - distance * up, x.dtype), world.params, uphill)

    def excess(distance: float) -> float:
        acting = world.policy_table(back(distance))[1]
        return float(np.average(rel_entr(acting, world.probs).sum(axis=1), weights=visits)) - wanted

    far = next((x for x in 2.0 ** np.arange(-20, _DOUBLINGS - 20) if excess(x) > 0), None)
    distance = brentq(excess, 0, far, xtol=1e-6 * far) if far else 1.0
    return back(distance), excess(distance) + wanted
