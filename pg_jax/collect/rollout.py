"""Acting in B copies of an environment: whole episodes, or segments that run on through resets.

Only the policy and the dynamics are inside the loop. Noise, keys and small start states are drawn before
it, and critics and log-probabilities are computed after it, each in one batched call. A critic
that is a head on the acting policy is kept as it goes by.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from pg_jax._util.checks import InputError
from pg_jax._util.trees import flatten_steps, put, take, where
from pg_jax._xla.cpu_forms import OUTCOME
from pg_jax.collect.packing import most
from pg_jax.collect.restarts import restarts_for
from pg_jax.distributions import Distribution
from pg_jax.envs import Env, Outcome
from pg_jax.networks.memory import Carry, initial_carries, step
from pg_jax.types import Actor

# Whole episodes check whether all have ended once in this many steps.
_STRIDE = 16


class Position(NamedTuple):
    """Where B environments stand: every leaf is [B, ...].

    `carry` is the acting policy's memory. `other_carries` are, by name, those of networks that read the same
    steps after the rollout, such as a critic. A rollout leaves them to its caller.
    """

    obs: Any
    state: Any
    time: Array
    episode_return: Array
    carry: Carry = None
    other_carries: dict[str, Carry] | None = None


class Steps(NamedTuple):
    """What happened: every leaf is a JAX or NumPy array [T, B, ...]. `distribution` is the one that acted."""

    obs: Any
    action: Any
    distribution: Any
    reward: Any
    terminated: Any
    truncated: Any
    valid: Any
    time: Any
    episode_return: Any  # the undiscounted return so far, this row's reward included
    valued: Any = (
        None  # of an actor that gives (distribution, value): its carry after this row, and the value
    )


class Trajectory(struct.PyTreeNode):
    """Steps, with the true next observations that are not in the next row.

    Attributes:
        last_obs: [K, B, ...]. Row `t // gap` follows a truncation at row t, and the last follows row T - 1.
        gap: The least number of rows between two truncations of one column.
        pack: Much may be padding, so networks are to run on the valid steps alone.
        carry: [1, B, ...], with which a policy with memory acted in the first row. None is its initial one.
    """

    steps: Steps
    last_obs: Any
    gap: int = struct.field(pytree_node=False)
    pack: bool = struct.field(pytree_node=False)
    carry: Carry = None

    @classmethod
    def of_transitions(cls, steps: Steps, next_obs: Any) -> "Trajectory":
        """From the true next observation [T, B, ...] of every row."""
        return cls(steps, next_obs, gap=1, pack=False)

    @property
    def next_obs(self) -> Any:
        """The true next observation [T, B, ...] of every row. See `following`."""
        return jax.tree.map(self.following, self.steps.obs, self.last_obs)

    def map_obs(self, function: Callable[[Any], Any]) -> "Trajectory":
        """With `function`, which broadcasts over leading axes, applied to all observations."""
        return self.replace(
            steps=self.steps._replace(obs=function(self.steps.obs)), last_obs=function(self.last_obs)
        )

    def following(self, at_obs: Array, at_last_obs: Array) -> Array:
        """A quantity at each true next state [T, B, ...], from its values at `obs` and at `last_obs`.

        After a termination and on padding the result is finite but has no meaning.
        """
        in_next_row = jnp.concatenate([at_obs[1:], at_last_obs[-1:]])
        after_truncation = take(at_last_obs, jnp.arange(len(at_obs)) // self.gap)
        return where(self.steps.truncated, after_truncation, in_next_row)

    def before_last_obs(self, at_rows: Any) -> Any:
        """Of a pytree [T, B, ...], the rows [K, B, ...] that each of `last_obs` follows."""
        (rows, columns), slots = self.steps.truncated.shape, len(jax.tree.leaves(self.last_obs)[0])
        cuts = jnp.pad(self.steps.truncated, ((0, slots * self.gap - rows), (0, 0)))
        cuts = cuts.reshape(slots, self.gap, columns)
        within = jnp.where(jnp.any(cuts, axis=1), jnp.argmax(cuts, axis=1), self.gap - 1)
        row = jnp.minimum(self.gap * jnp.arange(slots)[:, None] + within, rows - 1)
        return take(flatten_steps(at_rows), row * columns + jnp.arange(columns))


def start(env: Env, key: Array, num_envs: int) -> Position:
    """`num_envs` environments at the start of an episode."""
    obs, state = jax.vmap(env.reset)(jax.random.split(key, num_envs))
    return Position(obs, state, jnp.zeros(num_envs, jnp.int32), jnp.zeros(num_envs, jnp.float32))


def remembering(act: Actor, position: Position) -> Position:
    """`position` as the loop carries it: with the carry of `act`, at first its initial one, and no other."""
    carry = initial_carries(act, position.obs) if position.carry is None else position.carry
    return position._replace(carry=carry, other_carries=None)


def segments(
    act: Actor, env: Env, position: Position, key: Array, num_steps: int
) -> tuple[Position, Trajectory]:
    """`num_steps` steps on from `position`, resetting wherever an episode ends."""
    position, num_envs = remembering(act, position), len(position.time)
    first_carry = _repeat(position.carry, 1)
    at_start = (*jax.tree.map(jnp.zeros_like, position[2:4]), initial_carries(act, position.obs))
    gap = min(env.traits.truncation_gap, num_steps)
    draw_key, reset_key = jax.random.split(key)
    restarts = restarts_for(env, position[:2], jax.random.split(reset_key, (num_steps, num_envs)))

    def advance(carry: tuple[Position, Any], inputs: Any) -> tuple[tuple[Position, Any], Steps]:
        position, cut_obs = carry
        window, draws, reset = inputs
        row, outcome, moved = _step(act, env, position, draws)
        ended = row.terminated | row.truncated
        position = Position(*restarts.follow(outcome, ended, reset), *where(ended, at_start, moved[2:5]))
        if gap == num_steps:
            cut_obs = where(row.truncated[None], jax.tree.map(lambda x: x[None], outcome.obs), cut_obs)
        else:
            cut_obs = put(cut_obs, where(row.truncated, outcome.obs, take(cut_obs, window)), window)
        return (position, cut_obs), row

    windows = jnp.arange(num_steps) // gap
    cut_obs = _repeat(position.obs, -(-num_steps // gap))
    inputs = (windows, _draw(act, env, position, draw_key, num_steps), restarts.draws)
    (position, cut_obs), steps = jax.lax.scan(advance, (position, cut_obs), inputs)
    last_obs = jax.tree.map(lambda cut, last: jnp.concatenate([cut, last[None]]), cut_obs, position.obs)
    return position, Trajectory(steps, last_obs, gap, pack=False, carry=first_carry)


def episodes(
    act: Actor, env: Env, key: Array, num_envs: int, limit: int | None = None, group_size: int = 1
) -> Trajectory:
    """One whole episode in each of `num_envs` columns, padded to the time limit or cut at `limit`.

    Each run of `group_size` columns begins in the same state.
    """
    limit = episode_limit(env, limit)
    start_key, key = jax.random.split(key)
    starts = start(env, start_key, num_envs // group_size)
    position = remembering(act, jax.tree.map(lambda x: jnp.repeat(x, group_size, axis=0), starts))
    stride = min(_STRIDE, limit)

    # Padding shows the first observation and its likeliest action, at which any policy is finite.
    _, first, valued = _acted(act, position)
    no, zero = jnp.zeros(num_envs, bool), position.episode_return
    blank = Steps(position.obs, first.mode(), first, zero, no, no, no, position.time, zero, valued)
    padding = _repeat(blank, stride)

    def record(stored: Steps, steps: Steps, index: Array) -> Steps:
        return put(stored, where(steps.valid, steps, padding), index)

    position, stored = _run_out(act, env, position, key, limit, record, _repeat(padding, -(-limit // stride)))
    steps = jax.tree.map(lambda x: x[:limit], flatten_steps(stored))
    last_obs = where(jnp.any(steps.terminated, axis=0), take(steps.obs, jnp.int32(0)), position.obs)
    return Trajectory(steps, _repeat(last_obs, 1), limit, pack=True)


def episode_returns(act: Actor, env: Env, key: Array, num_envs: int, limit: int | None = None) -> Array:
    """The undiscounted returns [num_envs] of as many whole episodes, storing nothing else."""
    start_key, key = jax.random.split(key)
    position = remembering(act, start(env, start_key, num_envs))
    position, _ = _run_out(act, env, position, key, episode_limit(env, limit), lambda *_: None, None)
    return position.episode_return


def episode_limit(env: Env, limit: int | None) -> int:
    """The most steps that a whole episode can take."""
    limits = [steps for steps in (env.horizon, limit) if steps is not None]
    if not limits:
        raise InputError(
            f"Whole episodes need a time limit, and {env.name} has none that its step is known to keep. "
            "Give it one, as in mdp.replace(horizon=100), or truncate at params.max_steps_in_episode; or cut "
            "the episodes of pg.reinforce with num_steps."
        )
    return min(limits)


def _run_out(
    act: Actor, env: Env, position: Position, key: Array, limit: int, record: Callable[..., Any], stored: Any
) -> tuple[Position, Any]:
    """Steps until every episode has ended. An ended one stays at its last observation."""
    stride = min(_STRIDE, limit)

    def advance(carry: tuple[Position, Array], draws: Any) -> tuple[tuple[Position, Array], Steps]:
        position, alive = carry
        row, _, moved = _step(act, env, position, draws)
        row = row._replace(valid=alive, truncated=row.truncated | (row.time + 1 >= limit))
        return (where(alive, moved, position), alive & ~row.terminated & ~row.truncated), row

    def one_stride(carry: Any) -> Any:
        index, position, alive, stored = carry
        draws = _draw(act, env, position, jax.random.fold_in(key, index), stride)
        (position, alive), steps = jax.lax.scan(advance, (position, alive), draws)
        return index + 1, position, alive, record(stored, steps, index)

    carry = (jnp.int32(0), position, jnp.ones(len(position.time), bool), stored)
    _, position, _, stored = jax.lax.while_loop(lambda carry: most(jnp.any(carry[2])), one_stride, carry)
    return position, stored


def _step(
    act: Actor, env: Env, position: Position, draws: tuple[Array, Array]
) -> tuple[Steps, Outcome, Position]:
    noise, keys = draws
    carry, distribution, valued = _acted(act, position)
    action = distribution.from_noise(noise)
    outcome = jax.vmap(env.step)(keys, position.state, distribution.for_env(action))
    outcome = jax.tree.map(lambda x: checkpoint_name(x, OUTCOME), outcome)
    ends = outcome.terminated, outcome.truncated
    valid, so_far = jnp.ones_like(outcome.terminated), position.episode_return + outcome.reward
    row = Steps(
        position.obs, action, distribution, outcome.reward, *ends, valid, position.time, so_far, valued
    )
    return row, outcome, Position(outcome.obs, outcome.state, row.time + 1, so_far, carry)


def _acted(act: Actor, position: Position) -> tuple[Carry, Distribution, Any]:
    """The next carries, the distributions, and `Steps.valued`."""
    carry, output = jax.vmap(lambda carry, obs: step(act, carry, obs))(position.carry, position.obs)
    return (carry, output[0], (carry, output[1])) if isinstance(output, tuple) else (carry, output, None)


def _draw(act: Actor, env: Env, position: Position, key: Array, num_steps: int) -> tuple[Array, Array]:
    """Action noise and step keys, [num_steps, B, ...]."""
    shapes = jax.eval_shape(lambda: _acted(act, position)[1])
    env.require_fit(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), shapes))
    noise_key, step_key = jax.random.split(key)
    return shapes.noise(noise_key, (num_steps,)), jax.random.split(step_key, (num_steps, len(position.time)))


def _repeat(tree: Any, times: int) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (times, *x.shape)), tree)
