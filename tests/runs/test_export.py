"""The loop of every algorithm lowers for accelerators, with no float64 and no call back to the host."""

import functools

import jax
import numpy as np
import pytest

import pg_jax as pg
from pg_jax.algorithms.recipes import RECIPES
from pg_jax.runs import loop
from pg_jax.runs.planning import groups
from pg_jax.runs.planning.grids import read_grid

CASES = [(name, "CartPole-v1") for name in RECIPES] + [("ppo", "Pendulum-v1")]


def faults(algorithm, env):
    (group,) = groups.grouped(algorithm, pg.make_env(env), read_grid(None, str))
    one = loop.loop_of(group.structure)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((3, *x.shape), x.dtype),
        (list(group.structure.leaves), one.state, one.sums),
    )
    part = jax.tree.map(jax.numpy.asarray, loop.stretch(0, 2**20, [2**20], 2**21))
    chunk = jax.vmap(functools.partial(one.advance, part=part))
    try:
        text = jax.export.export(jax.jit(chunk), platforms=("cuda", "tpu"))(*shapes).mlir_module()
    except (ValueError, NotImplementedError) as error:
        return [str(error)]
    assert "stablehlo.while" in text
    return [
        word
        for word in ("xf64>", "<f64>", "custom_call", "stablehlo.send", "stablehlo.outfeed")
        if word in text
    ]


@pytest.mark.parametrize(("name", "env"), CASES)
def test_lowers_cleanly_for_cuda_and_tpu(name, env):
    assert faults(RECIPES[name](hidden=(4,), normalize_obs=True), env) == []


def test_a_host_callback_would_be_found():
    def on_the_host(batch):
        return jax.pure_callback(np.abs, batch.reward, batch.reward, vmap_method="expand_dims")

    assert "callback" in faults(pg.a2c(on_the_host, hidden=(), critic=None), "CartPole-v1")[0]
