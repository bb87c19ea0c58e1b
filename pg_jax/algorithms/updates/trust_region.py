"""TRPO's update rule: a natural-gradient step of fixed KL, checked by a line search."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from pg_jax._util.settings import real, whole
from pg_jax._util.trees import flatten_steps, where
from pg_jax.algorithms.base import Mean, Metrics
from pg_jax.algorithms.updates.descent import descend
from pg_jax.algorithms.updates.problem import Learners, Problem
from pg_jax.algorithms.updates.rules import Minibatched
from pg_jax.distributions import Distribution

_SHRINK = 0.8
# Once the residual's square has fallen this far, float32 has only rounding error left to solve for.
_SOLVED = 1e-10


class TrustRegion(Minibatched):
    """The policy takes one step of KL at most `max_kl`; `epochs` and `minibatches` are the critic's."""

    max_kl: Any = real(0.01)
    damping: Any = real(0.1)
    cg_steps: int = whole(10)
    backtracks: int = whole(10)

    can_share: ClassVar[bool] = False

    def apply(self, problem: Problem, learners: Learners, key: Array) -> tuple[Learners, Metrics]:
        params, metrics = self._policy_step(problem, learners["policy"].params)
        critic = {name: learner for name, learner in learners.items() if name == "critic"}
        if critic:
            critic, _ = descend(problem, critic, key, self.epochs, self.minibatches)
        return {"policy": learners["policy"]._replace(params=params), **critic}, metrics

    def _policy_step(self, problem: Problem, params: Any) -> tuple[Any, Metrics]:
        samples = flatten_steps(problem.samples)
        start, unravel = ravel_pytree(params)

        def policy_at(flat: Array) -> Distribution:
            return problem.distribution(unravel(flat), samples, problem.history)

        old, push = jax.linearize(policy_at, start)
        pull = jax.linear_transpose(push, start)
        old_log_prob = old.log_prob(samples.action)

        def gain(new: Distribution) -> Array:
            return jnp.mean(problem.gain(new, samples, old_log_prob=old_log_prob))

        def divergence(new: Distribution) -> Array:
            return jnp.average(old.kl(new), weights=samples.step_weight)

        # The KL's gradient is zero at the old policy, so its Hessian needs none of the network's.
        curvature = jax.linearize(jax.grad(divergence), old)[1]

        def fisher(vector: Array) -> Array:
            return pull(curvature(push(vector)))[0] + self.damping * vector

        old_gain, slope = jax.value_and_grad(gain)(old)
        (gradient,) = pull(slope)
        direction = _conjugate_gradients(fisher, gradient, self.cg_steps)
        # Conjugate gradients keep the residual orthogonal to the solution, so x.Fx = x.g.
        length = direction @ gradient
        full_step = jnp.sqrt(2 * self.max_kl / jnp.where(length > 0, length, jnp.inf)) * direction

        def attempt(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            candidate = start + _SHRINK ** search[0] * full_step
            new = policy_at(candidate)
            return search[0] + 1, (gain(new) > old_gain) & (divergence(new) <= self.max_kl), candidate

        search = (jnp.float32(0), jnp.bool_(False), start)
        _, accepted, candidate = jax.lax.while_loop(
            lambda s: (s[0] < self.backtracks) & ~s[1], attempt, search
        )
        metrics = {"gradient_norm": Mean(jnp.linalg.norm(gradient)), "rejected": Mean(jnp.float32(~accepted))}
        return unravel(jnp.where(accepted, candidate, start)), metrics


def _conjugate_gradients(product: Callable[[Array], Array], b: Array, steps: int) -> Array:
    """Solves `product(x) = b` [P] for a positive semi-definite product, in at most `steps` steps.

    JAX's own solver begins with `product(0)`, and XLA's CPU fusions (jax 0.10, 0.11) can return garbage
    for a matrix product with a constant.
    """

    def improve(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, residual, direction = carry
        image, square = product(direction), residual @ residual
        curvature = direction @ image
        size = square / curvature
        left = residual - size * image
        improved = x + size * direction, left, left + (left @ left) / square * direction
        return where((square > _SOLVED * (b @ b)) & (curvature > 0), improved, carry)

    return jax.lax.fori_loop(0, steps, improve, (jnp.zeros_like(b), b, b))[0]
