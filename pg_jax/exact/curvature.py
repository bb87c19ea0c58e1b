"""Second-order quantities. Matrices are [P, P], over the parameters in the order of `ravel_pytree`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from pg_jax._util.checks import number
from pg_jax._util.precision import float64
from pg_jax._xla.compiling import jit
from pg_jax._xla.tracing import keyed_on
from pg_jax.exact.chain import Chain
from pg_jax.exact.differentiable import Differentiable
from pg_jax.exact.evaluation import normalizer
from pg_jax.exact.histories import without_memory
from pg_jax.exact.models import tables
from pg_jax.exact.models.lqg import LQG
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.exact.policies import Parameters, StatePolicy

_ROWS_AT_ONCE = 16


def hessian(
    mdp: TabularMDP | LQG,
    policy: Any,
    params: Any,
    *,
    gamma: float,
    normalized: bool = False,
    tail: Any = None,
) -> np.ndarray:
    """The Hessian [P, P] of `objective`, which has the same arguments."""
    parameters = Parameters(params)
    tables.check_size("The Hessian", parameters.size**2, "Use a smaller policy.")
    with float64():
        if isinstance(mdp, LQG):
            objective: Any = mdp.closed_form(policy, params, gamma, tail)
            code = objective.code
        else:
            mdp, policy, tail = without_memory(mdp, policy, tail)
            at_states = StatePolicy(mdp, policy, params)
            objective, code = Differentiable.of(at_states, gamma, tail), at_states.code
        with keyed_on(code):
            return normalizer(gamma, normalized) * np.asarray(_hessian(objective, parameters.tree))


def fisher(
    mdp: TabularMDP, policy: Any, params: Any, *, gamma: float, normalized: bool = False
) -> np.ndarray:
    """`F = sum_t gamma^t E[psi_t psi_t^T]` [P, P]. `normalized` multiplies by `1 - gamma`."""
    at_states = StatePolicy(*without_memory(mdp, policy)[:2], params)
    tables.check_size("The Fisher matrix", at_states.params.size**2, "Use a smaller policy.")
    _, factor = _fisher_root(at_states, at_states.chain(gamma))
    return normalizer(gamma, normalized) * (factor.T @ factor)


def natural_gradient(mdp: TabularMDP, policy: Any, params: Any, *, gamma: float, damping: float = 0.0) -> Any:
    """`(F + damping I)^+ grad J`, a pytree like `params`. For a table policy it is the centred advantage.

    F is singular for every softmax, so this is the solution of least norm. It is found from a square root
    of F, which keeps twice the digits and never builds a [P, P] matrix.
    """
    damping = number("damping", damping, 0)
    at_states = StatePolicy(*without_memory(mdp, policy)[:2], params)
    chain = at_states.chain(gamma)
    root, factor = _fisher_root(at_states, chain)
    target = np.divide(chain.logit_gradient(chain.gamma), root, out=np.zeros_like(root), where=root > 0)
    left, singular, right = np.linalg.svd(factor, full_matrices=False)
    kept = singular > max(factor.shape) * np.finfo(float).eps * singular[0]
    gains = singular[kept] / (singular[kept] ** 2 + damping)
    return at_states.params.unravel((gains * (target.ravel() @ left)[kept]) @ right[kept])


def _fisher_root(at_states: StatePolicy, chain: Chain) -> tuple[np.ndarray, np.ndarray]:
    """The root of each pair's discounted visits [S, A], and R [S * A, P] with `F = R^T R`."""
    root = np.sqrt(chain.visits(chain.gamma)[:, None] * chain.probs)
    return root, (root[..., None] * at_states.scores(chain.probs)).reshape(root.size, -1)


@jit
def _hessian(objective: Callable[[Any], Array], params: Any) -> Array:
    point, unravel = ravel_pytree(params)
    gradient = jax.grad(lambda flat: objective(unravel(flat)))

    def row(index: Array) -> Array:
        return jax.jvp(gradient, (point,), (jax.nn.one_hot(index, point.size, dtype=point.dtype),))[1]

    # A few rows at a time, since each holds the values of every step. Whole batches need no second program.
    size = min(_ROWS_AT_ONCE, point.size)
    return jax.lax.map(row, np.arange(-(-point.size // size) * size), batch_size=size)[: point.size]
