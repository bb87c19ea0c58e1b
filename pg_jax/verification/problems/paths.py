"""Episodes of a `TabularMDP` as indices: counted, listed one and all, or rolled out."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.precision import float32
from pg_jax._xla.compiling import jit
from pg_jax.collect import rollout
from pg_jax.distributions import Categorical
from pg_jax.envs import Env, make_env
from pg_jax.exact.models.mdp import TabularMDP

# Enumeration's limit: batches x rows x episodes in a batch.
MAX_ROWS = 2**24


class Paths(NamedTuple):
    """Batches of episodes, each field [N, T, B]. Padding shows the first state and its likeliest action."""

    state: Any
    action: Any
    reward: Any
    next_state: Any
    terminated: Any
    truncated: Any
    valid: Any


def count_episodes(mdp: TabularMDP, probs: np.ndarray) -> tuple[float, int]:
    """How many episodes `probs` [S, A] can give, and their greatest length. It gives up past `MAX_ROWS`."""
    branches = mdp.weighted(1.0 * ((mdp.probability > 0) & (probs > 0)[:, :, None])).T
    running, ended, length = 1.0 * (mdp.initial > 0), 0.0, 0
    while running.any() and length != mdp.horizon:
        arrived = branches @ np.repeat(running, mdp.num_actions)
        running, ended, length = arrived * ~mdp.terminal, ended + arrived[mdp.terminal].sum(), length + 1
        endless = mdp.horizon is None and length > mdp.num_states
        if endless or (ended + running.sum()) * length > MAX_ROWS:
            return math.inf, length
    return ended + running.sum(), length


class Listing:
    """Every episode that `probs` [S, A] can give, with its `probability` [E]."""

    def __init__(self, mdp: TabularMDP, probs: np.ndarray, rows: int) -> None:
        self.mdp, self.likeliest = mdp, probs.argmax(axis=1)
        chances = (probs[:, :, None] * mdp.probability).reshape(mdp.num_states, -1)
        state = np.flatnonzero(mdp.initial)
        # A row of `history` holds each step's place in the tables [S, A, K], or -1 on padding.
        history, probability = np.full((len(state), rows), -1, np.int32), mdp.initial[state]
        finished = []
        for time in range(rows):
            parent, branch = np.nonzero((chances > 0)[state])
            place = state[parent] * chances.shape[1] + branch
            history, probability = history[parent], probability[parent] * chances.ravel()[place]
            history[:, time], state = place, mdp.next_state[np.unravel_index(place, mdp.probability.shape)]
            ends = mdp.terminal[state] | (time + 1 == rows) | (time + 1 == mdp.horizon)
            finished.append((history[ends], probability[ends]))
            history, probability, state = history[~ends], probability[~ends], state[~ends]
        self._history, self.probability = (np.concatenate(part) for part in zip(*finished))

    def paths(self, episodes: np.ndarray) -> Paths:
        """The batches whose columns are the episodes numbered `episodes` [N, B]."""
        mdp = self.mdp
        history = np.ascontiguousarray(self._history[episodes].swapaxes(1, 2))
        valid = history >= 0
        state, action, _ = step = np.unravel_index(
            np.where(valid, history, history[:, :1]), mdp.probability.shape
        )
        next_state = mdp.next_state[step]
        at_limit = np.arange(history.shape[1])[:, None] + 1 == (mdp.horizon or 0)
        return Paths(
            state=state,
            action=np.where(valid, action, self.likeliest[state]).astype(np.int32),
            reward=np.where(valid, mdp.outcome_reward[step], 0.0),
            next_state=next_state,
            terminated=valid & mdp.terminal[next_state],
            truncated=valid & at_limit,
            valid=valid,
        )


def roll_out(mdp: TabularMDP, logits: np.ndarray, seed: int, shape: tuple[int, int, int]) -> Paths:
    """Sampled batches of `shape` (N, T, B) under `logits` [S, A]."""
    with float32():
        paths = _roll_out(_showing_states(mdp), logits.astype(np.float32), np.uint32(seed), shape)
    return Paths(*map(np.asarray, paths))._replace(reward=np.asarray(paths.reward, np.float64))


def into_batches(x: Array, num_batches: int) -> Array:
    """[T, N * B, ...] as [N, T, B, ...]."""
    return x.reshape(len(x), num_batches, -1, *x.shape[2:]).swapaxes(0, 1)


@functools.lru_cache(maxsize=4)
def _showing_states(mdp: TabularMDP) -> Env:
    """`mdp` with the state's number as its observation: critics are tables, and states may look alike."""
    return make_env(mdp.replace(observation=np.arange(mdp.num_states, dtype=np.float32)[:, None]))


@functools.partial(jit, static_argnums=3)
def _roll_out(env: Env, logits: Array, seed: Array, shape: tuple[int, int, int]) -> Paths:
    def state_of(obs: Array) -> Array:
        return obs[..., 0].astype(jnp.int32)

    num_batches, rows, batch_size = shape
    trajectory = rollout.episodes(
        lambda obs: Categorical(logits[state_of(obs)]),
        env,
        jax.random.key(seed),
        num_batches * batch_size,
        rows,
    )
    steps, state = trajectory.steps, state_of(trajectory.steps.obs)
    next_state = trajectory.following(state, state_of(trajectory.last_obs))
    fields = (state, steps.action, steps.reward, next_state, steps.terminated, steps.truncated, steps.valid)
    return Paths(*(into_batches(field, num_batches) for field in fields))
