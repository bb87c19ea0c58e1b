"""Parameters to check at: away from a network's start, where a bias can hide."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from pg_jax._util.precision import float32, widen
from pg_jax._xla.compiling import jit
from pg_jax._xla.tracing import keyed_on
from pg_jax.fingerprints import code_of, is_built_in
from pg_jax.networks import Network, by_value
from pg_jax.types import CriticFunction, Observation, Params


def is_network(candidate: Any) -> bool:
    """Whether `candidate` has `init` and `apply`."""
    return isinstance(candidate, nn.Module | Network)


def generic_params(network: Any, obs: Observation) -> Params:
    """Parameters away from the network's start, where it is often uniform or zero."""
    with float32():
        network = by_value(network)
        with keyed_on("" if is_built_in(network) else code_of(network.init, jax.random.key(0), obs)):
            return perturbed(_initial_params(network, obs), 0, 1.0)


def critic_function(critic: Any, obs: Observation) -> CriticFunction:
    """A network at generic parameters, or a function as it is, for one observation like `obs`."""
    return functools.partial(critic.apply, generic_params(critic, obs)) if is_network(critic) else critic


def perturbed(params: Params, seed: int, amount: float) -> Params:
    """`params` in float64 with noise that moves each layer's output by about `amount`."""
    rng = np.random.default_rng(seed)

    def perturb(leaf: np.ndarray) -> np.ndarray:
        if leaf.dtype != np.float64:
            return leaf
        # A kernel may be [in, out] or, as in `Linear`, [out, in]. The larger count of inputs is the safe one.
        inputs = max(math.prod(leaf.shape[:-1]), leaf.shape[-1]) if leaf.ndim > 1 else 0
        return np.asarray(leaf + amount * (inputs**-0.5 if inputs else 0.3) * rng.normal(size=leaf.shape))

    return jax.tree.map(perturb, widen(params))


@functools.partial(jit, static_argnums=0)
def _initial_params(network: Any, obs: Observation) -> Params:
    return network.init(jax.random.key(0), obs)
