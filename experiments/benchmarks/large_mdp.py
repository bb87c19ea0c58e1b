"""Time and memory of the exact gradient on large MDPs. Name cases as arguments, or none for all.

Each case runs in a fresh process, so its first call includes compiling and its peak memory is its own.
"""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import pg_jax as pg

GAMMA, ACTIONS, FEATURES = 0.99, 4, 16
POLICY = pg.SoftmaxPolicy(ACTIONS, hidden=(64, 64))


def sparse_mdp(case):
    rng, side = np.random.default_rng(0), 317
    size = side**2 if case == "grid" else 100_000
    if case == "grid":  # a move slips to either side one time in ten
        cells = np.stack(np.divmod(np.arange(size), side), axis=1)[:, None, None]
        moves = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])[(np.arange(4)[:, None] + [-1, 0, 1]) % 4]
        next_state, chances = np.clip(cells + moves, 0, side - 1) @ [side, 1], [0.1, 0.8, 0.1]
    else:
        next_state, chances = rng.integers(size, size=(size, ACTIONS, 4)), [0.25] * 4
    if case == "cycle":  # the worst case: too well connected to factor, too slow to mix for a Krylov method
        next_state[..., 0], chances = (np.arange(size)[:, None] + 1) % size, [1 - 3e-4, 1e-4, 1e-4, 1e-4]
    return pg.TabularMDP.from_outcomes(
        next_state,
        np.broadcast_to(chances, next_state.shape),
        reward=rng.normal(size=(size, ACTIONS)),
        initial=np.arange(size) == 0,
        observation=rng.normal(size=(size, FEATURES)),
    )


def timed(function):
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def measure_sparse(case, params):
    mdp = sparse_mdp(case)
    first, second = (timed(lambda: pg.exact.gradient(mdp, POLICY, params, gamma=GAMMA))[0] for _ in range(2))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    return f"{case}, {mdp.num_states:,} states: {first:.1f} s, then {second:.1f} s; peak {peak:.2f} GB"


def measure_dense(params):
    mdp = pg.exact.random_mdp(0, num_states=2000, num_actions=ACTIONS, num_features=FEATURES)

    @jax.jit
    @jax.grad
    def through_solve(params, transition, reward, initial, obs):
        probs = jax.vmap(lambda one: POLICY.apply(params, one).probs)(obs)
        system = jnp.eye(len(obs)) - GAMMA * jnp.einsum("sa,sat->st", probs, transition)
        return initial @ jnp.linalg.solve(system, jnp.sum(probs * reward, axis=1))

    with jax.enable_x64():
        arguments = (params, mdp.transition, mdp.mean_reward, mdp.initial, mdp.observation)
        arguments = jax.tree.map(lambda leaf: jnp.asarray(np.array(leaf, np.float64)), arguments)
        rivals = [
            lambda: pg.exact.gradient(mdp, POLICY, params, gamma=GAMMA),
            lambda: through_solve(*arguments),
        ]
        ours, theirs = (ravel_pytree(rival())[0] for rival in rivals)
        gap = float(jnp.linalg.norm(ours - theirs) / jnp.linalg.norm(theirs))
        adjoint, autodiff = np.median([[timed(rival)[0] for rival in rivals] for _ in range(9)], axis=0)
    return (
        f"dense, 2,000 states, median of 9 in turns: adjoint {1e3 * adjoint:.0f} ms, jax.grad "
        f"{1e3 * autodiff:.0f} ms, ratio {autodiff / adjoint:.1f}, relative difference {gap:.0e}"
    )


def measure(case):
    params = POLICY.init(jax.random.key(0), np.zeros(FEATURES, np.float32))
    return measure_dense(params) if case == "dense" else measure_sparse(case, params)


if __name__ == "__main__":
    for case in sys.argv[1:] or ["random", "grid", "cycle", "dense"]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(measure, case).result(), flush=True)
