"""The exact target of an estimator on segments: `sum_rows E[gamma^time psi Q]`, with no enumeration.

A segment is T rows of the auto-resetting chain over (time, state). Q is the return up to the episode's end
or the segment's, and a cut return is completed by a frozen tail. From the stationary law, with the true
values as the tail, the target is `T grad J / E[episode length]`.
"""

import numpy as np

from pg_jax.collect.listing import flow_of, one_step_on
from pg_jax.exact.models import tables
from pg_jax.exact.models.mdp import TabularMDP


def row_laws(mdp: TabularMDP, probs: np.ndarray, start: np.ndarray, rows: int) -> np.ndarray:
    """The law [T, L, S] of (time, state) in each row, under `probs` [S, A] from the law `start` [L, S]."""
    times = min(len(start) + rows - 1, mdp.horizon or len(start) + rows)
    tables.check_size("The law of a segment's rows", rows * times * mdp.num_states, "Lower num_steps.")
    laws, flow = np.zeros((rows, times, mdp.num_states)), flow_of(mdp, probs[:, :, None] * mdp.probability)
    for law in laws:
        law[: len(start)] = start
        start = one_step_on(start, mdp, flow, mdp.initial)
    return laws


def with_same_starts(mdp: TabularMDP, probs: np.ndarray, laws: np.ndarray) -> np.ndarray:
    """The `row_laws` [T, L, S] if episodes began where they do in `laws`, and followed `probs`."""
    mixed, flow = laws.copy(), flow_of(mdp, probs[:, :, None] * mdp.probability)
    for law, later in zip(mixed, mixed[1:]):
        later[1:] = (flow.T @ law[:-1].T).T * ~mdp.terminal
    return mixed


def weighted_q(
    mdp: TabularMDP, probs: np.ndarray, gamma: float, laws: np.ndarray, tail: np.ndarray, bootstrap: bool
) -> np.ndarray:
    """`sum_rows P(time, s) Q(s, a)` [L, S, A] for `row_laws` [T, L, S].

    `tail` [H + 1 or 1, S] is paid after the last row, and with `bootstrap` at the time limit.
    """
    times = np.arange(1, laws.shape[1] + 1)
    later = at_times(tail, times) * ~mdp.terminal
    later[times == mdp.horizon] *= bootstrap
    total = np.zeros((len(times), *probs.shape))
    for law in laws[::-1]:
        q_values = mdp.mean_reward + gamma * (mdp.matrix @ later.T).T.reshape(total.shape)
        total += law[:, :, None] * q_values
        # The last time keeps its tail: it is the time limit, or else only the last row leads there.
        later[:-1] = np.vecdot(probs, q_values[1:]) * ~mdp.terminal
    return total


def at_times(table: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Rows `times` of a table over time, whose last row holds from there on."""
    return table[np.minimum(times, len(table) - 1)]
