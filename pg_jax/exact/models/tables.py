"""Reading the arrays that describe an MDP into outcome lists [S, A, K], with errors that name the cause."""

from typing import Any

import jax
import numpy as np
from scipy import sparse

from pg_jax._util.checks import InputError

MAX_ENTRIES = 2**27  # in any one table: 1 GB of float64
_ROUNDING = 5e-6  # a row normalised in float32 is well within this of 1


def array(name: str, value: Any, *shapes: tuple[int, ...]) -> np.ndarray:
    """A float64 copy of `value`, which must have one of `shapes` if any are given."""
    try:
        result = np.array(value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers: {error}") from None
    if shapes and result.shape not in shapes:
        raise InputError(
            f"{name} has shape {result.shape}, but must have shape {' or '.join(map(str, shapes))}."
        )
    return result


def finite(name: str, values: np.ndarray) -> np.ndarray:
    """`values`, if all of them are finite."""
    if not np.isfinite(values).all():
        raise InputError(f"{name} must be finite, but holds NaN or infinite values.")
    return values


def check_size(what: str, entries: int, way_out: str, limit: int = MAX_ENTRIES) -> None:
    """Refuse a table that would not fit, before it is built."""
    if entries > limit:
        raise InputError(f"{what} would hold {entries:,} numbers, and the limit is {limit:,}. {way_out}")


def distributions(name: str, rows: np.ndarray) -> np.ndarray:
    """`rows` [..., N], checked to be probabilities and rescaled in place to sum to 1 in float64."""

    def first(faulty: np.ndarray) -> str:
        index = np.argwhere(faulty)[0]
        return f"{name}[{', '.join(map(str, index))}]" if len(index) else name

    total, lowest = rows.sum(axis=-1), rows.min(axis=-1)
    if np.isnan(lowest).any():
        raise InputError(f"{first(np.isnan(lowest))} holds NaN, but probabilities must be finite numbers.")
    if (lowest < 0).any():
        raise InputError(f"{first(lowest < 0)} holds a negative probability.")
    wrong = np.abs(total - 1) > _ROUNDING
    if wrong.any():
        raise InputError(
            f"{first(wrong)} sums to {total[wrong].flat[0]:.9g}, but probabilities must sum to 1. "
            "To end an episode, send the rest to a state marked in `terminal`."
        )
    rows /= total[..., None]
    return rows


def terminal_mask(terminal: Any, num_states: int) -> np.ndarray:
    """`terminal` as booleans [S]."""
    mask = np.zeros(num_states) if terminal is None else array("terminal", terminal)
    if mask.shape != (num_states,) or not np.isin(mask, (0, 1)).all():
        raise InputError(
            f"terminal must be a mask of shape ({num_states},), True or False for each state, "
            f"but has shape {mask.shape} and values such as {np.unique(mask)[-3:]}."
        )
    return mask.astype(bool)


def observations(observation: Any, num_states: int) -> Any:
    """`observation` as a pytree of NumPy arrays [S, ...]. Integers stay integers; None stays None."""

    def read(leaf: Any) -> np.ndarray:
        values = finite("observation", array("observation", leaf))
        if values.shape[:1] != (num_states,):
            raise InputError(
                f"observation has shape {values.shape}, but needs one row for each of {num_states} states."
            )
        dtype = np.asarray(leaf).dtype
        if dtype.kind in "iu" and np.abs(values).max(initial=0) > np.iinfo(np.int32).max:
            raise InputError("observation holds integers that do not fit in int32. Number them anew.")
        return values.astype(np.int32 if dtype.kind in "iu" else dtype if dtype.kind == "f" else np.float32)

    return jax.tree.map(read, observation, is_leaf=lambda node: isinstance(node, list))


def from_dense(transition: Any, reward: Any, terminal: Any) -> tuple[np.ndarray, ...]:
    """`next_state, probability, reward, terminal` from transition [S, A, S], without impossible outcomes."""
    table = array("transition", transition)
    if table.ndim != 3 or table.shape[0] != table.shape[2] or not table.size:
        raise InputError(
            f"transition has shape {table.shape}, but must be [S, A, S]: state, action, next state."
        )
    rewards = array("reward", reward, table.shape[:2], table.shape)
    mask = terminal_mask(terminal, len(table))
    table[mask] = 0
    table[mask, :, mask] = 1
    impossible = table == 0
    width = max(1, int((~impossible).sum(axis=-1).max()))
    if 2 * width > len(table):
        return np.broadcast_to(np.arange(len(table), dtype=np.int32), table.shape), table, rewards, mask
    next_state = np.argsort(impossible, axis=-1, kind="stable")[..., :width].astype(np.int32)
    if rewards.ndim == 3:
        rewards = np.take_along_axis(rewards, next_state, -1)
    return next_state, np.take_along_axis(table, next_state, -1), rewards, mask


def from_sparse(transition: Any, reward: Any, terminal: Any) -> tuple[np.ndarray, ...]:
    """The same from a SciPy matrix [S * A, S], with a reward that is [S, A] or a matrix like it."""
    if transition.ndim != 2 or 0 in transition.shape or transition.shape[0] % transition.shape[1]:
        raise InputError(
            f"A sparse transition has shape {transition.shape}, but must be [S * A, S], with row s * A + a."
        )
    matrix = sparse.csr_array(transition, dtype=np.float64)
    num_rows, num_states = matrix.shape
    pairs = (num_states, num_rows // num_states)
    mask = terminal_mask(terminal, num_states)
    counts = np.diff(matrix.indptr)
    width = max(1, int(counts.max()))
    check_size(
        f"With {width:,} next states in its fullest row, the table of outcomes",
        num_rows * width,
        "Every row is stored at the width of the fullest one.",
    )
    filled = np.arange(width) < counts[:, None]
    next_state, probability = np.zeros(filled.shape, np.int32), np.zeros(filled.shape)
    next_state[filled], probability[filled] = matrix.indices, matrix.data
    if not sparse.issparse(reward):
        rewards = array("reward", reward, pairs, (*pairs, num_states))
        if rewards.ndim == 3:
            rewards = np.take_along_axis(rewards, next_state.reshape(*pairs, width), -1)
    elif reward.shape != matrix.shape:
        raise InputError(
            f"A sparse reward has shape {reward.shape}, but must match transition: {matrix.shape}."
        )
    else:
        rows = np.repeat(np.arange(num_rows), width)
        rewards = sparse.csr_array(reward, dtype=np.float64)[rows, next_state.ravel()].reshape(*pairs, width)
    return from_lists(next_state.reshape(*pairs, width), probability.reshape(*pairs, width), rewards, mask)


def from_lists(next_state: Any, probability: Any, reward: Any, terminal: Any) -> tuple[np.ndarray, ...]:
    """The same from outcome lists [S, A, K]."""
    index = array("next_state", next_state)
    if index.ndim != 3 or not index.size:
        raise InputError(
            f"next_state has shape {index.shape}, but must be [S, A, K]: K outcomes of each action."
        )
    chance = array("probability", probability, index.shape)
    rewards = array("reward", reward, index.shape[:2], index.shape)
    mask = terminal_mask(terminal, len(index))
    index[mask] = np.flatnonzero(mask)[:, None, None]
    chance[mask] = np.arange(index.shape[2]) == 0
    if not ((index >= 0) & (index < len(index)) & (index == np.floor(index))).all():
        raise InputError(
            f"next_state must hold whole numbers from 0 to {len(index) - 1}, one for each state."
        )
    return index.astype(np.int32), chance, rewards, mask
