"""Ascent on the exact gradient: the curve that an estimator with no noise would give."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from pg_jax._util.checks import InputError, count, number
from pg_jax._util.precision import float64, widen
from pg_jax._xla.compiling import jit
from pg_jax._xla.tracing import keyed_on, new_key, same_code
from pg_jax.exact import evaluation
from pg_jax.exact.curvature import natural_gradient
from pg_jax.exact.models.lqg import LQG
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.exact.theorem import undiscounted_steps


class Ascent(NamedTuple):
    """The last `params`, and the `objective` [updates + 1] at the start and after each update."""

    params: Any
    objective: np.ndarray


@same_code()
def ascend(
    mdp: TabularMDP | LQG,
    policy: Any,
    params: Any,
    *,
    gamma: float,
    learning_rate: float | None = None,
    updates: int = 100,
    natural: bool = False,
    optimizer: Any = None,
    discount_steps: bool = True,
    objective: Any = None,
    reference: Any = None,
) -> Ascent:
    """Follow the exact gradient, or with `natural` the exact natural gradient, in float64.

    The `Ascent` has the last parameters, a pytree like `params`, and the objective [updates + 1].

    Args:
        optimizer: An optax function of the learning rate, such as `optax.adam`, or a finished optimizer.
            By default the steps are plain: `params + learning_rate * gradient`.
        discount_steps: False follows the field that leaves out `gamma^t`, and still reports the objective.
        objective, reference: As in `pg.exact.objective`, for the plain gradient.
    """
    updates = count("updates", updates, 0)
    if natural and not discount_steps:
        raise InputError("The natural gradient is that of the objective, so it needs discount_steps=True.")
    aim = {"objective": objective, "reference": reference}
    if objective is not None and (natural or not discount_steps):
        raise InputError(
            "With an objective, ascend follows its plain gradient: leave natural and discount_steps out."
        )
    if optimizer is None or callable(optimizer):
        optimizer = (optimizer or optax.sgd)(number("learning_rate", learning_rate, 0))
    elif learning_rate is not None:
        raise InputError(
            "This optimizer has its own learning rate. Pass optax.adam itself, or no learning_rate."
        )
    direction: Any = functools.partial(evaluation.gradient, **aim)
    if natural or not discount_steps:
        direction = natural_gradient if natural else undiscounted_steps

    @jit
    def update(params: Any, state: Any, uphill: Any) -> tuple[Any, Any]:
        changes, state = optimizer.update(jax.tree.map(jax.numpy.negative, uphill), state, params)
        return optax.apply_updates(params, changes), state

    params = widen(params)
    curve = [evaluation.objective(mdp, policy, params, gamma=gamma, **aim)]
    with float64():
        state, key = optimizer.init(params), new_key()
        for _ in range(updates):
            uphill = direction(mdp, policy, params, gamma=gamma)
            with keyed_on(key):
                params, state = update(params, state, uphill)
            curve.append(evaluation.objective(mdp, policy, params, gamma=gamma, **aim))
    return Ascent(widen(params), np.array(curve))
