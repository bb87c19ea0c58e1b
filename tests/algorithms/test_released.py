"""Policies and checkpoints that version 0.1.0 wrote."""

import jax
import numpy as np
import pytest

import pg_jax as pg
from pg_jax._util.trees import flatten
from tests.algorithms.released.write import CASES, FOLDER, is_key


@pytest.mark.parametrize("name", CASES)
def test_a_saved_policy_acts_as_it_did(name):
    (algorithm, env), stored = CASES[name], np.load(FOLDER / f"{name}-state.npz")
    policy = pg.load_policy(FOLDER / f"{name}-policy.npz", env=env, policy=algorithm.policy)
    np.testing.assert_allclose(policy.act(stored["obs"]), stored["likeliest"], rtol=1e-5)
    np.testing.assert_allclose(policy.act(stored["obs"], jax.random.key(0)), stored["sampled"], rtol=1e-5)


# An update is the same one where the bounds are everyday ones. Elsewhere it is a step from the same policy.
@pytest.mark.parametrize(("name", "reach"), [("pendulum", 1e-6), ("wide", 0.2), ("batch-statistics", 0.01)])
def test_a_checkpoint_resumes(name, reach):
    (algorithm, env), stored = CASES[name], np.load(FOLDER / f"{name}-state.npz")
    env = pg.make_env(env)
    shapes, tree = jax.tree.flatten(jax.eval_shape(algorithm.init, jax.random.key(0), env))
    leaves = [stored[key] for key in stored if key.startswith("arr_")]
    leaves = [
        jax.random.wrap_key_data(x) if is_key(like) else x for x, like in zip(leaves, shapes, strict=True)
    ]
    assert [(x.shape, x.dtype) for x in leaves] == [(x.shape, x.dtype) for x in shapes]
    state = tree.unflatten(leaves)
    after, _ = jax.jit(algorithm.step)(state, env)
    np.testing.assert_allclose(flatten(after.agent.params), stored["next_params"], rtol=0, atol=reach)
    assert np.abs(flatten(after.agent.params) - flatten(state.agent.params)).max() > 1e-4
