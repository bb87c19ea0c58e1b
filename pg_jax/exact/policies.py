"""A policy at every state of an MDP, in float64: its probabilities, its scores, and the chain rule."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy.special import softmax

from pg_jax._util.checks import InputError, number
from pg_jax._util.precision import float64, widen
from pg_jax._xla.compiling import jit
from pg_jax._xla.tracing import keyed_on
from pg_jax.distributions import Categorical, require_known_law
from pg_jax.exact.chain import Chain
from pg_jax.exact.models import tables
from pg_jax.exact.models.mdp import TabularMDP, require_table
from pg_jax.fingerprints import code_of
from pg_jax.networks.memory import has_memory
from pg_jax.policy import as_function

MAX_SCORES = 2**26  # states x actions x parameters
_CHUNK_STATES, _CHUNK_ENTRIES = 2**13, 2**22


class Parameters:
    """A parameter pytree as float64. Leaves that are not floating get a gradient of 0."""

    def __init__(self, params: Any) -> None:
        self.tree = widen(params)
        self.size = sum(leaf.size for leaf in jax.tree.leaves(self.tree))
        self.traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(params))
        if self.traced and not jax.enable_x64.value:
            raise InputError(
                "Exact results are float64, so jit, grad and vmap over them need `with jax.enable_x64():`. "
                "Or call pg.exact.gradient directly, which needs no setting."
            )

    def require_floats(self) -> None:
        """Refuse parameters that could only have a gradient of 0."""
        if not any(leaf.dtype == np.float64 for leaf in jax.tree.leaves(self.tree)):
            raise InputError("params has no floating-point leaf to differentiate. Write 0.0 for 0.")

    def unravel(self, vector: np.ndarray) -> Any:
        """A vector [P] as a pytree like the parameters."""
        leaves, structure = jax.tree.flatten(self.tree)
        parts = np.split(vector, np.cumsum([leaf.size for leaf in leaves])[:-1])
        return jax.tree.unflatten(structure, [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves)])


class StatePolicy:
    """`policy` with `params` on the states of `mdp`, evaluated a chunk of states at a time.

    `code` is the policy's fingerprint. Any other compiled program that holds the policy is `keyed_on` it.
    """

    def __init__(self, mdp: TabularMDP, policy: Any, params: Any) -> None:
        require_table(mdp)
        if has_memory(policy):
            raise InputError(
                "This routine works state by state, but the policy has memory. Of the exact routines, "
                "objective, gradient, hessian, fisher, natural_gradient and ascend take such a policy."
            )
        self.mdp, self.function, self.params = mdp, as_function(policy), Parameters(params)
        with float64():
            self.code = code_of(self.function, self.params.tree, widen(mdp.observe_states(0)))

    def chain(self, gamma: float, tail: Any = None) -> Chain:
        """The Markov chain under this policy."""
        return Chain(self.mdp, softmax(self.logits, axis=1), number("gamma", gamma, 0, 1), tail)

    @cached_property
    def logits(self) -> np.ndarray:
        """[S, A], and 0 in terminal states."""
        if self.params.traced:
            raise InputError(
                "Of the exact routines, only objective and gradient run under jit, grad or vmap."
            )
        logits = np.where(self.mdp.terminal[:, None], 0, self._at_all_states(all_logits))
        if not (usable := np.isfinite(logits.max(axis=1))).all():
            state = usable.argmin()
            raise InputError(
                f"The policy's logits in state {state} are {logits[state]}. They must be finite, or -inf to "
                "mask an action, and leave one action unmasked."
            )
        return logits

    def pull_back(self, cotangent: np.ndarray) -> Any:
        """`sum_{s,a} cotangent[s, a] * grad logits[s, a]`, a pytree like the parameters."""
        self.params.require_floats()
        total = None
        with float64(), keyed_on(self.code):
            for states, fresh, obs in self._chunks():
                part = widen(_pull_back(*self._arguments(obs), cotangent[states] * fresh[:, None]))
                total = part if total is None else jax.tree.map(np.add, total, part)
        return jax.tree.map(np.array, total)

    def scores(self, probs: np.ndarray) -> np.ndarray:
        """`grad log pi(a|s)` [S, A, P], flat in the order of `ravel_pytree`; 0 where `probs` [S, A] is."""
        self.params.require_floats()
        tables.check_size(
            "The scores of every action in every state",
            probs.size * self.params.size,
            "Use a smaller policy or MDP, or sample.",
            MAX_SCORES,
        )
        scores = self._at_all_states(_jacobians)
        scores[probs == 0] = 0
        scores -= probs[:, None] @ scores
        scores[probs == 0] = 0
        return scores

    def _arguments(self, obs: Any) -> tuple[Any, ...]:
        return self.function, self.mdp.num_actions, self.params.tree, obs

    def _at_all_states(self, evaluate: Callable[..., Array]) -> np.ndarray:
        with float64(), keyed_on(self.code):
            parts = [np.asarray(evaluate(*self._arguments(obs)))[fresh] for _, fresh, obs in self._chunks()]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray, Any]]:
        # The last chunk wraps around, so that all have one shape and share one compiled program.
        total = self.mdp.num_states
        width = sum(leaf.size for leaf in jax.tree.leaves(self.mdp.observe_states(0)))
        size = max(1, min(total, _CHUNK_STATES, _CHUNK_ENTRIES // max(width, 1)))
        for start in range(0, total, size):
            states = np.arange(start, start + size)
            yield states % total, states < total, widen(self.mdp.observe_states(states % total))


def logits_at(policy: Callable[..., Any], num_actions: int, params: Any, obs: Any) -> Array:
    """The logits [A] for one observation."""
    distribution = policy(params, obs)
    if not isinstance(distribution, Categorical):
        raise InputError(
            f"A TabularMDP needs a policy that returns pg.Categorical, not {type(distribution).__name__}."
        )
    require_known_law(distribution)
    logits = jax.numpy.asarray(distribution.logits, np.float64)
    if logits.shape != (num_actions,):
        raise InputError(
            f"The policy's logits have shape {logits.shape}, but the MDP has {num_actions} actions."
        )
    return logits


@partial(jit, static_argnums=(0, 1))
def all_logits(policy: Callable[..., Any], num_actions: int, params: Any, obs: Any) -> Array:
    """The logits [S, A] for observations [S, ...]."""
    return jax.vmap(partial(logits_at, policy, num_actions, params))(obs)


def derivative(function: Callable[[Any], Array], params: Any) -> Any:
    """The Jacobian of `function` as a pytree like `params`, with float zeros for its integer leaves."""
    jacobian = jax.jacrev(function, allow_int=True)(params)
    return jax.tree.map(
        lambda leaf: leaf if leaf.dtype == np.float64 else jax.numpy.zeros(leaf.shape), jacobian
    )


@jit
def gradient_of(objective: Callable[[Any], Array], params: Any) -> Any:
    """`derivative`, compiled, of a function that is also a pytree."""
    return derivative(objective, params)


def _flat_derivative(function: Callable[[Any], Array], params: Any) -> Array:
    """The Jacobian [N, P] of a function that returns [N], flat in the order of `ravel_pytree`."""
    leaves = jax.tree.leaves(derivative(function, params))
    return jax.numpy.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], axis=1)


@partial(jit, static_argnums=(0, 1))
def _pull_back(policy: Callable[..., Any], num_actions: int, params: Any, obs: Any, cotangent: Array) -> Any:
    return derivative(lambda point: (all_logits(policy, num_actions, point, obs) * cotangent).sum(), params)


@partial(jit, static_argnums=(0, 1))
def _jacobians(policy: Callable[..., Any], num_actions: int, params: Any, obs: Any) -> Array:
    logits = partial(logits_at, policy, num_actions)
    return jax.vmap(lambda one: _flat_derivative(partial(logits, obs=one), params))(obs)
