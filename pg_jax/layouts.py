"""A `Batch` in the layouts that other libraries use, so that their functions can be verified as they are.

The arrays keep their kind: JAX's, NumPy's under `pg.from_numpy`, and tensors under `pg.from_torch`.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

from pg_jax.batch import Batch


class TimeMajor(NamedTuple):
    """A rollout buffer with one `done` flag, as in PureJaxRL, CleanRL and Stable-Baselines3.

    Attributes:
        reward, value, log_prob, old_log_prob: [T, B]. `old_log_prob` is the policy's that acted.
        done: [T, B], 1.0 where the episode ends after this row, in either way, and on padding.
        episode_start: [T, B], 1.0 in an episode's first row, and on padding: `done`, one row later.
        last_value: [B], the critic's value after the last row. Where `done[-1]`, a buffer would hold the
            reset state's, which a sound function ignores. The column's first value stands in for it.
        limit_value: [T, B], the critic's value at a time limit that is to bootstrap, and 0 elsewhere.
            Some collectors add gamma times this to the reward.
        gamma: A scalar.
    """

    reward: Any
    value: Any
    log_prob: Any
    old_log_prob: Any
    done: Any
    episode_start: Any
    last_value: Any
    limit_value: Any
    gamma: Any


@dataclasses.dataclass(eq=False)
class BatchMajor:
    """One whole answer in each row, with a mask, as language-model trainers have it.

    Attributes:
        reward: [B], the undiscounted sum of each answer's rewards.
        token_reward, value, log_prob, old_log_prob, reference_log_prob: [B, T].
        mask: [B, T], 1.0 on real tokens and 0.0 on padding.
        group: [B], the number of each answer's prompt. The answers of a group are neighbours.
        group_size: How many answers a prompt has.
    """

    reward: Any
    token_reward: Any
    log_prob: Any
    old_log_prob: Any
    reference_log_prob: Any
    mask: Any
    group: Any
    group_size: int
    _batch: Batch = dataclasses.field(repr=False)

    # Read late, since an eager function that reads the critic is called again for every critic.
    @functools.cached_property
    def value(self) -> Any:
        return self._batch.value.T


def time_major(batch: Batch) -> TimeMajor:
    """`batch` as arrays [T, B] with one `done` flag, and a last value [B]."""
    ones, ends = 0 * batch.reward + 1, batch.terminated | batch.truncated | ~batch.valid
    return TimeMajor(
        reward=batch.reward,
        value=batch.value,
        log_prob=batch.log_prob,
        old_log_prob=batch.behaviour_log_prob,
        done=ones * ends,
        episode_start=ones * (batch.time == 0),
        last_value=ends[-1] * batch.value[0] + ~ends[-1] * batch.next_value[-1],
        limit_value=batch.truncated * batch.next_value,
        gamma=batch.gamma,
    )


def batch_major(batch: Batch) -> BatchMajor:
    """Whole episodes as arrays [B, T] with a mask. Weights that come back [B, T] need a `.T`."""
    return BatchMajor(
        reward=batch.reward.sum(0),
        token_reward=batch.reward.T,
        log_prob=batch.log_prob.T,
        old_log_prob=batch.behaviour_log_prob.T,
        reference_log_prob=None if batch.reference_log_prob is None else batch.reference_log_prob.T,
        mask=(0 * batch.reward + batch.valid).T,
        group=((0 * batch.time[0] + 1).cumsum(0) - 1) // batch.group_size,
        group_size=batch.group_size,
        _batch=batch,
    )
