"""Mistakes at the edges of a segment, found by changing a batch and seeing which weights move."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from pg_jax.batch import Batch
from pg_jax.surrogate import returns_gradient
from pg_jax.verification.methods.compiled import CompiledEstimator, side_by_side
from pg_jax.verification.problems.tabular import TableWorld, can_list
from pg_jax.verification.problems.world import World
from pg_jax.verification.reporting.case import Case

SUM_ACROSS_RESET = "a sum across a reset"
RESET_VALUE = "the reset state's value"
NO_BOOTSTRAP = "no bootstrap at a cut"
ROW_FOR_TIME = "the row taken for the time"
TRUNCATED = "the gradient stops at a segment's first row"

ADVICE = {
    TRUNCATED: "The carry that a segment starts with is a constant, so earlier steps get no credit for it. "
    "Longer segments lessen that, and whole episodes, as in pg.reinforce, end it.",
    SUM_ACROSS_RESET: "Rewards of the next episode reach this one. Stop each sum with batch.continues.",
    RESET_VALUE: "After an ending the next row is a new episode. Use batch.next_value.",
    NO_BOOTSTRAP: "A segment's last row is no ending. Complete it with batch.next_value, as pg.returns does.",
    ROW_FOR_TIME: "A column may begin in mid-episode, and reset. Use batch.time or batch.step_weight.",
}

_BATCHES, _MOST_WORLDS = 32, 6
# A weight has moved if it changes by this share of the most that rewards move any: far above rounding.
_MOVED = 1e-4


def segment_mistakes(cases: list[Case], compiled: CompiledEstimator, sound_on_episodes: bool) -> list[str]:
    """The mistakes that the estimator's weights show on the batches of `cases`, which are biased segments."""
    if not cases or returns_gradient(compiled.estimator):
        return []
    # One shape is one compile. Three rows are the fewest with room for a reset and a cut.
    shape = min((case.world.rows < 3, case.world.rows, case.batch_size) for case in cases)[1:]
    by_world = {case.world: case for case in cases if (case.world.rows, case.batch_size) == shape}
    members = side_by_side(_BATCHES, shape[1])

    def weights(world: World, batch: Batch) -> np.ndarray:
        found = compiled.credit(world, batch, members).weights
        return np.zeros((shape[0], _BATCHES)) if found is None else np.asarray(found)[:, :, 0].T

    shown = set()
    for case in list(by_world.values())[:_MOST_WORLDS]:
        columns = _some_columns(case, members.size)
        shown |= _shown(columns, members[:, 0], functools.partial(weights, case.world), sound_on_episodes)
    return [name for name in ADVICE if name in shown]


def _some_columns(case: Case, count: int) -> Batch:
    world = case.world
    if isinstance(world, TableWorld) and can_list(world):
        chosen = np.random.default_rng(0).integers(len(world.listing.probability), size=count)
        trajectory = world.listing.trajectory(chosen)
    else:
        trajectory = world.draw(0, count)
    return jax.tree.map(np.asarray, world.batch(trajectory, case.critic, case.time_limit))


def _shown(
    batch: Batch, firsts: np.ndarray, weights: Callable[[Batch], np.ndarray], sound_on_episodes: bool
) -> set[str]:
    """Only the columns `firsts`, one of each batch, are changed and looked at. Masks are [T, N]."""
    before, step = weights(batch), 0.375 * (np.abs(batch.reward[:, firsts]).min() or 1.0)

    def change(rows: np.ndarray, *fields: str) -> np.ndarray:
        added = np.zeros(batch.reward.shape)
        added[:, firsts] = step * rows
        with np.errstate(invalid="ignore"):
            return (weights(batch.replace(**{f: getattr(batch, f) + added for f in fields})) - before) / step

    ended, time = np.asarray(batch.terminated | batch.truncated)[:, firsts], np.asarray(batch.time)[:, firsts]
    row = np.arange(len(ended))[:, None]
    own_row = row == np.arange(ended.shape[1]) % len(ended)
    slope = change(own_row, "reward")
    least = _MOVED * np.abs(slope).max()

    def moves(watched: np.ndarray, rows: np.ndarray, *fields: str) -> bool:
        return bool(np.any(np.abs(change(rows, *fields))[watched] > max(least, 1e-12)))

    later = np.cumsum(ended, axis=0) - ended > 0
    earlier, reset, cut = (
        ~later & later[-1],
        later & (np.cumsum(later, axis=0) == 1),
        ~ended & (row == row[-1]),
    )
    # Statistics of the whole batch, as in normalising, reach across a reset both ways, and are no such sum.
    is_local = sound_on_episodes or not moves(later, earlier, "reward")
    by_row, by_time = (np.broadcast_to(batch.gamma**t, time.shape)[own_row] for t in (row, time))
    shown = {
        SUM_ACROSS_RESET: is_local and moves(earlier, later, "reward"),
        # With the reward raised too, that row's TD error stays as it is, so no leaking trace can carry it.
        RESET_VALUE: is_local and moves(earlier, reset, "value") and moves(earlier, reset, "value", "reward"),
        NO_BOOTSTRAP: moves(cut, cut, "reward") and not moves(cut | ~cut, cut, "next_value"),
        ROW_FOR_TIME: np.allclose(slope[own_row], by_row, rtol=_MOVED)
        and not np.allclose(by_row, by_time)
        and len(row) > 1,
    }
    return {name for name, is_shown in shown.items() if is_shown}
