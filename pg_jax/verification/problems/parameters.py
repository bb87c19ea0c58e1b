"""Parameters to check at: away from a network's start, where a bias can hide."""

import functools
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from pg_jax._util.checks import InputError
from pg_jax._util.precision import float32, widen
from pg_jax._xla.compiling import jit
from pg_jax._xla.tracing import keyed_on
from pg_jax.fingerprints import code_of, is_built_in
from pg_jax.networks import applied, by_value, is_network, map_constants
from pg_jax.networks.memory import has_memory
from pg_jax.types import CriticFunction, Observation, Params


def generic_params(network: Any, obs: Observation) -> Params:
    """Parameters away from the network's start, where it is often uniform or zero."""
    network = by_value(network)
    with float32(), keyed_on("" if is_built_in(network) else code_of(network.init, jax.random.key(0), obs)):
        return perturbed(_initial_params(network, obs), 0, 1.0, network)


def critic_function(critic: Any, obs: Observation) -> CriticFunction:
    """A network at generic parameters, or a function as it is, as a pytree that a program can take."""
    if is_network(critic):
        return at_params(critic, generic_params(critic, obs))
    if has_memory(critic):
        if not isinstance(critic, functools.partial):
            raise InputError("A critic with memory needs an init, to make parameters at which to check it.")
        return Partial(critic.func, *critic.args)
    return critic if isinstance(critic, Partial) else Partial(critic)


def at_params(network: Any, params: Params) -> CriticFunction:
    """`network` as a function of one observation."""
    return Partial(applied(network), params)


def perturbed(params: Params, seed: int, amount: float, network: Any = None) -> Params:
    """`params` in float64 with noise that moves each layer's output by about `amount`.

    What `network` holds beside its trained parameters, such as batch statistics, stays as it is.
    """
    rng, params = np.random.default_rng(seed), widen(params)

    def perturb(leaf: np.ndarray, inputs: int) -> np.ndarray:
        spread = inputs**-0.5 if leaf.ndim > 1 else 0.3
        return (
            np.asarray(leaf + amount * spread * rng.normal(size=leaf.shape)) if leaf.dtype == float else leaf
        )

    def perturb_layer(layer: Any) -> Any:
        # The last axis of a kernel is usually the outputs, but `Linear` may put them first. The bias tells.
        outputs = layer["bias"].size if _is_layer(layer) else None
        return jax.tree.map(
            lambda x: perturb(x, max(x.size // (outputs or max((1, *x.shape[-1:]))), 1)), layer
        )

    moved = jax.tree.map(perturb_layer, params, is_leaf=_is_layer)
    return map_constants(network, lambda _, kept: kept, moved, params)


def _is_layer(part: Any) -> bool:
    return (
        isinstance(part, dict) and part.keys() == {"kernel", "bias"} and isinstance(part["bias"], np.ndarray)
    )


@functools.partial(jit, static_argnums=0)
def _initial_params(network: Any, obs: Observation) -> Params:
    return network.init(jax.random.key(0), obs)
