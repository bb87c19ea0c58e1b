"""Trajectories of a `TabularMDP` with the numbers of states as observations: drawn, and made into a batch."""

import functools
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.precision import float32, float64, widen
from pg_jax._xla.compiling import jit
from pg_jax.batch import Batch
from pg_jax.collect.assembly import to_batch, with_reference
from pg_jax.collect.rollout import Trajectory
from pg_jax.distributions import Categorical, Distribution
from pg_jax.envs import Env, make_env
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.types import Collector, Observation
from pg_jax.verification.problems.table_critics import Outputs
from pg_jax.verification.problems.world import draw_in_turn


class View(NamedTuple):
    """Observations, with the policy's and the critic's outputs there."""

    obs: Observation
    distribution: Distribution
    critic: Outputs


def draw_states(
    mdp: TabularMDP, probs: np.ndarray, collectors: tuple[Collector, ...], seed: int
) -> Trajectory:
    """What the last of `collectors` draws under `probs` [S, A], in the form of a listed trajectory."""
    with float32(), np.errstate(divide="ignore"):
        return widen(
            _draw(collectors, _showing_states(mdp), np.log(probs).astype(np.float32), np.uint32(seed))
        )


def batch_of_states(
    trajectory: Trajectory,
    tables: View,
    acting: Distribution,
    reference: Distribution,
    gamma: float,
    bootstrap: bool,
    discount_steps: bool,
) -> Batch:
    """`to_batch`, with a policy and a critic that look their outputs up in `tables` over states."""
    steps = trajectory.steps

    def rows_of(tree: Any, state: np.ndarray) -> Any:
        return jax.tree.map(lambda table: table.take(state, axis=0), tree)

    def view(obs: Observation, outputs: Outputs, time: np.ndarray, state: np.ndarray) -> View:
        entries = jax.tree.map(lambda table: _look_up(table, time, state), outputs)
        return View(obs, rows_of(tables.distribution, state), entries)

    seen = view(rows_of(tables.obs, steps.obs), tables.critic, steps.time, steps.obs)
    following = view(None, {"value": tables.critic["value"]}, steps.time + 1, trajectory.last_obs)
    anchor = rows_of(reference, steps.obs)
    steps = steps._replace(obs=seen, distribution=rows_of(acting, steps.obs), episode_return=None)
    with float64():
        return _assemble(
            Trajectory.of_transitions(steps, following),
            anchor,
            np.float64(gamma),
            np.bool_(bootstrap),
            discount_steps,
        )


def _look_up(table: np.ndarray, time: np.ndarray, state: np.ndarray) -> np.ndarray:
    place = np.minimum(time, len(table) - 1) * table.shape[1] + state
    return table.reshape(-1, *table.shape[2:]).take(place, axis=0)


@functools.partial(jit, static_argnums=4)
def _assemble(
    views: Trajectory, reference: Distribution, gamma: Array, bootstrap: Array, discount_steps: bool
) -> Batch:
    settings = {"gamma": gamma, "key": None, "bootstrap": bootstrap, "discount_steps": discount_steps}
    batch = to_batch(views, attrgetter("distribution"), attrgetter("critic"), on_policy=False, **settings)
    return with_reference(batch.replace(obs=batch.obs.obs), reference)


@functools.lru_cache(maxsize=4)
def _showing_states(mdp: TabularMDP) -> Env:
    return make_env(mdp.replace(observation=np.arange(mdp.num_states, dtype=np.float32)[:, None]))


@functools.partial(jit, static_argnums=0)
def _draw(collectors: tuple[Collector, ...], env: Env, logits: Array, seed: Array) -> Trajectory:
    def state_of(obs: Array) -> Array:
        return obs[..., 0].astype(jnp.int32)

    drawn = draw_in_turn(collectors, lambda obs: Categorical(logits[state_of(obs)]), env, seed)
    drawn = drawn.map_obs(state_of)
    return Trajectory.of_transitions(drawn.steps._replace(distribution=None), drawn.next_obs)
