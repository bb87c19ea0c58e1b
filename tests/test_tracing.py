"""What the fingerprint of a function sees, and that calls outside training follow an edit."""

import os
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments.classic_control import CartPole
from scipy import sparse

import pg_jax as pg
from pg_jax._xla import tracing
from pg_jax._xla.tracing import fingerprint, is_confirmed, keyed_on, same_code
from pg_jax.algorithms.base import Agent
from pg_jax.fingerprints import env_code, is_built_in
from pg_jax.storage.policies import TrainedPolicy

SOURCE = """
SCALE, SHIFT, SLOPE, PULL, TABLE = 2.0, 3.0, 5.0, 7.0, np.arange(3.0)
SPARSE = sparse.eye_array(3, format="csr")

class Slots:
    __slots__ = ("power",)
    def unused(self): return 1

SLOTS = Slots()
SLOTS.power = 2

def body(total, x):
    return total + SCALE * x, None

@jax.jit
def helper(x):
    return x + SHIFT

@jax.custom_jvp
def forward(x):
    return x
forward.defjvp(lambda x, dx: (x[0], SLOPE * dx[0]))

@jax.custom_vjp
def backward(x):
    return x
backward.defvjp(lambda x: (x, None), lambda _, g: (helper(g) * PULL,))

def mine(x):
    local = jax.lax.scan(body, 0.0, x * TABLE)[0]
    other = helper(x) ** SLOTS.power @ SPARSE.toarray()
    return local + other + forward(x) + backward(x) + float(os.environ.get("PG_JAX_TEST_BONUS", 0))
"""
X = np.float32([1, 2, 3])


def defined(source=SOURCE):
    module = types.ModuleType("mine")
    vars(module).update(jax=jax, np=np, os=os, sparse=sparse)
    exec(source, vars(module))
    return module


@pytest.mark.parametrize(
    "edit",
    [
        *(f"{name} += 1" for name in ("SCALE", "SHIFT", "SLOPE", "PULL", "TABLE[1]", "SLOTS.power")),
        "SPARSE.data[0] = 4",
        "os.environ['PG_JAX_TEST_BONUS'] = '1'",
    ],
)
def test_after_an_edit_a_kept_program_gives_what_a_new_one_does(edit, monkeypatch):
    def program(module):
        return jax.jit(jax.value_and_grad(lambda x: module.mine(x).sum()))

    def run(program, module):
        with keyed_on(fingerprint(module.mine, X).code):
            return np.append(*program(X)).tolist()

    monkeypatch.setenv("PG_JAX_TEST_BONUS", "0")
    old = defined()
    kept = program(old)
    before = run(kept, old)
    exec(edit, vars(old))
    assert before != run(kept, old) == np.append(*program(defined(SOURCE + edit))(X)).tolist()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("local", "renamed"),
        ("helper", "aide"),
        ("return 1", "return 2"),
        ("    other =", "    x + 1\n    other ="),
    ],
)
def test_a_harmless_edit_changes_nothing(old, new):
    assert fingerprint(defined().mine, X).code == fingerprint(defined(SOURCE.replace(old, new)).mine, X).code


def test_python_behind_a_callback_is_never_taken_for_the_same():
    def hidden(x):
        return jax.pure_callback(np.sin, x, x)

    first, second = (fingerprint(hidden, X).code for _ in range(2))
    assert first != second and not is_confirmed(first)


def test_only_library_code_with_plain_settings_goes_untraced():
    gae = pg.estimators.gae
    assert is_built_in((pg.table_policy, pg.SoftmaxPolicy(2), pg.normalized(gae), pg.configure(gae, lam=0.5)))
    for own in (pg.normalized(lambda batch: 0), pg.Network(lambda *_: 0, lambda *_: 0), pg.MLP(X)):
        assert not is_built_in(own)


def test_a_gymnax_environment_is_followed_through_attributes_and_replaced_methods(monkeypatch):
    env = pg.make_env(CartPole())
    codes = [env_code(env)]
    env.env.obs_shape = (5,)
    codes.append(env_code(env))
    for ends in (False, True):
        monkeypatch.setattr(CartPole, "is_terminated", lambda *_, ends=ends: jnp.array(ends), raising=False)
        monkeypatch.setattr(CartPole, "is_terminal", CartPole.is_terminated, raising=False)
        codes.append(env_code(env))
    assert len(set(codes)) == 4


# Action 1 pays 1, once. The policy takes it with probability sigmoid(params + KNOB.bias).
BANDIT = pg.TabularMDP(transition=[[[1], [1]]], reward=[[0, 1]], initial=[1], horizon=1)
KNOB = types.SimpleNamespace(bias=0.0)


@jax.jit
def shifted(x):
    return x + KNOB.bias


def policy(params, obs):
    return jnp.stack([0.0, shifted(params)])


def linear(params, obs):
    return pg.Gaussian(shifted(params)[None], jnp.zeros(1))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


AT = (BANDIT, policy, 0.0)
ONE_STEP = pg.LQG(state_cost=0.0, action_cost=1.0, horizon=1)
TRAINED = TrainedPolicy(pg.a2c(policy=pg.Network(policy, None)), pg.make_env(BANDIT), Agent(0.0, None))


def under_vmap():
    with jax.enable_x64():
        return jax.vmap(lambda x: pg.exact.gradient(BANDIT, policy, x, gamma=1))(np.zeros(1))[0]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: pg.exact.objective(*AT, gamma=1), sigmoid),
        (lambda: pg.exact.gradient(*AT, gamma=1), lambda b: sigmoid(b) * sigmoid(-b)),
        (under_vmap, lambda b: sigmoid(b) * sigmoid(-b)),
        (lambda: pg.exact.hessian(*AT, gamma=1), lambda b: -sigmoid(b) * sigmoid(-b) * np.tanh(b / 2)),
        (lambda: pg.exact.fisher(*AT, gamma=1), lambda b: sigmoid(b) * sigmoid(-b)),
        (lambda: pg.exact.objective(ONE_STEP, linear, 0.0, gamma=1), lambda b: -(b**2) - 1),
        (lambda: pg.sample_batch(*AT).distribution.probs[0, 0, 1], sigmoid),
        (lambda: pg.sample_batch(*AT, critic=shifted_value).value[0, 0], lambda b: b),
        (lambda: TRAINED.act(BANDIT.observation[0]), lambda b: b > 0),
        (lambda: TRAINED.evaluate(2), lambda b: b > 0),
    ],
)
def test_a_call_follows_a_global_and_the_same_call_again_compiles_nothing(
    call, expected, monkeypatch, compiles
):
    for bias in (-1.0, 2.0):
        monkeypatch.setattr(KNOB, "bias", bias)
        np.testing.assert_allclose(call(), expected(bias), rtol=1e-6)
    compiles.clear()
    call()
    assert compiles == []


def shifted_value(obs):
    return shifted(0.0)


def test_the_exact_answer_follows_an_attribute_of_an_lqg():
    lqg = pg.LQG(state_cost=0.0, action_cost=1.0, horizon=1)
    assert pg.exact.objective(lqg, linear, 0.0, gamma=1) == -1
    lqg.action_cost, lqg.horizon = 2 * lqg.action_cost, 3
    assert pg.exact.objective(lqg, linear, 0.0, gamma=1) == -6


def test_repeated_checks_keep_few_traces_and_compile_nothing(monkeypatch, compiles):
    pg.exact.gradient(*AT, gamma=1)
    compiles.clear()
    monkeypatch.setattr(tracing, "_MOST_TRACES", 20)
    for _ in range(30):
        assert pg.exact.gradient(*AT, gamma=1) == 0.25
    assert tracing.trace_to_jaxpr.cache_info().currsize < 40 and compiles == []


def test_a_block_of_the_same_code_traces_the_policy_once():
    calls = []

    def counted(params, obs):
        calls.append(1)
        return policy(params, obs)

    pg.exact.gradient(BANDIT, counted, 0.0, gamma=1)
    calls.clear()
    with same_code():
        found = [pg.exact.gradient(BANDIT, counted, x, gamma=1) for x in (0.0, 1.0, 2.0)]
    assert len(calls) == 1
    np.testing.assert_allclose(found, sigmoid(np.arange(3.0)) * sigmoid(-np.arange(3.0)))
