"""Any objective at one policy of a `TabularMDP`: its value, and its gradient in the logits."""

from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy.special import log_softmax, softmax

from pg_jax._util.checks import InputError, number
from pg_jax._util.precision import float64, widen
from pg_jax._util.trees import require_like
from pg_jax._xla.compiling import jit
from pg_jax._xla.tracing import keyed_on
from pg_jax.exact.chain import Chain, mix, reached
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.exact.policies import StatePolicy, all_logits
from pg_jax.fingerprints import code_of, is_built_in
from pg_jax.types import EpisodeObjective, Objective, StepObjective, TableFunction

# An action with no more chance than this moves no float64 sum, and is not listed.
NEVER = 1e-18


class Evaluation:
    """`objective` under `logits` [S, A], with a reference's log-probabilities [S, A] or None.

    Attributes:
        chain: Its rewards have a `StepObjective`'s penalty taken off. That penalty is `log pi` times a
            constant, whose own gradient has a mean of 0. So all that holds for the return holds there too.
    """

    def __init__(
        self,
        objective: Objective | None,
        mdp: TabularMDP,
        logits: np.ndarray,
        reference: np.ndarray | None,
        gamma: float,
        tail: Any = None,
    ) -> None:
        self.objective, self._logits, self._reference = objective, logits, reference
        probs = softmax(logits, axis=1)
        if objective is not None and objective.needs_reference:
            _require_covered(objective, mdp, probs, reference)
        if isinstance(objective, StepObjective):
            with np.errstate(invalid="ignore"):
                penalty = objective.penalty(log_softmax(logits, axis=1), reference)
            mdp = mdp.penalized(np.where(np.isfinite(penalty), penalty, 0))
        require_no_tail(objective, tail)
        self.chain = Chain(mdp, probs, number("gamma", gamma, 0, 1), tail)

    @property
    def value(self) -> float:
        if isinstance(self.objective, EpisodeObjective):
            return np.float64(self._of_episodes[0])
        return self.chain.mdp.initial @ self.chain.values()

    @cached_property
    def logit_gradient(self) -> np.ndarray:
        """[S, A]."""
        if isinstance(self.objective, EpisodeObjective):
            # A state's entries sum to 0. The likeliest action's own would have lost digits.
            is_likeliest = np.arange(self._logits.shape[1]) == self._logits.argmax(axis=1)[:, None]
            others = self._of_episodes[1] * self.chain.live[:, None] * ~is_likeliest
            return others - is_likeliest * others.sum(axis=1, keepdims=True)
        return self.chain.logit_gradient(self.chain.gamma)

    @cached_property
    def _of_episodes(self) -> tuple[np.ndarray, np.ndarray]:
        assert isinstance(self.objective, EpisodeObjective)
        function = self.objective.on(self.chain.mdp, self.chain.gamma, softmax(self._logits, axis=1) > NEVER)
        arguments = widen((self._logits.copy(), None if self._reference is None else self._reference.copy()))
        with float64():
            code = "" if is_built_in(self.objective) else code_of(function, *arguments)
            with keyed_on(code):
                return widen(_value_and_gradient(function, *arguments))


def reference_table(at_states: StatePolicy, reference: Any) -> np.ndarray | None:
    """The log-probabilities [S, A] of the same policy at the parameters `reference`, if there are any."""
    if reference is None:
        return None
    params, mdp = at_states.params.tree, at_states.mdp
    reference = (
        np.asarray(reference, float)
        if isinstance(reference, list) and hasattr(params, "shape")
        else reference
    )
    require_like("reference", reference, params)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(reference)):
        raise InputError("reference cannot be traced by jit, grad or vmap. Only params can.")
    with float64(), jax.ensure_compile_time_eval(), keyed_on(at_states.code):
        logits = all_logits(at_states.function, mdp.num_actions, widen(reference), widen(mdp.observation))
    with np.errstate(invalid="ignore"):
        return log_softmax(np.where(mdp.terminal[:, None], 0, np.asarray(logits)), axis=1)


def require_reference(objective: Objective | None, reference: Any) -> None:
    """Refuses the lack of a reference that the objective needs."""
    if objective is not None and objective.needs_reference and reference is None:
        raise InputError(f"{objective.name} needs reference=, the reference policy's parameters.")


def require_no_tail(objective: Objective | None, tail: Any) -> None:
    """Refuses values at the time limit for an objective that has no place for them."""
    if isinstance(objective, EpisodeObjective) and tail is not None:
        raise InputError(f"{objective.name} is a function of whole episodes, so it takes no tail.")


def _require_covered(objective: Objective, mdp: TabularMDP, probs: np.ndarray, reference: Any) -> None:
    require_reference(objective, reference)
    missed = (probs > 0) & ~(np.exp(reference) > 0) & ~mdp.terminal[:, None]
    if missed.any():
        missed &= reached(mix(mdp, probs) > 0, mdp.initial > 0)[:, None]
    if missed.any():
        state, action = np.argwhere(missed)[0]
        raise InputError(
            f"The reference gives action {action} no chance in state {state}, where the policy can take it, "
            f"so the KL of {objective.name} is infinite. Its logits must be finite wherever the policy's are."
        )


@jit
def _value_and_gradient(function: TableFunction, logits: Array, reference: Any) -> tuple[Array, Array]:
    return jax.value_and_grad(lambda logits: function(jax.nn.log_softmax(logits), reference))(logits)
