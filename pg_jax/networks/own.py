"""The networks that users bring, each as a hashable with `init`, and as a checked function."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax.networks.libraries import ByValue, impure, is_module, plain_functions
from pg_jax.networks.memory import Carry, WithMemory
from pg_jax.networks.outputs import without_distrax


@dataclasses.dataclass(frozen=True)
class Network:
    """A policy or critic written as plain functions, for training without flax.

    Attributes:
        apply: `apply(params, obs)` for one observation: a distribution or logits [A], or V [] or Q [A].
        init: `init(key, obs) -> params`.
    """

    apply: Callable[[Any, Any], Any]
    init: Callable[[Array, Any], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Recurrent(WithMemory):
    """A policy or critic with memory.

    Attributes:
        apply: `apply(params, carry, obs) -> (carry, output)` for one step of one episode. The output is that
            of a network without memory. A linen, nnx or Equinox module of `(carry, obs)` will do too, and
            brings its own `init`.
        init: `init(key, obs) -> params`, or `init(key, carry, obs)`. Only training needs it.
        initial_carry: A pytree of arrays such as [H], with no batch axis. Every episode starts with it.
    """

    apply: Any
    init: Any = None
    initial_carry: Carry = None

    def __post_init__(self) -> None:
        leaves = jax.tree.leaves(self.initial_carry)
        if not leaves or not all(map(_is_constant, leaves)):
            raise InputError(
                "pg.Recurrent needs an initial_carry of constant arrays, such as jnp.zeros(64), not "
                f"{self.initial_carry!r:.80}."
            )
        carry, apply, init = jax.tree.map(np.array, self.initial_carry), self.apply, self.init
        if is_network(module := by_value(apply)):
            apply, init = _Method(module, "apply"), init or _Method(module, "init")
        if not callable(apply) or not (init is None or callable(init)):
            raise InputError("pg.Recurrent takes functions: apply(params, carry, obs) and init(key, obs).")
        if _linen_module(init) is not None or _required_arguments(init) == 3:
            init = _WithCarry(init, ByValue(carry))
        for name, value in {"apply": apply, "init": init, "initial_carry": carry}.items():
            object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recurrent) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[Any, ...]:
        return self.apply, self.init, ByValue(self.initial_carry)

    def step(self, params: Any, carry: Carry, obs: Any) -> tuple[Carry, Any]:
        with _explained(obs):
            answer = self.apply(map_constants(self, jax.lax.stop_gradient, params), carry, obs)
        if not isinstance(answer, tuple) or len(answer) != 2:
            found = f"{len(answer)} values" if isinstance(answer, tuple) else f"one {type(answer).__name__}"
            raise InputError(
                f"The apply of a pg.Recurrent must return (carry, output), but returned {found}. With a "
                "value, that is (carry, (distribution, value))."
            )
        return answer[0], without_distrax(answer[1])


def is_network(candidate: Any) -> bool:
    """Whether `by_value(candidate)` can make its own parameters, with `init(key, obs)`."""
    if isinstance(candidate, WithMemory):
        return getattr(candidate, "init", None) is not None
    return isinstance(candidate, nn.Module | Network) or is_module(candidate)


def by_value(network: Any) -> Any:
    """`network` as a hashable. A linen module's lists become tuples, and other modules a `Network`."""
    if is_module(network):
        return Network(*plain_functions(network))
    if not isinstance(network, nn.Module):
        return network
    lists: dict[str, Any] = {
        name: tuple(value) for name, value in vars(network).items() if isinstance(value, list)
    }
    return network.clone(**lists) if lists else network


def read_network(name: str, value: Any) -> Any:
    """A network to train. It may be a function that makes an nnx or Equinox module from a key."""
    if isinstance(value, type):
        raise InputError(f"{name} must be an instance, but is the class itself. Write {value.__name__}().")
    if is_network(value):
        return by_value(value)
    if isinstance(value, WithMemory):
        raise InputError(f"{name} is a pg.Recurrent with no init, but training has to make its parameters.")
    if _required_arguments(value) == 1 and is_module(made := _tried(name, value)):
        return Network(*plain_functions(made, value))
    raise InputError(
        f"{name} must be a linen module or pg.Network(apply, init), an nnx or Equinox module, or a "
        f"pg.Recurrent, since training has to make its parameters; got {value!r}."
    )


def applied(network: Any) -> Any:
    """`function(params, obs)` of a network or a function, or a `WithMemory`. Constants get no gradient."""
    return network if isinstance(network, WithMemory) else _Applied(by_value(network))


def map_constants(network: Any, function: Callable[..., Any], variables: Any, *others: Any) -> Any:
    """`variables` with `function` mapped over those of a linen module's collections that are not "params"."""
    if isinstance(network, Network | Recurrent):
        network = _linen_module(network.init) or _linen_module(network.apply)
    if not isinstance(network, nn.Module) or not isinstance(variables, Mapping):
        return variables
    return jax.tree.map_with_path(
        lambda path, x, *rest: x if path[0].key == "params" else function(x, *rest), variables, *others
    )


@dataclasses.dataclass(frozen=True)
class _Applied:
    network: Any

    def __call__(self, params: Any, obs: Any) -> Any:
        apply = self.network.apply if is_network(self.network) else self.network
        with _explained(obs):
            return without_distrax(apply(map_constants(self.network, jax.lax.stop_gradient, params), obs))


@dataclasses.dataclass(frozen=True)
class _Method:
    """A bound method that is equal for equal modules."""

    module: Any
    method: str

    def __call__(self, *args: Any) -> Any:
        return getattr(self.module, self.method)(*args)


@dataclasses.dataclass(frozen=True)
class _WithCarry:
    """`init(key, carry, obs)` as `init(key, obs)`."""

    init: Callable[..., Any]
    carry: ByValue

    def __call__(self, key: Array, obs: Any) -> Any:
        return self.init(key, jax.tree.map(jnp.array, self.carry.tree), obs)


def _linen_module(method: Any) -> nn.Module | None:
    if isinstance(method, _WithCarry):
        return _linen_module(method.init)
    owner = method.module if isinstance(method, _Method) else getattr(method, "__self__", None)
    return owner if isinstance(owner, nn.Module) else None


def _required_arguments(function: Any) -> int | None:
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return sum(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in listed
    )


def _tried(name: str, make: Callable[[Array], Any]) -> Any:
    try:
        return make(jax.random.key(0))
    except (TypeError, AttributeError) as error:
        raise InputError(
            f"{name} is a function of one argument, so it must make a module from a JAX key, as "
            f"`lambda key: Net(nnx.Rngs(key))` does. It raised: {error}"
        ) from error


def _is_constant(leaf: Any) -> bool:
    return isinstance(leaf, int | float | np.ndarray | np.generic | Array) and not isinstance(
        leaf, jax.core.Tracer
    )


@contextlib.contextmanager
def _explained(obs: Any) -> Iterator[None]:
    try:
        yield
    except (flax.errors.ModifyScopeVariableError, flax.errors.InvalidRngError) as error:
        raise impure(f"Flax says: {error}") from error
    except TypeError as error:
        error.add_note(
            f"The network is traced, so it must use jnp, not NumPy. It got one observation of shape "
            f"{jax.tree.map(jnp.shape, obs)}; states and Discrete observations are one-hot by default."
        )
        raise
