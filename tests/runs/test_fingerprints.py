import json
import sys
import types

import optax
import pytest

import pg_jax as pg
from pg_jax.storage.identity import describe, differences

SOURCE = """
import dataclasses, functools, logging
import flax.linen as nn, jax, jax.numpy as jnp, numpy as np
import side_module

SCALE = 2.0
TABLE = np.arange(4000)
OPTIONS = {"cut": 5, "kinds": {"a", "b"}}
UNUSED = 1
calls, counts, log = [], {"n": 0}, logging.getLogger("mine")

@jax.jit
def helper(x):
    return jnp.sum(x, axis=0) + helper_of_helper(x)

def helper_of_helper(x, shift=7):
    return x - shift if x is not None else helper(x)

class Shaper:
    power = 3
    def __call__(self, x):
        return x ** self.power

class Net(nn.Module):
    width: int = 8
    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(self.width)(x))

def make(closed):
    net, bound = Net(), functools.partial(jnp.clip, max=11)
    def mine(batch, *, lam=0.9):
        calls.append(1)
        counts["n"] += 1
        log.debug("hello")
        parts = [helper(x) * 13 for x in batch]
        return SCALE * closed * TABLE, OPTIONS["cut"] + 0, Shaper(), net, bound, side_module.used(parts)
    return mine

mine = make(17)
"""
SIDE = "def used(x): return x + 19\ndef unused(x): return 23"


def described(monkeypatch, old="", new="", name="estimators"):
    assert old in SOURCE + SIDE
    for module_name, source in (("side_module", SIDE), (name, SOURCE)):
        module = types.ModuleType(module_name)
        monkeypatch.setitem(sys.modules, module_name, module)
        exec(compile(source.replace(old, new), f"{module_name}.py", "exec"), vars(module))
    return json.loads(json.dumps(describe(module.mine)))


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("SCALE = 2.0", "SCALE = 3.0", "SCALE was 2.0 and is now 3.0"),
        ("arange(4000)", "arange(4000) % 3999", "TABLE"),
        ('"cut": 5', '"cut": 6', "cut was 5"),
        ("axis=0", "keepdims=0", "code of helper has"),
        ("x - shift", "x + shift", "code of helper_of_helper"),
        ("shift=7", "shift=8", "defaults"),
        ("power = 3", "power = 4", "power was 3"),
        ("width: int = 8", "width: int = 9", "width was 8"),
        ("nn.tanh", "nn.relu", "code of __call__"),
        ("max=11", "max=12", "max was 11"),
        ("* 13", "* 14", "code of mine"),
        ("make(17)", "make(18)", "closed was 17"),
        ("x + 19", "x + 20", "code of used"),
    ],
)
def test_a_change_in_anything_that_the_function_uses_is_named(monkeypatch, old, new, named):
    found = list(differences(described(monkeypatch), described(monkeypatch, old, new)))
    assert any(named in line for line in found), found


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "        calls.append(1)",
            '        """Words."""\n\n        # More words.\n        calls.append(\n1)',
        ),
        ("UNUSED = 1", "UNUSED = 2"),
        ("return 23", "return 24"),
        ('[], {"n": 0}', '[1, 1], {"n": 2}'),
    ],
)
def test_comments_paths_counters_and_unused_code_play_no_part(monkeypatch, old, new):
    assert described(monkeypatch) == described(monkeypatch, old, new, name="moved")


def test_library_objects_are_told_apart_by_their_settings():
    assert describe(optax.adam(1e-3)) == describe(optax.adam(1e-3)) != describe(optax.adam(1e-2))
    assert describe(optax.linear_schedule(1, 0, 10)) != describe(optax.linear_schedule(1, 0, 20))
    assert describe(pg.normalized(lambda b: b.reward)) != describe(pg.normalized(lambda b: b.value))


def test_using_an_environment_does_not_change_its_description():
    mdp, other = (
        pg.TabularMDP(transition=[[[1], [1]]], reward=[[0, r]], initial=[1], horizon=2) for r in (1, 2)
    )
    before = describe(mdp)
    pg.train(pg.reinforce("reward_to_go", hidden=()), mdp, steps=16)
    assert describe(mdp) == before != describe(other)
