"""`Batch`, which is all that an estimator sees, and the sums along its time axis."""

import contextvars
import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int

from pg_jax._util.checks import InputError
from pg_jax._util.settings import Fraction
from pg_jax.distributions import of_action

Weights = Float[Array, "T B"]

# True inside `from_numpy` and `from_torch`, where the sums below keep the kind of array that they get.
RUNS_EAGERLY = contextvars.ContextVar("runs_eagerly", default=False)


class Batch(struct.PyTreeNode):
    """Experience, time-major [T, B], with gradients stopped.

    A column is one whole episode followed by padding, or a segment that runs on through resets.

    Attributes:
        obs: What the policy saw: a pytree of [T, B, ...].
        action: [T, B] integers or [T, B, D] floats, before any clipping or squashing.
        reward: Paid for `action` in the same row.
        terminated: The episode came to its natural end. It wins where `truncated` is true too.
        truncated: The episode met a time limit.
        valid: False on padding, where `reward`, `value` and `next_value` are 0 and all else is finite.
        time: Steps since this episode began.
        log_prob: Of `action` under the current policy.
        behaviour_log_prob: Of `action` under the policy that acted.
        value: The critic at this state; 0 with no critic.
        next_value: The critic at the true next state, never the reset one. It is 0 after a termination,
            and after a time limit under `time_limit="terminal"`.
        step_weight: `gamma ** time`, or 1 where the algorithm sets `discount_steps=False`.
        gamma: The discount, a scalar.
        key: For randomised estimators.
        distribution: The current policy at every step, with leaves [T, B, ...].
        critic: The critic's further outputs by name, each [T, B, ...].
        reference_log_prob: Of `action` under the reference policy, which never changes.
        reference: That policy at every step, like `distribution`.
        carry: For a policy with memory, the carry [1, B, ...] with which it acted in the first row.
        grouped_by: The size of the groups, or None where the columns are independent. See `group_size`.
    """

    obs: Any
    action: Array
    reward: Float[Array, "T B"]
    terminated: Bool[Array, "T B"]
    truncated: Bool[Array, "T B"]
    valid: Bool[Array, "T B"]
    time: Int[Array, "T B"]
    log_prob: Float[Array, "T B"]
    behaviour_log_prob: Float[Array, "T B"]
    value: Float[Array, "T B"]
    next_value: Float[Array, "T B"]
    step_weight: Float[Array, "T B"]
    gamma: Float[Array, ""]
    key: Array
    distribution: Any = None
    critic: dict[str, Any] = struct.field(default_factory=dict)
    reference_log_prob: Any = None
    reference: Any = None
    carry: Any = None
    grouped_by: int | None = struct.field(pytree_node=False, default=None)

    @property
    def group_size(self) -> int:
        """Each run of this many columns shares a start. Where there are no groups it is B."""
        return self.grouped_by or self.reward.shape[1]

    @property
    def discount(self) -> Float[Array, "T B"]:
        """`gamma`, or 0 where the episode terminated."""
        return self.gamma * ~self.terminated

    @property
    def continues(self) -> Bool[Array, "T B"]:
        """The next row belongs to the same episode. False in the last row."""
        return self.valid & ~self.terminated & ~self.truncated & next_row(self.valid)

    @property
    def td_error(self) -> Float[Array, "T B"]:
        """`reward + discount * next_value - value`."""
        return self.reward + self.discount * self.next_value - self.value

    @property
    def q_values(self) -> Float[Array, "T B A"]:
        """The critic's value of every action. Needs discrete actions and a Q critic."""
        if "q_values" not in self.critic:
            discrete = jnp.issubdtype(self.action.dtype, jnp.integer)
            kind = "multi-discrete" if discrete else "continuous"
            raise InputError(
                "batch.q_values needs a critic with one output for each action, such as critic='q'."
                if discrete and self.action.ndim == 2
                else f"batch.q_values lists every action, so it needs discrete actions; these are {kind}."
            )
        return self.critic["q_values"]

    @property
    def q(self) -> Float[Array, "T B"]:
        """The critic's value of the action taken."""
        return of_action(self.q_values, self.action)


def batch_fields() -> list[str]:
    """The names of the fields of a `Batch` that hold arrays."""
    return [field.name for field in dataclasses.fields(Batch) if field.metadata.get("pytree_node", True)]


def take_columns(batch: Batch, columns: Array) -> Batch:
    """The batch of these `columns` [N] alone."""
    return jax.tree.map(lambda x: x[:, columns] if jnp.ndim(x) > 1 else x, batch)


def next_row(x: Array) -> Array:
    """`y[t] = x[t + 1]` for x [T, ...], with zero after the last row."""
    return jnp.concatenate([x[1:], jnp.zeros_like(x[:1])])


def backward_sum(x: Array, d: Array | float) -> Array:
    """`y[t] = x[t] + d[t] * y[t + 1]`, with zero after the last row. x is [T, ...]; d broadcasts to it."""
    return _running_sum(x, d, reverse=True)


def forward_sum(x: Array, d: Array | float) -> Array:
    """`y[t] = x[t] + d[t] * y[t - 1]`, with zero before the first row. x is [T, ...]; d broadcasts to it."""
    return _running_sum(x, d, reverse=False)


def _running_sum(x: Array, d: Array | float, reverse: bool) -> Array:
    if RUNS_EAGERLY.get() and not isinstance(x, Array) and not isinstance(d, Array):
        # A scan would be compiled anew on each of some 100,000 calls. This serves tensors too.
        y: Any = x + 0.0
        rates: Any = d + 0.0 * y
        for before, row in itertools.pairwise(range(len(y))[:: -1 if reverse else 1]):
            y[row] += rates[row] * y[before]
        return y
    dtype = jnp.result_type(x, d, 0.0)
    x = jnp.asarray(x, dtype)
    d = jnp.broadcast_to(jnp.asarray(d, dtype), x.shape)

    def add(total: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        total = row[0] + row[1] * total
        return total, total

    return jax.lax.scan(add, jnp.zeros(x.shape[1:], dtype), (x, d), reverse=reverse)[1]


def returns(batch: Batch) -> Float[Array, "T B"]:
    """`G_t` [T, B], completed with `next_value` wherever an episode is cut short."""
    tail = batch.discount * batch.next_value
    tail = tail * ~batch.continues if RUNS_EAGERLY.get() else jnp.where(batch.continues, 0, tail)
    return backward_sum(batch.reward + tail, batch.discount * batch.continues)


def lambda_returns(batch: Batch, *, lam: Fraction = 0.95) -> Float[Array, "T B"]:
    """The TD(lambda) target [T, B]: the one-step target at `lam = 0`, and `returns` at `lam = 1`."""
    return batch.value + backward_sum(batch.td_error, lam * batch.discount * batch.continues)
