"""The exact target of an estimator on segments: `sum_rows E[gamma^time psi Q]`, with no enumeration.

A segment is T rows of the auto-resetting chain over (time, state). Q is the return up to the episode's end
or the segment's, and a cut return is completed by a frozen tail. From the stationary law, with the true
values as the tail, the target is `T grad J / E[episode length]`.
"""

import numpy as np

from pg_jax.collect.listing import Law, flow_of, one_step_on
from pg_jax.exact.models import tables
from pg_jax.exact.models.mdp import TabularMDP


def row_laws(mdp: TabularMDP, probs: np.ndarray, start: Law, rows: int) -> list[Law]:
    """The law of (time, state) in each of `rows` rows, under `probs` [S, A] from `start`."""
    laws, flow, entries = [start], flow_of(mdp, probs[:, :, None] * mdp.probability), 0
    while len(laws) < rows:
        laws.append(one_step_on(laws[-1], mdp, flow, mdp.initial))
        entries += laws[-1].mass.size
        tables.check_size("The law of a segment's rows", entries, "Lower num_steps.")
    return laws


def with_same_starts(mdp: TabularMDP, probs: np.ndarray, laws: list[Law]) -> list[Law]:
    """The `row_laws` if episodes began where they do in `laws`, and then followed `probs` [S, A]."""
    mixed, flow = laws[:1], flow_of(mdp, probs[:, :, None] * mdp.probability)
    for law in laws[1:]:
        going, begun = one_step_on(mixed[-1], mdp, flow, 0 * mdp.initial), law.times == 0
        mixed.append(Law(np.append(law.times[begun], going.times), np.vstack([law.mass[begun], going.mass])))
    return mixed


def visits_by_time(laws: list[Law]) -> np.ndarray:
    """`sum_rows P(time, s)` [L, S], up to the last time that occurs."""
    total = np.zeros((max(law.times.max(initial=0) for law in laws) + 1, laws[0].mass.shape[1]))
    for law in laws:
        total[law.times] += law.mass
    return total


def weighted_q(
    mdp: TabularMDP, probs: np.ndarray, gamma: float, laws: list[Law], tail: np.ndarray, bootstrap: bool
) -> np.ndarray:
    """`sum_rows P(time, s) Q(s, a)` [L, S, A] for `row_laws`.

    `tail` [H + 1 or 1, S] is paid after the last row, and with `bootstrap` at the time limit.
    """
    total = np.zeros((max(law.times.max(initial=0) for law in laws) + 1, *probs.shape))
    times = np.arange(len(total) + 1)
    # The values in the row after the one in hand, at all the times that it has.
    later = at_times(tail, times) * ~mdp.terminal * ((times != mdp.horizon) | bootstrap)[:, None]
    for law in reversed(laws):
        following = (mdp.matrix @ later[law.times + 1].T).T.reshape(len(law.times), *probs.shape)
        q_values = mdp.mean_reward + gamma * following
        total[law.times] += law.mass[:, :, None] * q_values
        later[law.times] = np.vecdot(probs, q_values) * ~mdp.terminal
    return total


def at_times(table: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Rows `times` of a table over time, whose last row holds from there on."""
    return table[np.minimum(times, len(table) - 1)]
