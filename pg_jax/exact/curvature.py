"""Second-order quantities. Matrices are [P, P], over the parameters in the order of `ravel_pytree`."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from pg_jax.checks import number
from pg_jax.compiling import jit
from pg_jax.exact import differentiable, tables
from pg_jax.exact.evaluation import normalizer
from pg_jax.exact.lqg import LQG
from pg_jax.exact.mdp import TabularMDP
from pg_jax.exact.policies import Parameters, StatePolicy
from pg_jax.precision import float64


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
    at_states = None if isinstance(mdp, LQG) else StatePolicy(mdp, policy, params)
    live = None if at_states is None else at_states.chain(gamma, tail).live
    with float64():
        point, unravel = ravel_pytree(parameters.tree)

        def objective(flat: Array) -> Array:
            if at_states is None:
                assert isinstance(mdp, LQG)
                return mdp.objective(policy, unravel(flat), gamma=gamma, tail=tail)
            return differentiable.objective(at_states, unravel(flat), gamma, tail, live)

        def row(index: Array) -> Array:
            return jax.jvp(
                jax.grad(objective), (point,), (jax.nn.one_hot(index, point.size, dtype=point.dtype),)
            )[1]

        # A few rows at a time, since each holds the values of every step.
        rows = jit(lambda indices: jax.lax.map(row, indices, batch_size=min(16, point.size)))
        return normalizer(gamma, normalized) * np.asarray(rows(np.arange(point.size)))


def fisher(
    mdp: TabularMDP, policy: Any, params: Any, *, gamma: float, normalized: bool = False
) -> np.ndarray:
    """`F = sum_t gamma^t E[psi_t psi_t^T]` [P, P]. `normalized` multiplies by `1 - gamma`."""
    at_states = StatePolicy(mdp, policy, params)
    tables.check_size("The Fisher matrix", at_states.params.size**2, "Use a smaller policy.")
    chain = at_states.chain(gamma)
    root = np.sqrt(chain.visits(chain.gamma)[:, None] * chain.probs)
    factor = (root[..., None] * at_states.scores(chain.probs)).reshape(root.size, -1)
    return normalizer(gamma, normalized) * (factor.T @ factor)


def natural_gradient(mdp: TabularMDP, policy: Any, params: Any, *, gamma: float, damping: float = 0.0) -> Any:
    """`(F + damping I)^+ grad J`, a pytree like `params`. For a table policy it is the centred advantage.

    F is singular for every softmax, so this is the solution of least norm. It is found from a square root
    of F, which keeps twice the digits and never builds a [P, P] matrix.
    """
    damping = number("damping", damping, 0)
    at_states = StatePolicy(mdp, policy, params)
    chain = at_states.chain(gamma)
    root = np.sqrt(chain.visits(chain.gamma)[:, None] * chain.probs)
    factor = (root[..., None] * at_states.scores(chain.probs)).reshape(root.size, -1)
    target = np.divide(chain.logit_gradient(chain.gamma), root, out=np.zeros_like(root), where=root > 0)
    left, singular, right = np.linalg.svd(factor, full_matrices=False)
    kept = singular > max(factor.shape) * np.finfo(float).eps * singular[0]
    gains = singular[kept] / (singular[kept] ** 2 + damping)
    return at_states.params.unravel((gains * (target.ravel() @ left)[kept]) @ right[kept])
