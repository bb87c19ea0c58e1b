"""What only running an environment shows: its true time limit, and what outlasts an episode."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax._xla.rewriting import guarded
from pg_jax._xla.tracing import fingerprint
from pg_jax.envs.adapter import Env
from pg_jax.envs.bridge import FINAL, Bridge
from pg_jax.envs.dependence import dependence, drawn_at_start, is_key, restore, select
from pg_jax.envs.spaces import is_outside
from pg_jax.envs.unending import last_observation, without_terminations

_LONGEST_CLOCK = 10**6
_EPISODES, _LONGEST_EPISODE = 4, 10_000
# The last two are far past any threshold, so that a step ends alike after both.
_NUDGES = (0, 1, 10**6, 2 * 10**6 + 1)


class _Episode(NamedTuple):
    """One episode of random actions. `state` is that before its last step."""

    steps: Array
    ended: Array
    state: Any
    marks: Array
    outside: Array


class Trials:
    """The compiled trials that an environment needs. Most need none."""

    def __init__(self, env: Env) -> None:
        self.name, self.stated, self._results = env.name, env.horizon, dict[bytes, dict[str, Any]]()
        self.clocks: list[Any] = []
        self.keeps_stated, is_timed = True, _counts_steps(env)
        if not is_timed:
            # Truncations alone come first: terminations mostly depend on the actions.
            for variant in (env.replace(env=without_terminations(env.env)), env):
                if (reads := dependence(variant, _ending)).is_clock:
                    self.clocks.append(_compiled(functools.partial(_clock, reads.leaves), variant))
            is_timed = bool(self.clocks)
            self.keeps_stated = (self.stated or 0) > _LONGEST_CLOCK if is_timed else _reads_limit(env)
        self.episodes = None
        if not (is_timed and env.traits.known_step and not env.traits.classes):
            self.episodes = _compiled(_episodes, env)

    def run(self, leaves: tuple[Any, ...]) -> dict[str, Any]:
        """The traits `horizon` and `lasting` at these parameters. One that is traced is unknown: NaN."""
        if not self.clocks and self.episodes is None:
            return {"horizon": self.stated}
        known = jax.tree.map(_concrete, leaves)
        key = b"".join(x.tobytes() for x in jax.tree.leaves(known))
        if key not in self._results:
            self._results[key] = self._run(known)
        return self._results[key]

    def _run(self, leaves: Any) -> dict[str, Any]:
        measured = [int(steps) for steps, ended in (jax.device_get(f(leaves)) for f in self.clocks) if ended]
        horizon = measured[0] if measured else self.stated if self.keeps_stated else None
        if self.episodes is None:
            return {"horizon": horizon}
        steps, marks, outside, lasting = jax.device_get(self.episodes(leaves))
        if marks.any(axis=0).all(axis=-1).any():
            raise InputError(
                f"{self.name} truncates episodes with an info[{FINAL!r}] that is not what it shows as `obs`. "
                "Whatever its step does to `obs`, it must do to that too."
            )
        if outside.any():
            raise InputError(
                f"{self.name}'s observation space is Discrete, but it gives observations outside of it, "
                "which cannot be made one-hot. Correct its observation_space."
            )
        return {"horizon": horizon if steps.max() <= (horizon or 0) else None, "lasting": bool(lasting)}


def _compiled(function: Callable[[Env], Any], env: Env) -> Any:
    """Now, while the environment is as it was checked. The result takes `Env.leaves`."""
    program = jax.jit(guarded(lambda leaves: function(env.replace(leaves=leaves))))
    return program.lower(jax.tree.map(_concrete, env.leaves)).compile()


def _concrete(leaf: Any) -> np.ndarray:
    dtype = jnp.result_type(leaf)
    if isinstance(leaf, jax.core.Tracer):
        return np.full(leaf.shape, np.nan if jnp.issubdtype(dtype, jnp.floating) else 0, dtype)  # type: ignore[attr-defined]
    return np.asarray(leaf, dtype)


def _ending(env: Env, key: Array, state: Any, action: Array) -> tuple[Array, Any]:
    obs, after, _, terminated, truncated, _ = env.own_step(key, state, action)
    return jnp.any(jnp.logical_or(terminated, truncated)), env.typed(obs, after)[1]


def _everything(env: Env, key: Array, state: Any, action: Array) -> tuple[Any, Any]:
    obs, after, *rest, _ = env.own_step(key, state, action)
    return (obs, rest), after


def _counts_steps(env: Env) -> bool:
    """Whether it keeps time as gymnax does, word for word: from 0, in steps of 1, up to the stated limit."""
    _, state = jax.eval_shape(lambda env: env.reset(jax.random.key(0)), env)
    if (
        not env.traits.plain_step
        or isinstance(env.env, Bridge)
        or env.horizon is None
        or getattr(getattr(state, "time", None), "shape", 0) != ()
    ):
        return False

    def own(env: Env, state: Any) -> Any:
        key = jax.random.key(0)
        _, after, _, _, truncated, _ = env.own_step(key, state, env.blank_action())
        return jnp.int32(env.env.reset_env(key, env.array_params)[1].time), after.time, truncated

    def usual(env: Env, state: Any) -> Any:
        return jnp.int32(0), state.time + 1, state.time + 1 >= env.array_params.max_steps_in_episode

    return fingerprint(own, env, state).code == fingerprint(usual, env, state).code


def _reads_limit(env: Env) -> bool:
    """Whether `max_steps_in_episode` has any say in when episodes end."""

    def program(env: Env) -> str:
        def first_ending(leaves: Any, key: Array) -> Array:
            own = env.replace(leaves=leaves)
            return _ending(own, key, own.reset(key)[1], own.blank_action())[0]

        return (
            jax.jit(first_ending)
            .lower(jax.tree.map(_concrete, env.leaves), jax.eval_shape(lambda: jax.random.key(0)))
            .as_text()
        )

    if env.horizon is None:
        return False
    tree, static = env.layout
    places = jax.tree.leaves_with_path(env.params)
    is_limit = [jax.tree_util.keystr(path) == ".max_steps_in_episode" for path, _ in places]
    longer = tuple(env.horizon + 1 if hit else fixed for fixed, hit in zip(static, is_limit))
    leaves = tuple(None if hit else leaf for leaf, hit in zip(env.leaves, is_limit))
    return not any(is_limit) or program(env) != program(env.replace(leaves=leaves, layout=(tree, longer)))


def _clock(needed: list[bool], env: Env) -> tuple[Array, Array]:
    """The steps to the first ending, and whether it came. Only the `needed` leaves of the state move."""
    key = jax.random.key(0)
    start, tree = jax.tree.flatten(env.reset(key)[1])

    def tick(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        ended, after = _ending(
            env, key, jax.tree.unflatten(tree, restore(carry[2], start, needed)), env.blank_action()
        )
        return carry[0] + 1, ended, select(jax.tree.leaves(after), needed)

    first: Any = 0, False, select(start, needed)
    return jax.lax.while_loop(lambda carry: ~carry[1] & (carry[0] < _LONGEST_CLOCK), tick, first)[:2]


def _episodes(env: Env) -> tuple[Array, ...]:
    """Each episode's steps, marks from `last_observation` and `is_outside`; and whether any state lasts."""

    def draws(key: Array, time: Array) -> tuple[Array, Array]:
        step_key, action_key = jax.random.split(jax.random.fold_in(key, time))
        return step_key, env.actions.random(action_key, env.bounds)

    def advance(key: Array, so_far: _Episode) -> _Episode:
        step_key, action = draws(key, so_far.steps)
        obs, after, _, terminated, truncated, info = env.own_step(step_key, so_far.state, action)
        ended, marks = jnp.any(jnp.logical_or(terminated, truncated)), jnp.zeros((0, 2), bool)
        if not env.traits.known_step:
            arguments = step_key, so_far.state, env.native_action(action), env.params
            marks = last_observation(env.env, info[FINAL], *arguments)[1]
        state = jax.lax.cond(ended, lambda: so_far.state, lambda: env.typed(obs, after)[1])
        outside = so_far.outside | (~ended & is_outside(obs, env.traits.classes))
        return _Episode(so_far.steps + 1, ended, state, so_far.marks | marks, outside)

    def one(key: Array) -> tuple[Array, ...]:
        first, no = env.reset(key)[1], jnp.bool_(False)
        start = _Episode(jnp.int32(0), no, first, no, no)
        start = start._replace(marks=jnp.zeros_like(jax.eval_shape(advance, key, start).marks))
        last = jax.lax.while_loop(
            lambda e: ~e.ended & (e.steps < _LONGEST_EPISODE), functools.partial(advance, key), start
        )
        signs = no, no
        if not env.traits.known_step and jax.tree.leaves(first):
            signs = _lasts(env, first, last.state, *draws(key, last.steps - 1))
        return last.steps + ~last.ended, last.marks, last.outside, *signs

    *found, differs, follows = jax.lax.map(one, jax.random.split(jax.random.key(0), _EPISODES))
    # A nudge may also move the ending within a repeated action, and so change the draw; but not every time.
    return *found, differs.any() | follows.all(axis=0).any()


def _lasts(env: Env, first: Any, state: Any, key: Array, action: Array) -> tuple[Array, Array]:
    """Signs that the episode after this last step starts otherwise than from a reset, in parts that matter.

    The first is that a part which a reset fixes is not as in the `first` state, even if a leaf of `state` is
    nudged. The second [leaves] is that a part which a reset draws follows that leaf.
    """
    leaves, tree = jax.tree.flatten(state)

    def next_start(index: Array, amount: Array) -> tuple[Array, list[Array]]:
        nudged = [
            x if _is_seed(x) else jnp.where(i == index, _nudged(x, amount), x) for i, x in enumerate(leaves)
        ]
        ended, after = _ending(env, key, jax.tree.unflatten(tree, nudged), action)
        return ended, jax.tree.leaves(after)

    grid = np.meshgrid(np.array(_NUDGES), np.arange(len(leaves)), indexing="ij")
    ended, starts = jax.lax.map(lambda pair: next_start(pair[1], pair[0]), [x.ravel() for x in grid])
    ended = ended.reshape(len(_NUDGES), -1)
    parts = zip(dependence(env, _everything).leaves, _may_last(state), drawn_at_start(env)[1])
    differs, follows = jnp.bool_(False), jnp.zeros(len(leaves), bool)
    for (is_live, may_last, is_drawn), fresh, start in zip(parts, jax.tree.leaves(first), starts):
        if is_live and not may_last:
            start = start.reshape(*ended.shape, -1)
            same = jnp.isclose(start, start[-1] if is_drawn else fresh.ravel(), 1e-6, 0, equal_nan=True).all(
                -1
            )
            if is_drawn:
                follows |= ended[-1] & ended[-2] & ~same[-2]
            else:
                differs |= jnp.any(ended[:2] & ~same[:2])
    return differs, follows


def _nudged(leaf: Array, amount: Array) -> Array:
    return leaf ^ (amount > 0) if leaf.dtype == bool else leaf + amount.astype(leaf.dtype)


def _is_seed(leaf: Array) -> bool:
    """A key that runs on is as good as a new one."""
    return is_key(leaf) or (leaf.dtype == jnp.uint32 and leaf.shape == (2,))


def _may_last(state: Any) -> list[bool]:
    """Keys, and the last action of gymnax's `StickyActionWrapper`, which is meant to start anew."""

    def is_sticky(part: Any) -> bool:
        return type(part).__name__ == "StickyActionState"

    return [
        flag
        for part in jax.tree.leaves(state, is_leaf=is_sticky)
        for flag in ([*_may_last(part.env_state), True] if is_sticky(part) else [_is_seed(part)])
    ]
