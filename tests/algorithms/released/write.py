"""The cases of this folder. Run with version 0.1.0 first on the path, it writes their files."""

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces

import pg_jax as pg
from tests.probe_envs import Scripted

FOLDER = Path(__file__).parent
SMALL = {"hidden": (4,), "num_envs": 2, "num_steps": 4}


class Standardised(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(2)(nn.BatchNorm(use_running_average=True)(obs))


WIDE = Scripted(3, lambda state, action: action[0] / 10, actions=spaces.Box(-20.0, 60.0, (2,)))
CASES = {
    "pendulum": (pg.a2c(**SMALL), "Pendulum-v1"),
    "point-robot": (pg.a2c(state_dependent_std=True, **SMALL), "PointRobot-misc"),
    "wide": (pg.a2c(**SMALL), WIDE),
    "batch-statistics": (pg.a2c(policy=Standardised(), **SMALL), "CartPole-v1"),
}


def is_key(leaf):
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def flat(state):
    """As a checkpoint holds it."""
    return [np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in jax.tree.leaves(state)]


if __name__ == "__main__":
    for name, (algorithm, env) in CASES.items():
        run = pg.train(algorithm, env, steps=80)
        run.save(FOLDER / f"{name}-policy.npz")
        obs, (after, _) = run.state.position.obs, jax.jit(type(algorithm).step)(algorithm, run.state, run.env)
        np.savez_compressed(
            FOLDER / f"{name}-state.npz",
            *flat(run.state),
            obs=obs,
            likeliest=run.act(obs),
            sampled=run.act(obs, jax.random.key(0)),
            next_params=np.concatenate([np.ravel(x) for x in jax.tree.leaves(after.agent.params)]),
        )
