"""The exact objective, its gradient, values and occupancy. Results are NumPy float64."""

from typing import Any

import jax
import numpy as np

from pg_jax._util.checks import InputError, number
from pg_jax._xla.tracing import keyed_on, new_key
from pg_jax.exact.chain import Chain, time_table
from pg_jax.exact.differentiable import Differentiable
from pg_jax.exact.histories import without_memory
from pg_jax.exact.models.lqg import LQG
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.exact.objectives import Evaluation, reference_table, require_no_tail, require_reference
from pg_jax.exact.policies import StatePolicy, gradient_of
from pg_jax.fingerprints import is_built_in
from pg_jax.limits import check_horizon
from pg_jax.objectives.reading import read_objective
from pg_jax.types import Objective


def objective(
    mdp: TabularMDP | LQG,
    policy: Any,
    params: Any,
    *,
    gamma: float,
    normalized: bool = False,
    tail: Any = None,
    objective: Any = None,
    reference: Any = None,
) -> Any:
    """`J = E sum_t gamma^t r_t`, up to the MDP's horizon if it has one: a scalar.

    Args:
        mdp: A `TabularMDP` or an `LQG`.
        policy: `policy(params, obs) -> distribution` for one observation, or any network. One with
            memory, such as a `pg.Recurrent`, needs an MDP whose histories are few enough to list.
        params: Any pytree. Under x64 it may be traced by `jit`, `grad` or `vmap`.
        gamma: The discount. With no horizon, 1 needs episodes that are certain to end.
        normalized: Multiply by `1 - gamma`.
        tail: Frozen values [S], paid at the time limit: the target of `time_limit="bootstrap"`.
        objective: One of `pg.objectives`, in place of the return. It needs a `TabularMDP`.
        reference: The reference policy's parameters, a pytree like `params`.
    """
    scale, wanted = normalizer(gamma, normalized), _read(objective, mdp, reference)
    if isinstance(mdp, LQG):
        return scale * mdp.objective(policy, params, gamma=gamma, tail=tail)
    mdp, policy, tail = without_memory(mdp, policy, tail)
    at_states = StatePolicy(mdp, policy, params)
    table = reference_table(at_states, reference)
    if at_states.params.traced:
        with keyed_on(at_states.code):
            return scale * _traced(at_states, gamma, tail, wanted, table)(at_states.params.tree)
    return scale * Evaluation(wanted, mdp, at_states.logits, table, gamma, tail).value


def gradient(
    mdp: TabularMDP | LQG,
    policy: Any,
    params: Any,
    *,
    gamma: float,
    normalized: bool = False,
    tail: Any = None,
    objective: Any = None,
    reference: Any = None,
) -> Any:
    """The gradient of `objective`, which has the same arguments: a pytree like `params`.

    By the adjoint method: one pass for the values, one for the visits, and one back through the policy.
    """
    scale, wanted = normalizer(gamma, normalized), _read(objective, mdp, reference)
    if isinstance(mdp, LQG):
        return jax.tree.map(lambda leaf: scale * leaf, mdp.gradient(policy, params, gamma=gamma, tail=tail))
    mdp, policy, tail = without_memory(mdp, policy, tail)
    at_states = StatePolicy(mdp, policy, params)
    table = reference_table(at_states, reference)
    if at_states.params.traced:
        with keyed_on(at_states.code, "" if is_built_in(wanted) else new_key()):
            uphill = gradient_of(_traced(at_states, gamma, tail, wanted, table), at_states.params.tree)
        return jax.tree.map(lambda leaf: scale * leaf, uphill)
    return at_states.pull_back(
        scale * Evaluation(wanted, mdp, at_states.logits, table, gamma, tail).logit_gradient
    )


def _read(objective: Any, mdp: TabularMDP | LQG, reference: Any) -> Objective | None:
    wanted = read_objective(objective)
    if wanted is not None and isinstance(mdp, LQG):
        raise InputError(f"{wanted.name} has an exact value on a TabularMDP, but not on an LQG.")
    require_reference(wanted, reference)
    return wanted


def _traced(
    at_states: StatePolicy, gamma: float, tail: Any, wanted: Objective | None, reference: np.ndarray | None
) -> Differentiable:
    require_no_tail(wanted, tail)
    return Differentiable.of(at_states, gamma, tail).aimed_at(wanted, at_states.mdp, reference)


def values(
    mdp: TabularMDP, policy: Any, params: Any, *, gamma: float, tail: Any = None, by_time: bool = False
) -> np.ndarray:
    """V [S] at time 0, or with `by_time` at every time: [H + 1, S], whose last row is `tail`.

    It is 0 in terminal states. At gamma = 1 it is NaN in unvisited states that collect rewards for ever.
    """
    chain = StatePolicy(mdp, policy, params).chain(gamma, tail)
    return chain.values_by_time() if by_time else np.where(chain.undefined, np.nan, chain.values())


def q_values(
    mdp: TabularMDP, policy: Any, params: Any, *, gamma: float, tail: Any = None, by_time: bool = False
) -> np.ndarray:
    """Q [S, A] at time 0, or with `by_time` at every time: [H + 1, S, A], whose last row is `tail`."""
    chain = StatePolicy(mdp, policy, params).chain(gamma, tail)
    if not by_time:
        undefined = np.any(chain.undefined[mdp.next_state], axis=2, where=mdp.probability > 0)
        return np.where(undefined, np.nan, chain.q_values(chain.values(time=1)))
    table = time_table(mdp, mdp.num_actions)
    table[:-1] = [chain.q_values(later) for later in chain.values_by_time()[1:]]
    table[-1] = chain.tail[:, None]
    return table


def occupancy(
    mdp: TabularMDP,
    policy: Any,
    params: Any,
    *,
    gamma: float,
    normalized: bool = False,
    count_terminal: bool = False,
) -> np.ndarray:
    """Discounted visits `sum_t gamma^t P(s_t = s)` [S], over the steps before the horizon.

    `normalized` multiplies by `1 - gamma`, which gives the theorem's `rho`. Terminal states get 0, unless
    `count_terminal` keeps an ended episode in its last state; then `rho` sums to `1 - gamma^H`.
    """
    chain = StatePolicy(mdp, policy, params).chain(gamma)
    visits = chain.visits(chain.gamma)
    if count_terminal:
        visits = np.where(mdp.terminal, _time_after_ending(chain, visits), visits)
    return normalizer(gamma, normalized) * visits


def _time_after_ending(chain: Chain, visits: np.ndarray) -> np.ndarray:
    mdp, gamma = chain.mdp, chain.gamma
    if mdp.horizon is None:
        number("With count_terminal=True and no horizon, gamma", gamma, 0, np.nextafter(1, 0))
        return (mdp.initial + gamma * (chain.matrix.T @ visits)) / (1 - gamma)
    check_horizon(mdp.horizon)
    total, present = np.zeros(mdp.num_states), mdp.initial
    for _ in range(mdp.horizon):
        total, present = total + present, gamma * (chain.matrix.T @ present + present * mdp.terminal)
    return total


def normalizer(gamma: float, normalized: bool) -> float:
    """`1 - gamma` if `normalized`, and otherwise 1."""
    return 1 - number("gamma", gamma, 0, 1) if normalized else 1.0
