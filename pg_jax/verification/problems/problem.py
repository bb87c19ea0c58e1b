"""`World`: an environment, a policy and a discount, with all that does not depend on the estimator."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.precision import float32, float64, widen
from pg_jax._util.trees import flatten
from pg_jax._xla.compiling import jit
from pg_jax.distributions import Categorical
from pg_jax.networks import Network, by_value
from pg_jax.policy import as_function
from pg_jax.types import Policy
from pg_jax.verification.methods.compiled import Episodes

# Rows, padding included, in one call of a program. It bounds the memory.
CHUNK_ROWS = 36_000
_CHUNK_ENTRIES = 2**22


@dataclasses.dataclass(eq=False)
class World:
    """Where an estimator is checked. Critics go by name: "zero", "exact", "wrong", "fitted" or "own".

    Attributes:
        mdp: A `TabularMDP`, an `LQG` or an `Env`.
        policy: As the caller gave it.
        params: The policy's parameters, in float64.
        off_policy: Episodes come from the same policy at other parameters.
        own_critic: The caller's values, function or network, if any.
    """

    name: str
    mdp: Any
    policy: Any
    params: Any
    gamma: float
    discount_steps: bool = True
    off_policy: bool = False
    own_critic: Any = None

    def __post_init__(self) -> None:
        self.function = as_function(self.policy)
        self.acting_params = perturbed(self.params, 1, 0.3) if self.off_policy else self.params
        self.size = flatten(self.params).size

    @property
    def critics(self) -> tuple[str, ...]:
        """The built-in critics that exist here."""
        raise NotImplementedError

    @property
    def rows(self) -> int:
        """T, for sampled batches."""
        raise NotImplementedError

    @property
    def meets_limit(self) -> bool:
        """Whether an episode can be cut by the time limit. If none can, the two targets are one."""
        return True

    @property
    def one_obs(self) -> Any:
        """An observation."""
        raise NotImplementedError

    def gradient(self, critic: str, time_limit: str) -> np.ndarray | None:
        """The exact gradient [P] of the target, or None if it is not known."""
        raise NotImplementedError

    def magnitude(self, critic: str, time_limit: str) -> float:
        """The largest reward or value that is known to occur. Rounding errors are in proportion to it."""
        raise NotImplementedError

    @property
    def largest_score(self) -> float:
        """The largest `‖psi‖` that is known to occur, however unlikely its action."""
        raise NotImplementedError

    def draw(self, seed: int, num_batches: int, batch_size: int) -> Any:
        """Fresh episodes from `rollout.episodes`, for `episodes` to complete."""
        raise NotImplementedError

    def episodes(self, drawn: Any, critic: str, time_limit: str) -> Episodes:
        """`drawn` with the policy's and the critic's outputs at every step."""
        raise NotImplementedError

    @functools.cached_property
    def cost(self) -> float:
        """Roughly the memory for one row, as a multiple of a small problem's."""
        return max(1.0, (flatten(self.one_obs).size + 4 * math.sqrt(self.size)) / 256)

    def chunk(self, rows: int, batch_size: int) -> int:
        """N, the number of batches in one call of a program."""
        return max(1, min(int(CHUNK_ROWS / (self.cost * rows * batch_size)), _CHUNK_ENTRIES // self.size))


def features(obs: Any) -> Array:
    """One observation, any pytree, as a vector."""
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(obs)])


def is_network(candidate: Any) -> bool:
    """Whether `candidate` has `init` and `apply`."""
    return isinstance(candidate, nn.Module | Network)


def generic_params(network: Any, obs: Any) -> Any:
    """Parameters away from the network's start, where it is often uniform or zero and would hide a bias."""
    with float32():
        return perturbed(_initial_params(by_value(network), obs), 0, 1.0)


def critic_function(critic: Any, obs: Any) -> Callable[[Any], Any]:
    """A network at generic parameters, or a function as it is, for one observation like `obs`."""
    return functools.partial(critic.apply, generic_params(critic, obs)) if is_network(critic) else critic


def perturbed(params: Any, seed: int, amount: float) -> Any:
    """`params` in float64 with noise that moves each layer's output by about `amount`."""
    rng = np.random.default_rng(seed)

    def perturb(leaf: np.ndarray) -> np.ndarray:
        if leaf.dtype != np.float64:
            return leaf
        spread = 1 / math.sqrt(math.prod(leaf.shape[:-1])) if leaf.ndim > 1 else 0.3
        return np.asarray(leaf + amount * spread * rng.normal(size=leaf.shape))

    return jax.tree.map(perturb, widen(params))


def largest_score(policy: Policy, params: Any, obs: Any) -> float:
    """The largest `‖psi‖` of any discrete action at observations [S, ...], or at 1,024 of them; else 0."""
    stride = math.ceil(len(jax.tree.leaves(obs)[0]) / 1024)
    with float64():
        return float(_largest_score(policy, params, widen(jax.tree.map(lambda x: x[::stride], obs))))


@functools.partial(jit, static_argnums=0)
def _initial_params(network: Any, obs: Any) -> Any:
    return network.init(jax.random.key(0), obs)


@functools.partial(jit, static_argnums=0)
def _largest_score(policy: Policy, params: Any, observations: Any) -> Array:
    def squares(obs: Any) -> Array:
        distribution = policy(params, obs)
        if not isinstance(distribution, Categorical):
            return jnp.zeros(())
        scores = jax.jacrev(lambda point: policy(point, obs).log_probs)(params)  # type: ignore[attr-defined]
        total = sum(jnp.sum(leaf.reshape(len(leaf), -1) ** 2, axis=1) for leaf in jax.tree.leaves(scores))
        return jnp.max(jnp.where(distribution.probs > 0, total, 0))

    return jnp.sqrt(jnp.max(jax.lax.map(squares, observations)))
