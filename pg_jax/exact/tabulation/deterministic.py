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
from pg_jax._xla.jaxprs import inputs_read
from pg_jax.envs import Env
from pg_jax.exact.tabulation.search import Law, Move

_CHUNK = 64  # states stepped in one call
_LONGEST_CLOCK = 10**6
_NO_ESTIMATES = (
    "Search could only estimate its probabilities; write them down as a pg.TabularMDP. "
    "(A wrapper or a subclass does not inherit a built-in environment's law.)"
)


def deterministic_law(env: Env) -> Law:
    """The law of `env`, if neither its start nor its steps read their key. Call it under float32."""
    key = jax.random.key(0)
    first = jax.eval_shape(env.reset, key)
    leaves, structure = jax.tree.flatten(first[1])

    def step(key: Array, action: Array, leaves: list[Array]) -> dict[Any, Any]:
        out = env.step(key, jax.tree.unflatten(structure, leaves), action)
        return {
            "seen": (out.obs, out.reward, out.terminated),
            "cut": out.truncated,
            "state": jax.tree.leaves(out.state),
        }

    reads = inputs_read(step, key, np.int32(0), leaves)

    def closure(output: str) -> tuple[list[bool], bool]:
        """The leaves of the state that bear on `output`, now or later, and whether the action does."""
        needed = [False] * len(leaves)
        while True:
            random, steered, *used = reads(
                {"seen": output == "seen", "cut": output == "cut", "state": needed}
            )
            if random:
                raise InputError(f"its steps are random. {_NO_ESTIMATES}")
            grown = [old or new for old, new in zip(needed, used)]
            if grown == needed:
                return needed, steered
            needed = grown

    # Counters that nothing reads drop out. So does the time, if it is only a clock for the limit.
    (live, _), (clock, steered) = closure("seen"), closure("cut")
    timed = steered or any(np.logical_and(live, clock))
    needed = [in_live or in_clock for in_live, in_clock in zip(live, clock)]
    holds_key = any(
        jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf, used in zip(leaves, needed) if used
    )
    if holds_key or inputs_read(env.reset, key)((True, jax.tree.unflatten(structure, needed)))[0]:
        raise InputError(f"its start is random. {_NO_ESTIMATES}")

    obs, state = env.reset(key)
    start = jax.tree.leaves(state)

    def quiet_step(action: Array, leaves: list[Array]) -> dict[Any, Any]:
        return step(key, action, leaves)

    horizon = env.horizon if timed else _first_truncation(quiet_step, start, clock, env.horizon)
    return _law(quiet_step, obs, start, needed if timed else live, env.num_actions or 0, horizon, timed)


def _first_truncation(
    step: Callable[..., Any], start: list[Array], clock: list[bool], stated: int | None
) -> int | None:
    """The time limit as the environment enforces it, by running its clock alone."""

    def tick(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        out = step(jnp.int32(0), _restore(carry[2], start, clock))
        return carry[0] + 1, out["cut"], _select(out["state"], clock)

    steps, cut, _ = jax.lax.while_loop(
        lambda carry: ~carry[1] & (carry[0] < _LONGEST_CLOCK), tick, (0, np.False_, _select(start, clock))
    )
    if cut:
        return int(steps)
    return stated if stated and stated > _LONGEST_CLOCK else None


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
    template = [np.asarray(leaf) for leaf in _select(start, kept) + obs_leaves]
    record = np.dtype([(str(index), leaf.dtype, leaf.shape) for index, leaf in enumerate(template)])
    state_fields, obs_fields = np.split(np.array(record.names), [sum(kept)])

    @jit
    @jax.vmap
    def successors(_: Array, leaves: list[Array]) -> Any:  # the first gives vmap an axis if no leaf is kept
        out = jax.vmap(lambda action: step(action, _restore(leaves, start, kept)))(jnp.arange(num_actions))
        next_obs, reward, terminated = out["seen"]
        return _select(out["state"], kept) + jax.tree.leaves(next_obs), reward, terminated, out["cut"]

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
                raise InputError(
                    f"it truncates episodes otherwise than after max_steps_in_episode = {horizon}."
                )
            for row in zip(pack(leaves, reward.shape), reward.tolist(), terminated.tolist()):
                yield [[Move(1, (data, steps), paid, ends)] for data, paid, ends in zip(*row)]

    def observe(state: tuple[bytes, int]) -> Any:
        fields = np.frombuffer(state[0], record)[0]
        return jax.tree.unflatten(obs_structure, [fields[field] for field in obs_fields])

    return Law([(pack(template, ()), 0)], moves, observe, horizon, stops_at_limit=timed)


def _select(leaves: list[Array], mask: list[bool]) -> list[Array]:
    return [leaf for leaf, keep in zip(leaves, mask) if keep]


def _restore(selected: list[Array], start: list[Array], mask: list[bool]) -> list[Array]:
    """A whole state: `selected` where `mask` holds, and the first state's leaves elsewhere."""
    remaining = iter(selected)
    return [next(remaining) if keep else leaf for leaf, keep in zip(start, mask)]
