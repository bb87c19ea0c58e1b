"""The built-in networks without memory. Each takes one observation; callers vmap."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax.distributions import Categorical, Distribution, Gaussian, MultiCategorical

ACTIVATIONS = {"tanh": jnp.tanh, "relu": jax.nn.relu, "swish": jax.nn.swish}


class Linear(nn.Module):
    """`nn.Dense`, with the kernel's longer axis last: on a CPU its gradient is then up to 4 times faster."""

    outputs: int
    scale: float = 1.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        inputs, x = x.shape[-1], x.astype(jnp.result_type(x, jnp.float32))
        # Orthogonal weights would put a QR factorisation for each layer into every compile.
        limit = self.scale * (3 / inputs) ** 0.5
        kernel = self.param("kernel", uniform, tuple(sorted((inputs, self.outputs))), limit)
        bias = self.param("bias", nn.zeros, (self.outputs,), "float32")
        return x @ (kernel.T if inputs > self.outputs else kernel) + bias


class MLP(nn.Module):
    """Maps one observation, any pytree, to `outputs` numbers.

    Attributes:
        hidden: Layer widths. With none, the network is linear: a table, on one-hot observations.
        activation: "tanh", "relu" or "swish".
        channels: If positive, a 3x3 convolution with this many channels first reads each [H, W, C] leaf.
        scale: Of the last layer's first weights.
    """

    outputs: int
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    channels: int = 0
    scale: float = 1.0

    @nn.compact
    def __call__(self, obs: Any) -> Array:
        activate = ACTIVATIONS[self.activation]
        leaves = jax.tree.leaves(obs)
        if self.channels:
            if not any(jnp.ndim(leaf) == 3 for leaf in leaves):
                raise InputError(f"channels={self.channels} needs [H, W, C] observations; these have none.")
            leaves = [activate(Linear(self.channels)(_patches(x))) if x.ndim == 3 else x for x in leaves]
        x = jnp.concatenate([jnp.ravel(leaf) for leaf in leaves])
        for width in self.hidden:
            x = activate(Linear(width)(x))
        return Linear(self.outputs, self.scale)(x)


class SoftmaxPolicy(nn.Module):
    """A `Categorical` with logits [num_actions] from an `MLP`. It starts nearly uniform.

    With a tuple of sizes it is a `MultiCategorical`.
    """

    num_actions: int | tuple[int, ...]
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    channels: int = 0

    @nn.compact
    def __call__(self, obs: Any) -> Distribution:
        sizes = self.num_actions
        logits = MLP(int(np.sum(sizes)), self.hidden, self.activation, self.channels, 0.01)(obs)
        return MultiCategorical(logits, sizes) if isinstance(sizes, tuple | list) else Categorical(logits)


class GaussianPolicy(nn.Module):
    """A `Gaussian` over [action_size] from an `MLP`.

    Its log spread starts at `log_std`, and is a free parameter or, with `state_dependent_std`, an output.
    """

    action_size: int
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    channels: int = 0
    state_dependent_std: bool = False
    log_std: float = 0.0

    @nn.compact
    def __call__(self, obs: Any) -> Gaussian:
        size = self.action_size
        outputs = 2 * size if self.state_dependent_std else size
        out = MLP(outputs, self.hidden, self.activation, self.channels, 0.01)(obs)
        offset = (
            out[size:] if self.state_dependent_std else self.param("log_std", nn.zeros, (size,), "float32")
        )
        return Gaussian(out[:size], self.log_std + offset)


class Heads(nn.Module):
    """The distribution that `policy` gives, and with a `critic` the pair of both outputs."""

    policy: nn.Module
    critic: nn.Module | None = None

    def __call__(self, x: Array) -> Any:
        return self.policy(x) if self.critic is None else (self.policy(x), self.critic(x))


class Torso(nn.Module):
    """The hidden layers of an `MLP`, of which there is at least one, and then `head`."""

    head: nn.Module
    hidden: tuple[int, ...]
    activation: str = "tanh"
    channels: int = 0

    @nn.compact
    def __call__(self, obs: Any) -> Any:
        layers = MLP(self.hidden[-1], self.hidden[:-1], self.activation, self.channels)
        return self.head(ACTIVATIONS[self.activation](layers(obs)))


def gaussian_units(variables: Any, centre: Array, spread: Array) -> tuple[Any, Any]:
    """`origin` and `unit`, such that a `GaussianPolicy` at `origin + unit * x` draws `centre + spread * a`
    where at `x` it draws `a`. Both are trees like `variables`, which may hold it among `Heads`.
    """
    origin, unit = (jax.tree.map(lambda _, x=x: x, variables) for x in (0.0, 1.0))
    own, own_origin, own_unit = (_policy_head(tree) or tree["params"] for tree in (variables, origin, unit))
    layers = own["MLP_0"]
    last = f"Linear_{len(layers) - 1}"
    if "log_std" in own:
        own_origin["log_std"] = jnp.log(spread)
    else:
        centre, spread = jnp.append(centre, jnp.log(spread)), jnp.append(spread, jnp.ones_like(spread))
    is_transposed = layers[last]["kernel"].shape[1] != len(spread)
    own_origin["MLP_0"][last]["bias"] = centre
    own_unit["MLP_0"][last] = {"kernel": spread[:, None] if is_transposed else spread, "bias": spread}
    return origin, unit


def _policy_head(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return None
    return tree.get("policy") or next(filter(None, map(_policy_head, tree.values())), None)


def table_policy(params: Array, obs: Array) -> Categorical:
    """Softmax of the row of `params` [S, A] that a one-hot `obs` [S] picks; linear on other observations."""
    if jnp.ndim(params) != 2 or len(params) != jnp.size(obs):
        raise InputError(
            f"table_policy needs a table [S, A] with a row for each observed number. Observations have shape "
            f"{jnp.shape(obs)}, but the table has {jnp.shape(params)}."
        )
    return Categorical(jnp.ravel(obs) @ params)


class TablePolicy(nn.Module):
    """`table_policy` as a module that can be trained. Its table [S, A] starts at zero."""

    num_actions: int

    @nn.compact
    def __call__(self, obs: Array) -> Categorical:
        return table_policy(self.param("table", nn.zeros, (obs.size, self.num_actions), "float32"), obs)


def _patches(image: Array) -> Array:
    """Every 3x3 window, [H - 2, W - 2, 9 C]. A convolution vmapped over seeds is a slow grouped one."""
    height, width = image.shape[0] - 2, image.shape[1] - 2
    return jnp.concatenate([image[i : i + height, j : j + width] for i in range(3) for j in range(3)], -1)


def uniform(key: Array, shape: tuple[int, ...], limit: float) -> Array:
    """First weights within `+- limit`, in float32."""
    return jax.random.uniform(key, shape, jnp.float32, -limit, limit)
