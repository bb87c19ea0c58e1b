from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import pg_jax as pg
from pg_jax.algorithms.normalizers import RunningMoments, normalized_obs
from pg_jax.policy import as_function


class AsTuple(NamedTuple):
    x: Any
    action_mask: Any


@struct.dataclass
class AsDataclass:
    x: Any
    action_mask: Any


def nested(**fields):
    return {"inner": (AsTuple(**fields),), "time": jnp.zeros(())}


def uniform(params, obs):
    return jnp.zeros(3)


@pytest.mark.parametrize("kind", [dict, AsTuple, AsDataclass, nested])
def test_an_action_mask_is_obeyed_in_any_container_and_never_normalised(kind):
    obs = kind(x=jnp.zeros(2), action_mask=jnp.array([True, False, True]))
    ones = jax.tree.map(lambda x: jnp.ones(x.shape), obs)
    normalised = normalized_obs(RunningMoments(ones, ones, 1.0), obs)
    assert sum(bool((x == -1).all()) for x in jax.tree.leaves(normalised)) == len(jax.tree.leaves(obs)) - 1
    for each in (obs, normalised):
        np.testing.assert_allclose(as_function(uniform)(None, each).probs, [0.5, 0, 0.5])


def test_a_mask_of_another_size_is_refused():
    with pytest.raises(pg.InputError, match=r"action_mask has shape \(1,\)"):
        as_function(uniform)(None, {"action_mask": jnp.ones(1)})


def test_a_distribution_of_another_library_is_named():
    foreign = type("Categorical", (), {"__module__": "distrax._src.distributions.categorical"})
    with pytest.raises(pg.InputError, match="returned distrax's Categorical"):
        as_function(lambda params, obs: foreign())(None, jnp.zeros(1))


class Normed(nn.Module):
    frozen: bool

    @nn.compact
    def __call__(self, obs):
        return nn.BatchNorm(use_running_average=self.frozen)(obs)


def test_batch_statistics_get_no_gradient_and_may_not_move():
    obs = jnp.array([1.0, 2.0])
    variables = Normed(True).init(jax.random.key(0), obs)
    gradient = jax.grad(lambda variables: as_function(Normed(True))(variables, obs).log_prob(0))(variables)
    assert all(x.all() for x in jax.tree.leaves(gradient["params"]))
    assert not any(x.any() for x in jax.tree.leaves(gradient["batch_stats"]))
    with pytest.raises(pg.InputError, match="pure function"):
        as_function(Normed(False))(variables, obs)
