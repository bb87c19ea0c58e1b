"""Networks as other libraries write them, against those libraries' own answers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import pg_jax as pg
from pg_jax._xla.compiling import jit
from pg_jax.policy import as_function

MDP = pg.exact.random_mdp(1, num_states=4, num_actions=3, num_terminal=1, horizon=3)
KEY = jax.random.key(0)


def traced(algorithm):
    env = pg.make_env(MDP)
    return jax.eval_shape(lambda: algorithm.step(algorithm.init(KEY, env), env))


def of_nnx(key=KEY, middle=None):
    rngs = nnx.Rngs(key)
    between = [] if middle is None else [middle(rngs)]
    return nnx.Sequential(nnx.Linear(4, 5, rngs=rngs), *between, jnp.tanh, nnx.Linear(5, 3, rngs=rngs))


def of_equinox(key=KEY):
    return pytest.importorskip("equinox").nn.MLP(4, 3, 5, 1, jnp.tanh, key=key)


def with_weights(module, params):
    if isinstance(module, nnx.Module):
        return nnx.merge(nnx.graphdef(module), params)
    return pytest.importorskip("equinox").combine(params, module)


@pytest.mark.parametrize("make", [of_nnx, of_equinox])
def test_a_module_trains_from_its_own_weights_and_is_saved(make, tmp_path):
    module, states = make(), jnp.eye(4)
    algorithm = pg.reinforce("reward_to_go", policy=module, learning_rate=0.05)
    first = algorithm.first_agent(jax.random.key(5), pg.make_env(MDP)).params
    np.testing.assert_array_equal(with_weights(module, first)(states[0]), module(states[0]))
    assert algorithm == pg.reinforce("reward_to_go", policy=make(), learning_rate=0.05)

    run = pg.train(algorithm, MDP, steps=4000, log_points=1)
    loaded = pg.load_policy(run.save(tmp_path), env=MDP, policy=module)
    tables = [jax.vmap(with_weights(module, params))(states) for params in (first, loaded.params)]
    before, after = (pg.exact.objective(MDP, pg.table_policy, np.array(table), gamma=1) for table in tables)
    assert after > before + 0.1
    # The tables were rounded to float32.
    np.testing.assert_allclose(pg.exact.objective(MDP, module, loaded.params, gamma=1), after, rtol=1e-5)


@pytest.mark.parametrize("make", [of_nnx, of_equinox])
def test_a_function_of_a_key_gives_each_seed_new_weights(make):
    algorithm, env = pg.a2c(policy=lambda key: make(key)), pg.make_env(MDP)
    agents = jit(jax.vmap(lambda key: algorithm.first_agent(key, env)))(jax.random.split(KEY))
    assert any(not np.allclose(*leaf) for leaf in jax.tree.leaves(agents))


def test_a_later_change_to_a_module_does_not_reach_the_algorithm():
    module = of_nnx()
    algorithm = pg.a2c(policy=module)
    module.layers[0].bias[...] += 1
    assert algorithm == pg.a2c(policy=of_nnx()) != pg.a2c(policy=module)


class Dropping(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, obs):
        return nn.Dense(self.outputs)(nn.Dropout(0.5, deterministic=False)(obs))


@pytest.mark.parametrize("slot", ["policy", "critic"])
@pytest.mark.parametrize(
    "middle",
    [
        lambda rngs: nnx.Dropout(0.5, rngs=rngs),
        lambda rngs: nnx.Dropout(0.5),
        lambda rngs: nnx.BatchNorm(5, rngs=rngs),
    ],
)
def test_nnx_layers_that_train_are_refused_until_they_are_frozen(slot, middle):
    module = of_nnx(middle=middle)
    with pytest.raises(pg.InputError, match=r"pure function.*module.eval\(\)"):
        traced(pg.a2c(**{slot: module}))
    module.eval()
    traced(pg.a2c(**{slot: module}))


@pytest.mark.parametrize("settings", [{"policy": Dropping(3)}, {"critic": Dropping(1)}])
def test_dropout_in_linen_is_refused(settings):
    with pytest.raises(pg.InputError, match="drop units out"):
        traced(pg.a2c(**settings))


def test_equinox_layers_that_train_are_refused():
    eqx = pytest.importorskip("equinox")
    module = eqx.nn.Sequential([eqx.nn.Dropout(0.5), eqx.nn.Linear(4, 3, key=KEY)])
    with pytest.raises(pg.InputError, match="inference_mode"):
        traced(pg.a2c(policy=module))
    traced(pg.a2c(policy=eqx.nn.inference_mode(module)))
    with pytest.raises(pg.InputError, match="BatchNorm"):
        pg.a2c(policy=eqx.nn.Sequential([eqx.nn.BatchNorm(4, "batch", mode="batch")]))


class LinenCell(nn.Module):
    @nn.compact
    def __call__(self, carry, obs):
        carry, x = nn.GRUCell(5)(carry, nn.BatchNorm(use_running_average=True)(obs))
        return carry, (nn.Dense(3)(x), nn.Dense(1)(x))


class NnxCell(nnx.Module):
    def __init__(self, rngs):
        self.cell = nnx.GRUCell(4, 3, rngs=rngs)

    def __call__(self, carry, obs):
        return self.cell(carry, obs)


def test_a_cell_may_be_a_module_whose_constants_stay():
    module, env = LinenCell(), pg.make_env(MDP)
    policy = pg.Recurrent(module, initial_carry=jnp.zeros(5))
    algorithm = pg.a2c(policy=policy, optimizer=optax.adamw(0.1, weight_decay=1.0), num_envs=2, num_steps=3)
    state, _ = jit(lambda: algorithm.step(algorithm.init(KEY, env), env))()
    assert state.memory.critic is None
    assert (state.agent.params["batch_stats"]["BatchNorm_0"]["var"] == 1).all()
    traced(pg.a2c(policy=pg.Recurrent(module.apply, module.init, initial_carry=jnp.zeros(5))))
    traced(pg.a2c(policy=pg.Recurrent(NnxCell(nnx.Rngs(0)), initial_carry=jnp.zeros(3))))


def test_distrax_distributions_keep_their_law():
    distrax = pytest.importorskip("distrax")
    x, scale = jnp.array([0.3, -1.0]), jnp.array([0.5, 2.0])
    normal = distrax.MultivariateNormalDiag(x, scale)
    for theirs in (
        distrax.Categorical(logits=x),
        distrax.Categorical(probs=scale / 2.5),
        distrax.Softmax(x, temperature=3.0),
        distrax.Independent(distrax.Categorical(jnp.stack([x, scale, -x])), 1),
        normal,
        distrax.Independent(distrax.Normal(x, scale), 1),
        distrax.Transformed(normal, distrax.Block(distrax.Tanh(), 1)),
    ):
        ours = as_function(lambda params, obs, theirs=theirs: (theirs, 0.0))(None, x)
        action = ours.from_noise(ours.noise(KEY, ()) / 2)
        # The inverse of tanh magnifies float32's rounding.
        np.testing.assert_allclose(ours.log_prob(action), theirs.log_prob(ours.for_env(action)), atol=1e-4)
    for other in (distrax.Beta(scale, scale), distrax.OneHotCategorical(x)):
        with pytest.raises(pg.InputError, match=f"distrax's {type(other).__name__}"):
            as_function(lambda params, obs, other=other: other)(None, x)
