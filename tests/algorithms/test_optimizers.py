import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pg_jax as pg
from pg_jax.algorithms.optimizers import Optimizer
from tests.probe_envs import Scripted


@pytest.mark.parametrize("second", [4.0, 4j])
def test_clipping_goes_by_the_length_of_all_leaves(second):
    gradient = {"a": jnp.array([3.0]), "b": jnp.array([[second]])}
    optimizer = Optimizer(optax.sgd(1.0), max_grad_norm=2.5)
    learner, norm = optimizer.descend(optimizer.init(optax.tree.zeros_like(gradient)), gradient)
    assert norm == 5
    np.testing.assert_array_equal(learner.params["a"], [-1.5])
    np.testing.assert_array_equal(learner.params["b"], [[-second / 2]])


def test_bfloat16_parameters_train_and_keep_their_type():
    policy = pg.Network(lambda table, obs: obs @ table, lambda key, obs: jnp.zeros((4, 2), jnp.bfloat16))
    run = pg.train(pg.a2c(policy=policy, hidden=()), "CartPole-v1", steps=512)
    (table,) = jax.tree.leaves(run.params)
    assert table.dtype == jnp.bfloat16 and jnp.all(table != 0)


def test_an_optimiser_that_is_an_object_is_taken():
    env = Scripted(3, lambda state, action: action)
    algorithm = pg.a2c(optimizer=optax.MultiSteps(optax.sgd(0.1), 3), hidden=(), num_envs=4, num_steps=4)
    biases = [
        pg.train(algorithm, env, steps=16 * updates).params["params"]["MLP_0"]["Linear_0"]["bias"]
        for updates in (2, 3)
    ]
    assert not biases[0].any() and biases[1].all()
