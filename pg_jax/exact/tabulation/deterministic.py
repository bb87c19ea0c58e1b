"""The law of any deterministic gymnax environment, read off its own step.

Nothing is sampled. What an output depends on is what survives dead-code elimination in its jaxpr.
"""

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax._xla.compiling import jit
from pg_jax.envs import Env
from pg_jax.envs.dependence import dependence, drawn_at_start, restore, select
from pg_jax.exact.tabulation.search import Law, Move

_CHUNK = 64  # states stepped in one call
_NO_ESTIMATES = (
    "Search could only estimate its probabilities; write them down as a pg.TabularMDP. "
    "(A wrapper or a subclass does not inherit a built-in environment's law.)"
)


def deterministic_law(env: Env) -> Law:
    """The law of `env`, if neither its start nor its steps read their key. Call it under float32."""

    def seen(env: Env, *arguments: Any) -> tuple[Any, Any]:
        out = env.step(*arguments)
        return (out.obs, out.reward, out.terminated), out.state

    def cut(env: Env, *arguments: Any) -> tuple[Any, Any]:
        out = env.step(*arguments)
        return out.truncated, out.state

    env.require_fresh_episodes("a table")
    live, clock = dependence(env, seen), dependence(env, cut)
    if live.random_steps or clock.random_steps:
        raise InputError(f"its steps are random. {_NO_ESTIMATES}")
    if live.random_start or clock.random_start or drawn_at_start(env)[0]:
        raise InputError(f"its start is random. {_NO_ESTIMATES}")

    key = jax.random.key(0)
    obs, state = env.reset(key)
    start, structure = jax.tree.flatten(state)

    def step(action: Array, leaves: list[Array]) -> dict[Any, Any]:
        out = env.step(key, jax.tree.unflatten(structure, leaves), action)
        return {
            "seen": (out.obs, out.reward, out.terminated),
            "cut": out.truncated,
            "state": jax.tree.leaves(out.state),
        }

    # Counters that nothing reads drop out. So does the time, if it is only a clock for the limit.
    timed = clock.action or any(np.logical_and(live.leaves, clock.leaves))
    kept = np.logical_or(live.leaves, clock.leaves).tolist() if timed else live.leaves
    return _law(step, obs, start, kept, env.num_actions or 0, env.horizon, timed)


def _law(
    step: Callable[..., Any],
    obs: Any,
    start: list[Array],
    kept: list[bool],
    num_actions: int,
    horizon: int | None,
    timed: bool,
) -> Law:
    """States are (bytes of the kept leaves and the observation, steps so far if `timed`)."""
    obs_leaves, obs_structure = jax.tree.flatten(obs)
    template = [np.asarray(leaf) for leaf in select(start, kept) + obs_leaves]
    record = np.dtype([(str(index), leaf.dtype, leaf.shape) for index, leaf in enumerate(template)])
    state_fields, obs_fields = np.split(np.array(record.names), [sum(kept)])

    @jit
    @jax.vmap
    def successors(_: Array, leaves: list[Array]) -> Any:  # the first gives vmap an axis if no leaf is kept
        out = jax.vmap(lambda action: step(action, restore(leaves, start, kept)))(jnp.arange(num_actions))
        next_obs, reward, terminated = out["seen"]
        return select(out["state"], kept) + jax.tree.leaves(next_obs), reward, terminated, out["cut"]

    def pack(leaves: Sequence[Any], shape: tuple[int, ...]) -> Any:
        records = np.empty(shape, record)
        for index, leaf in enumerate(leaves):
            records[str(index)] = leaf
        return records.view(f"V{record.itemsize}").tolist()

    def moves(states: list[tuple[bytes, int]]) -> Iterator[list[list[Move]]]:
        steps = states[0][1] + timed
        for begin in range(0, len(states), _CHUNK):
            chunk = [data for data, _ in states[begin : begin + _CHUNK]]
            records = np.frombuffer(b"".join(chunk + chunk[:1] * (_CHUNK - len(chunk))), record)
            out = successors(np.arange(_CHUNK), [records[field] for field in state_fields])
            leaves, reward, terminated, cut = jax.tree.map(itemgetter(slice(len(chunk))), jax.device_get(out))
            if timed and ((cut != (steps == horizon)) & ~terminated).any():
                raise InputError("it truncates episodes otherwise than after a fixed number of steps.")
            for row in zip(pack(leaves, reward.shape), reward.tolist(), terminated.tolist()):
                yield [[Move(1, (data, steps), paid, ends)] for data, paid, ends in zip(*row)]

    def observe(state: tuple[bytes, int]) -> Any:
        fields = np.frombuffer(state[0], record)[0]
        return jax.tree.unflatten(obs_structure, [fields[field] for field in obs_fields])

    return Law([(pack(template, ()), 0)], moves, observe, horizon, stops_at_limit=timed)
