"""Code that is edited between two calls, as in a notebook: training follows it, and a folder refuses it."""

import json
import types

import pytest

import pg_jax as pg
from tests.runs.toys import ENV, assert_same_bits, sweep, walk

SOURCE = """
import jax, jax.numpy as jnp, optax
from gymnax.environments.classic_control import CartPole
import pg_jax as pg
from pg_jax.algorithms.updates import Update

DECAY, TEMPERATURE, PULL, OFFSET, WEIGHT, RATE, SHRINK = 0.5, 1.0, 1.0, 0.0, 1.0, 0.1, 1.0

def body(later, reward):
    return (reward + DECAY * later,) * 2

def estimator(batch):
    local = jax.lax.scan(body, jnp.zeros_like(batch.reward[0]), batch.reward, reverse=True)[1]
    return local - batch.value

def probed(batch):
    return WEIGHT * batch.reward

@jax.custom_vjp
def pulled(x):
    return x
pulled.defvjp(lambda x: (x, None), lambda _, g: (PULL * g,))

@jax.jit
def cooled(x):
    return x / TEMPERATURE

class Shifted(CartPole):
    shift = 0.0
    def reset_env(self, key, params):
        state = super().reset_env(key, params)[1].replace(x=jnp.float32(self.shift))
        return self.get_obs(state), state

class Shrunk(Update):
    def apply(self, problem, learners, key):
        learners, metrics = super().apply(problem, learners, key)
        return {k: x._replace(params=SHRINK * x.params) for k, x in learners.items()}, metrics

env = Shifted()
policy = pg.Network(lambda params, obs: cooled(pulled(params) @ obs), lambda key, obs: jnp.eye(2, 4))
critic = pg.Network(lambda params, obs: params @ obs + OFFSET, lambda key, obs: jnp.ones(4))
settings = {"optimizer": "sgd", "learning_rate": lambda count: RATE, "num_envs": 2, "num_steps": 4}
algorithm = pg.a2c(estimator, policy=policy, critic=critic, **settings)
shrunk = algorithm.replace(update=Shrunk())
probes = pg.Probe([probed], episodes=4)
"""


def defined(source=SOURCE):
    module = types.SimpleNamespace(__name__="mine")
    exec(source, vars(module))
    return module


def train(module, name="algorithm", **options):
    return pg.train(getattr(module, name), module.env, steps=16, **options).curves


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The module, and the folder and curves of its run."""
    module, out = defined(), tmp_path_factory.mktemp("edits")
    return module, out, train(module, out=out, probes=module.probes)


def test_the_same_call_again_compiles_nothing(folder, compiles):
    module, _, curves = folder
    assert_same_bits(train(module, probes=pg.Probe([module.probed], episodes=4)), curves)
    assert compiles == []


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("DECAY", "estimator"),
        ("TEMPERATURE", "policy"),
        ("PULL", "policy"),
        ("OFFSET", "critic"),
        ("RATE", "optimiser"),
        ("WEIGHT", "probes"),
        ("shift", "environment"),
    ],
)
def test_a_folder_names_the_part_that_has_changed_whatever_is_vouched(folder, monkeypatch, name, part):
    module, out, _ = folder
    monkeypatch.setattr(module.env if name == "shift" else module, name, 0.25)
    with pytest.raises(pg.InputError, match=f"experiment:\n  the code of the {part} has changed\nChoose"):
        train(module, out=out, probes=module.probes, same_code=True)


@pytest.mark.slow
def test_training_after_edits_is_that_of_code_written_so(folder):
    edits = "DECAY, TEMPERATURE, PULL, OFFSET, WEIGHT, env.shift = 0.9, 2.0, 3.0, 1.0, 4.0, 0.5"
    module, written = defined(), defined(SOURCE + edits)
    assert_same_bits(train(module, probes=module.probes), folder[2])
    exec(edits, vars(module))
    assert_same_bits(train(module, probes=module.probes), train(written, probes=written.probes))


def test_an_edited_update_rule_is_refused(tmp_path):
    module = defined()
    train(module, "shrunk", out=tmp_path)
    module.SHRINK = 0.5
    with pytest.raises(pg.InputError, match="the code of the algorithm has changed"):
        train(module, "shrunk", out=tmp_path)


def test_an_edited_optimiser_is_refused(tmp_path):
    module = defined(SOURCE + "scaled = optax.stateless(lambda g, _: jax.tree.map(lambda x: -RATE * x, g))")
    module.own = pg.a2c(hidden=(), optimizer=module.scaled, num_envs=2, num_steps=4)
    train(module, "own", out=tmp_path)
    module.RATE = 0.5
    with pytest.raises(pg.InputError, match="the code of the optimiser has changed"):
        train(module, "own", out=tmp_path)


def test_harmless_edits_do_not_block_a_resume(folder):
    source = SOURCE.replace("local", "other").replace("estimator", "renamed")
    module, rows = (
        defined(source.replace("    shift = 0.0", "    shift = 0.0\n    def unused(self): ...")),
        [],
    )
    assert_same_bits(train(module, out=folder[1], probes=module.probes, callback=rows.append), folder[2])
    assert rows == []


def test_after_an_upgrade_only_code_that_traces_otherwise_needs_the_keyword(tmp_path):
    def rewrite(**entries):
        manifest = json.loads((tmp_path / "experiment.json").read_text())
        manifest |= {key: manifest[key] | changes for key, changes in entries.items()}
        (tmp_path / "experiment.json").write_text(json.dumps(manifest))

    whole = sweep(out=tmp_path)
    rewrite(versions={"jax": "0.9.0"})
    assert_same_bits(sweep(out=tmp_path), whole)
    rewrite(versions={"jax": "0.9.0"}, code={"algorithm": "as it traced then"})
    with pytest.raises(pg.InputError, match=r"written with jax 0.9.0.*same_code=True \(--same-code\)"):
        sweep(out=tmp_path)
    with pytest.raises(pg.InputError, match="drift was 1.0 and is now 2.0"):
        sweep(walk(drift=2), out=tmp_path, same_code=True)
    assert_same_bits(sweep(out=tmp_path, same_code=True), whole)
    assert_same_bits(sweep(out=tmp_path), whole)


def test_code_behind_a_callback_cannot_be_confirmed(tmp_path):
    source = "def hidden(b): return jax.pure_callback(abs, b.reward, b.reward, vmap_method='sequential')"
    algorithm = pg.a2c(defined("import jax\n" + source).hidden, hidden=(), critic=None)
    pg.train(algorithm, ENV, steps=256, out=tmp_path)
    with pytest.raises(pg.InputError, match="the estimator runs Python that no trace shows.*same_code=True"):
        pg.train(algorithm, ENV, steps=256, out=tmp_path)
