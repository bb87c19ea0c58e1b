"""Each line of the policy gradient theorem, and each pitfall, as an exact expectation.

Every function takes `(mdp, policy, params, gamma=...)` and, unless it says otherwise, returns a pytree like
`params`. The forms follow their formulas and not the fastest route, so use them on small MDPs.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy import sparse

from pg_jax._util.checks import InputError, count, number
from pg_jax._util.precision import float64, widen
from pg_jax._util.trees import flatten
from pg_jax._xla.compiling import jit
from pg_jax._xla.tracing import keyed_on, new_key, same_code
from pg_jax.exact import evaluation
from pg_jax.exact.chain import Chain, reached
from pg_jax.exact.differentiable import Differentiable
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.exact.policies import StatePolicy, derivative, gradient_of
from pg_jax.exact.variance import moments

_NEGLIGIBLE = 1e-18  # discounted mass at which an endless sum stops


def autodiff(mdp: TabularMDP, policy: Any, params: Any, *, gamma: float) -> Any:
    """Line 1: `J = E sum_t gamma^t r_t`, differentiated by JAX through the dynamics."""
    at_states = StatePolicy(mdp, policy, params)
    with float64(), keyed_on(at_states.code):
        return widen(gradient_of(Differentiable.of(at_states, gamma), at_states.params.tree))


def likelihood_ratio(mdp: TabularMDP, policy: Any, params: Any, *, gamma: float) -> Any:
    """Line 2: `E[G_0 sum_t psi_t]`, with every pair of a reward and a score, carried forward in time."""
    at_states = StatePolicy(mdp, policy, params)
    return at_states.params.unravel(np.add(*_reward_score_pairs(at_states, gamma)))


def cross_term(mdp: TabularMDP, policy: Any, params: Any, *, gamma: float) -> Any:
    """Line 3: `sum_t E[psi_t sum_{k<t} gamma^k r_k]`, which comes out as 0."""
    at_states = StatePolicy(mdp, policy, params)
    return at_states.params.unravel(_reward_score_pairs(at_states, gamma)[1])


def reward_to_go(mdp: TabularMDP, policy: Any, params: Any, *, gamma: float) -> Any:
    """Line 4: `sum_t gamma^t E[psi_t G_t]`, carried backward in time."""
    return moments(mdp, policy, params, gamma=gamma).mean


def q_form(mdp: TabularMDP, policy: Any, params: Any, *, gamma: float) -> Any:
    """Line 5: `sum_t gamma^t sum_{s,a} P(s_t = s) pi(a|s) psi(s, a) Q_t(s, a)`."""
    at_states = StatePolicy(mdp, policy, params)
    chain = at_states.chain(gamma)
    return _score_sum(at_states, chain, chain.weighted_q(chain.gamma))


def occupancy_form(
    mdp: TabularMDP, policy: Any, params: Any, *, gamma: float, normalized: bool = False
) -> Any:
    """Line 6: `E_mu[psi Q] / (1 - gamma)` with `mu = rho pi`. With `normalized` the factor goes."""
    at_states, chain = _endless(mdp, policy, params, gamma)
    rho = evaluation.occupancy(mdp, policy, params, gamma=gamma, normalized=True, count_terminal=True)
    factor = 1 if normalized else 1 / (1 - chain.gamma)
    return _score_sum(at_states, chain, factor * rho[:, None] * chain.q_values(chain.values()))


def with_baseline(mdp: TabularMDP, policy: Any, params: Any, *, gamma: float, values: Any) -> Any:
    """Line 7: `sum_t gamma^t E[psi_t (G_t - b(s_t))]` for any baseline `values`, [S] or [H + 1, S]."""
    return moments(mdp, policy, params, gamma=gamma, values=values).mean


def frozen_occupancy(mdp: TabularMDP, policy: Any, params: Any, *, gamma: float) -> Any:
    """Pitfall: the gradient of `sum_s visits(s) sum_a pi(a|s) r(s, a)` with the visits held fixed."""
    at_states = StatePolicy(mdp, policy, params)
    chain = at_states.chain(gamma)
    return _score_sum(at_states, chain, chain.visits(chain.gamma)[:, None] * mdp.mean_reward)


def stationary_distribution(mdp: TabularMDP, policy: Any, params: Any) -> np.ndarray:
    """The long-run share [S] of steps taken in each state, with a fresh episode after each ending."""
    chain = StatePolicy(mdp, policy, params).chain(0.0)
    if mdp.horizon is not None:
        visits = chain.visits(1.0)
        return visits / visits.sum()
    matrix = np.einsum("sa,sat->st", chain.probs, mdp.transition) + np.outer(mdp.terminal, mdp.initial)
    met = reached(sparse.csr_array(matrix > 0), mdp.initial > 0)
    system = np.vstack([matrix[np.ix_(met, met)].T - np.eye(met.sum()), np.ones(met.sum())])
    solution, _, rank, _ = np.linalg.lstsq(system, np.eye(len(system))[-1])
    if rank < met.sum():
        raise InputError(
            "This chain has several closed sets of states, and so no one stationary distribution."
        )
    shares = np.zeros(mdp.num_states)
    shares[met] = solution
    return shares * chain.live / (shares @ chain.live)


def stationary_form(mdp: TabularMDP, policy: Any, params: Any, *, gamma: float) -> Any:
    """Pitfall: line 6 with the stationary distribution in the place of `rho`."""
    at_states, chain = _endless(mdp, policy, params, gamma)
    weights = stationary_distribution(mdp, policy, params) / (1 - chain.gamma)
    return _score_sum(at_states, chain, weights[:, None] * chain.q_values(chain.values()))


def truncated_sum(mdp: TabularMDP, policy: Any, params: Any, *, gamma: float, steps: int) -> Any:
    """Pitfall: line 4 on episodes cut after `steps`. It is the gradient of that shorter objective."""
    steps = count("steps", steps)
    return evaluation.gradient(
        mdp.replace(horizon=min(steps, mdp.horizon or steps)), policy, params, gamma=gamma
    )


def geometric_horizon(mdp: TabularMDP, policy: Any, params: Any, *, gamma: float) -> Any:
    """The cure for it: line 4 with no discount, on episodes that go on after each step with chance gamma."""
    gamma = number("gamma", gamma, 0, 1)

    def extended(table: np.ndarray) -> np.ndarray:
        return np.concatenate([table, table[:1]])

    stopping = TabularMDP.from_outcomes(
        extended(np.dstack([mdp.next_state, np.full(mdp.next_state.shape, mdp.num_states)])),
        extended(np.dstack([gamma * mdp.probability, (1 - gamma) * mdp.probability])),
        extended(np.dstack([mdp.outcome_reward, mdp.outcome_reward])),
        np.append(mdp.initial, 0),
        np.append(mdp.terminal, True),
        jax.tree.map(extended, mdp.observation),
        mdp.horizon,
    )
    return evaluation.gradient(stopping, policy, params, gamma=1)


def undiscounted_steps(mdp: TabularMDP, policy: Any, params: Any, *, gamma: float) -> Any:
    """Pitfall: line 4 without `gamma^t`, `sum_t E[psi_t G_t]`. Episodes must end."""
    at_states = StatePolicy(mdp, policy, params)
    chain = at_states.chain(gamma)
    chain.require_ending("Leaving out gamma^t")
    return at_states.pull_back(chain.logit_gradient(1.0))


@same_code()
def asymmetry(
    field: Callable[..., Any], mdp: TabularMDP, policy: Any, params: Any, *, gamma: float
) -> np.ndarray:
    """`M - M^T` [P, P] for the Jacobian M of one of these functions. It is 0 if that is anything's gradient.

    M is by differences of fourth order, good to about 1e-11 for parameters of order 1.
    """
    parameters = StatePolicy(mdp, policy, params).params
    point, step = flatten(parameters.tree), 1e-3

    def change(offset: np.ndarray) -> np.ndarray:
        above, below = (
            field(mdp, policy, parameters.unravel(point + sign * offset), gamma=gamma) for sign in (1, -1)
        )
        return flatten(above) - flatten(below)

    columns = np.array([8 * change(offset) - change(2 * offset) for offset in step * np.eye(point.size)])
    return (columns.T - columns) / (12 * step)


def attached_baseline(
    mdp: TabularMDP, policy: Any, params: Any, *, gamma: float, baseline: Callable[..., Any]
) -> Any:
    """Pitfall: the mean gradient of `sum_t gamma^t log pi (G_t - b)` when `b` is not detached.

    `baseline(params, obs)` is a scalar. Its parameters get `sum_s visits(s) entropy(s) grad b(s)` on top.
    """
    at_states = StatePolicy(mdp, policy, params)
    chain = at_states.chain(gamma)
    entropy = -np.vecdot(chain.probs, np.log(np.where(chain.probs > 0, chain.probs, 1)))
    weights, obs = chain.visits(chain.gamma) * entropy, widen(mdp.observation)

    def total(point: Any) -> Any:
        return jax.vmap(partial(baseline, point))(obs).ravel() @ weights

    with float64(), keyed_on(new_key()):
        leak = jit(partial(derivative, total))(at_states.params.tree)
    return jax.tree.map(np.add, evaluation.gradient(mdp, policy, params, gamma=gamma), widen(leak))


def _endless(mdp: TabularMDP, policy: Any, params: Any, gamma: float) -> tuple[StatePolicy, Chain]:
    at_states = StatePolicy(mdp, policy, params)
    if mdp.horizon is not None or number("gamma", gamma, 0, 1) == 1:
        raise InputError("Line 6 is for gamma < 1 and no horizon. Use q_form, or mdp.replace(horizon=None).")
    return at_states, at_states.chain(gamma)


def _score_sum(at_states: StatePolicy, chain: Chain, weights: np.ndarray) -> Any:
    """`sum_{s,a} weights[s, a] pi(a|s) psi(s, a)`."""
    return at_states.params.unravel(np.tensordot(weights * chain.probs, at_states.scores(chain.probs), 2))


def _reward_score_pairs(at_states: StatePolicy, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """`sum E[gamma^k r_k psi_t]` [P] over the pairs with t <= k, and over those with t > k."""
    mdp, chain = at_states.mdp, at_states.chain(gamma)
    scores, pairs = at_states.scores(chain.probs), chain.probs.size
    # On each state: E[sum of earlier scores; s_t = s] and E[sum of earlier discounted rewards; s_t = s].
    past_scores, past_rewards = np.zeros_like(scores[:, 0]), np.zeros(mdp.num_states)
    causal, cross = np.zeros((2, scores.shape[2]))
    paid = mdp.weighted(mdp.probability * mdp.outcome_reward)
    for discount, visits in _steps(chain):
        so_far = chain.probs[..., None] * (past_scores[:, None] + visits[:, None, None] * scores)
        causal += discount * np.tensordot(mdp.mean_reward, so_far, 2)
        cross += np.tensordot(past_rewards[:, None] * chain.probs, scores, 2)
        past_scores = mdp.matrix.T @ so_far.reshape(pairs, -1)
        past_rewards = chain.matrix.T @ past_rewards + discount * (
            paid.T @ (visits[:, None] * chain.probs).ravel()
        )
    return causal, cross


def _steps(chain: Chain) -> Iterator[tuple[float, np.ndarray]]:
    for time, visits in enumerate(chain.visits_by_time(1.0)):
        if chain.gamma**time * visits.sum() < _NEGLIGIBLE:
            return
        yield chain.gamma**time, visits
