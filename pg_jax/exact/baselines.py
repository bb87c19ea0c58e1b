"""The state baseline that gives reward-to-go its least variance."""

from typing import Any

import numpy as np

from pg_jax.exact.chain import time_table
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.exact.policies import StatePolicy
from pg_jax.exact.variance import Level, Recursion


def optimal_baseline(
    mdp: TabularMDP, policy: Any, params: Any, *, gamma: float, by_time: bool = False, per_step: bool = False
) -> np.ndarray:
    """The baseline [S] that minimises the variance of one episode's `sum_t gamma^t psi_t (G_t - b(s_t))`.

    `by_time` lets it depend on the time too: [H + 1, S], with a last row of 0. `per_step` gives the
    textbook `E[|psi|^2 Q] / E[|psi|^2]`, which ignores the covariances between steps. It is 0 in states
    where the baseline has no effect.
    """
    # The terms gamma^t psi_t b(s_t) are uncorrelated, so each b is a ratio of its own. Its numerator is the
    # covariance of psi_t with this step's term, with the later ones, and with the earlier ones through G.
    recursion = Recursion(StatePolicy(mdp, policy, params), gamma, None, 1.0, "terminal", True)
    chain, scores, gamma = recursion.chain, recursion.scores, recursion.chain.gamma
    table = time_table(mdp) if by_time else None

    def local_terms(level: Level) -> tuple[np.ndarray, np.ndarray]:
        later = 0 if per_step else gamma * np.vecdot(scores.left, recursion.ahead(level.later["Y"]))
        return level["A|a"], np.vecdot(chain.probs, scores.squares * level["A|a"] + later)

    def numerator(
        visits: np.ndarray, earlier: np.ndarray, q_values: np.ndarray, local: np.ndarray
    ) -> np.ndarray:
        return visits * local + (0 if per_step else np.vecdot(earlier, scores.expect(q_values, scores.left)))

    def new_scores(visits: np.ndarray) -> np.ndarray:
        """`E[psi_t; s_{t+1} = s]` [S, N]."""
        weights = mdp.weighted((visits[:, None] * chain.probs)[..., None] * mdp.probability)
        return weights.T @ scores.right.reshape(chain.probs.size, -1)

    terms = [local_terms(level) for level in recursion.levels(recursion.advantage_step, gamma)][::-1]
    squares = np.vecdot(chain.probs, scores.squares)
    if mdp.horizon is None:
        visits = chain.visits(gamma**2)
        earlier = chain.solve(gamma**2 * new_scores(visits), gamma**2, transpose=True)
        return _ratio(numerator(visits, earlier, *terms[0]), visits * squares)
    above, below, earlier = 0.0 * squares, 0.0 * squares, np.zeros_like(scores.right[:, 0])
    for time, (visits, term) in enumerate(zip(chain.visits_by_time(1.0), terms)):
        top, bottom = numerator(visits, earlier, *term), visits * squares
        above, below = above + gamma ** (2 * time) * top, below + gamma ** (2 * time) * bottom
        earlier = chain.matrix.T @ earlier + new_scores(visits)
        if table is not None:
            table[time] = _ratio(top, bottom)
    return _ratio(above, below) if table is None else table


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.zeros_like(above), where=below > 0)
