"""The built-in GRU and LSTM, and what a user of a policy with memory does with it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import pg_jax as pg
from pg_jax._xla.compiling import jit
from tests.probe_envs import Scripted, box
from tests.runs.toys import bits

WIDTH = 3
# The coin shows at the first step alone, and the second action must name it.
RECALL = Scripted(
    2,
    reward=lambda state, action: 1.0 * (state.time == 1) * (action == state.coin),
    obs=lambda state: jnp.array([(state.time == 0) * (2 * state.coin - 1), state.time], jnp.float32),
)
SMALL = {"hidden": (8,), "num_envs": 16, "num_steps": 3, "learning_rate": 0.03}


def in_flax(cell, params):
    """Flax's own cell with the same weights. Ours adds 1 to the gate that keeps the carry."""
    encoder = params["encoder"]["params"]["Linear_0"]
    gates = {"gru": "rzn", "lstm": "ifgo"}[cell]
    parts = (jnp.split(x, len(gates), -1) for x in (encoder["kernel"], encoder["bias"], params["kernel"]))
    weights = {}
    for gate, from_input, bias, from_output in zip(gates, *parts):
        weights |= {f"i{gate}": {"kernel": from_input}, f"h{gate}": {"kernel": from_output}}
        weights[("i" if cell == "gru" else "h") + gate]["bias"] = bias + (gate in "zf")
    if cell == "gru":
        weights["hn"]["bias"] = jnp.zeros(WIDTH)
    return (nn.GRUCell if cell == "gru" else nn.LSTMCell)(WIDTH).bind({"params": weights})


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_the_cells_are_flaxs_in_value_and_gradient(cell):
    network = pg.ppo(recurrent=cell.upper(), hidden=(WIDTH,)).policy_network(pg.make_env(RECALL))
    rng = np.random.default_rng(0)
    time, obs, first = np.array([1, 2, 0, 1]), rng.normal(size=(4, 2)), rng.normal(size=(2, WIDTH))
    shapes = jax.eval_shape(network.init, jax.random.key(0), jnp.zeros(2))
    params = jax.tree.map(lambda x: rng.normal(size=x.shape), shapes)
    carry = tuple(first[:, None, None])[: len(network.initial_carry)]
    batch = pg.Batch(obs[:, None], *[None] * 5, time[:, None], *[None] * 7, carry=carry)

    def ours(params):
        return jnp.sum(pg.unroll(network, params, batch).logits ** 2)

    def theirs(params):
        step, head = in_flax(cell, params), params["head"]["params"]["policy"]["MLP_0"]["Linear_0"]
        carry, total = first, 0
        for row in range(4):
            carry = carry * (time[row] > 0)
            carry, output = step(carry[0] if cell == "gru" else tuple(carry), obs[row])
            carry = jnp.atleast_2d(jnp.array(carry))
            total += jnp.sum((head["kernel"] @ output + head["bias"]) ** 2)
        return total

    with jax.enable_x64():
        found, wanted = (ravel_pytree(jit(jax.value_and_grad(f))(params))[0] for f in (ours, theirs))
        np.testing.assert_allclose(found, wanted, atol=1e-12)


@pytest.fixture(scope="module")
def run():
    return pg.train(pg.a2c(recurrent="gru", **SMALL), RECALL, steps=9600, log_points=2)


def test_a_gru_recalls_what_it_no_longer_sees(run):
    assert run.evaluate(64) == 1


def test_acting_holds_and_resets_the_carry_after_loading(run, tmp_path):
    policy = pg.load_policy(run.save(tmp_path), env=RECALL)
    shown, hidden = np.float32([[-1, 0], [1, 0]]), np.float32([[0, 1], [0, 1]])
    carry, _ = policy.act(shown, carry=policy.initial_carry)
    later, action = policy.act(hidden, carry=carry)
    assert action.tolist() == [0, 1]
    again, _ = policy.act(shown, carry=later, reset=np.array([True, False]))
    assert np.array_equal(again[0][0], carry[0][0]) and not np.allclose(again[0][1], carry[0][1])
    with pytest.raises(pg.InputError, match="has memory, so it needs its carry"):
        policy.act(hidden)
    with pytest.raises(pg.InputError, match=r"carry must be .* \(\(2, 8\),\)"):
        policy.act(hidden, carry=(np.zeros((3, 8)),))


@pytest.mark.slow
def test_a_run_with_memory_resumes_to_the_same_bits_and_is_probed(tmp_path):
    def stop(row):
        raise KeyboardInterrupt

    objective = pg.objectives.kl_regularized(0.1)
    algorithm = pg.impala(recurrent="lstm", lag=2, objective=objective, normalize_obs=True, **SMALL)
    options = {"steps": 288, "log_points": 2, "probes": pg.Probe(["gae"], episodes=16, batch_size=4)}
    whole = pg.train(algorithm, RECALL, **options)
    with pytest.raises(KeyboardInterrupt):
        pg.train(algorithm, RECALL, out=tmp_path, callback=stop, checkpoint_seconds=0, **options)
    assert bits(pg.train(algorithm, RECALL, out=tmp_path, **options).state) == bits(whole.state)
    assert (whole.curves.probe_variance > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"shared": True}, {"recurrent": "lstm", "shared": True}])
def test_a_torso_starts_inside_the_bounds_and_learns_them(settings):
    env = Scripted(1, lambda state, action: -jnp.abs(action[0] - 30) / 50, actions=box(100.0))
    run = pg.train(pg.a2c(**settings, **SMALL | {"learning_rate": 0.01}), env, steps=19_200, log_points=400)
    # A spread of 50 about 0 misses by 45 on average.
    assert run.curves.episode_return[0] < -0.7 < -0.2 < run.evaluate(4)


def step(params, carry, obs):
    return carry, jnp.zeros(2)


def init(key, obs):
    return jnp.zeros(1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pg.dqn(recurrent="gru"), "dqn cannot train a recurrent network"),
        (lambda: pg.q_learning(policy=pg.Recurrent(step, init, 0.0)), "cannot train a recurrent"),
        (lambda: pg.ppo(recurrent="rnn"), "gru"),
        (lambda: pg.ppo(recurrent="gru", hidden=()), "has none"),
        (lambda: pg.ppo(recurrent="gru", num_envs=6), "does not divide num_envs = 6. With memory"),
        (lambda: pg.ppo(policy=pg.Recurrent(step, initial_carry=0.0)), "no init"),
        (lambda: pg.Recurrent(step, init), "needs an initial_carry"),
        (lambda: pg.ppo(policy=pg.Recurrent(lambda p, c, o: o, init, 0.0)), r"return \(carry, output\)"),
        (lambda: pg.ppo(policy=pg.Recurrent(lambda p, c, o: (o, o), init, 0.0)), "a carry like the one"),
        (lambda: pg.trpo(shared=True), "trust region"),
        (lambda: pg.ppo(shared=True, critic=None), "head on the policy"),
        (lambda: pg.ppo(shared=True, **{"critic.learning_rate": 0.1}), "value_coefficient"),
        (lambda: pg.ppo(shared=True, policy=pg.SoftmaxPolicy(2)), r"\(distribution, value\)"),
    ],
)
def test_what_cannot_work_is_refused_by_name(make, message):
    with pytest.raises(pg.InputError, match=message):
        pg.train(make(), RECALL, steps=2048)


def test_a_probe_refuses_a_reference_whose_carry_nobody_kept():
    probe = pg.Probe({"kl": lambda batch: batch.reference_log_prob})
    with pytest.raises(pg.InputError, match="reference policy, which has memory"):
        pg.train(pg.a2c(recurrent="gru", **SMALL), RECALL, steps=96, probes=probe)


def test_an_edit_that_reaches_only_the_carry_is_seen():
    added = [1.0]
    policy = pg.Recurrent(lambda params, carry, obs: (carry + added[0], carry), initial_carry=np.zeros(2))
    for added[0] in (1.0, 2.0):
        assert pg.sample_batch(RECALL, policy, None, num_envs=1).distribution.logits[1, 0, 0] == added[0]
