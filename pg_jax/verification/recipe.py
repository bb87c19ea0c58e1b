"""What a recipe brings to `verify`: how it collects, its first update, and the bias of each of its habits."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from pg_jax._util.checks import InputError
from pg_jax._util.configured import Configured
from pg_jax._util.keys import key_of
from pg_jax._util.precision import float32, float64, widen
from pg_jax._xla.compiling import jit
from pg_jax._xla.tracing import keyed_on, new_key
from pg_jax.envs import Env, make_env
from pg_jax.estimators import normalized, reward_to_go
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.fingerprints import is_built_in
from pg_jax.networks import is_network
from pg_jax.networks.memory import has_memory
from pg_jax.policy import gives_value
from pg_jax.types import Params, Recipe
from pg_jax.verification.problems.parameters import at_params
from pg_jax.verification.problems.reading import Subject, read_subject
from pg_jax.verification.problems.suite import Question
from pg_jax.verification.problems.world import World
from pg_jax.verification.reporting.formatting import percent
from pg_jax.verification.reporting.mistakes import MISSING_DISCOUNT
from pg_jax.verification.reporting.report import Report

# The width of the cell that stands in for a built-in one, as a linear policy does for the default MLP.
_SMALL_CELL = 4
_STALE = "with a stale acting policy and an exact critic"

# Verifies an estimator on a question, with the recipe's critic or with one that is named.
Verify = Callable[[Any, Question, str | None], Report]


def policy_has_memory(recipe: Recipe) -> bool:
    """Beside a policy of the user's, `recurrent` concerns the critic alone."""
    return bool(recipe.recurrent) if recipe.policy is None else has_memory(recipe.policy)


def recipe_subject(recipe: Recipe, env: Any, policy: Any, params: Params) -> Subject:
    """The environment with the recipe's policy, unless another is given, and as the recipe bounds it."""
    policy = recipe.policy if policy is None else policy
    if policy is None and recipe.recurrent:
        small = dataclasses.replace(recipe, hidden=(_SMALL_CELL,), channels=0, shared=False)  # type: ignore[type-var]
        policy = small.policy_network(make_env(read_subject(env, None, None).mdp))
    subject = read_subject(env, policy, params)
    if isinstance(subject.mdp, TabularMDP) or not make_env(subject.mdp).actions.is_bounded:
        return subject
    bounded = dataclasses.replace(recipe, policy=subject.policy)  # type: ignore[type-var]
    return subject._replace(policy=bounded.policy_function(make_env(subject.mdp)))


def first_update(
    recipe: Recipe, subject: Subject, question: Question, behaviour: Params, has_own_start: bool, seed: int
) -> World:
    """The batch of `train`'s first update: from resets, and with the recipe's networks as they start.

    `has_own_start` says that the policy is the recipe's, and that no parameters were given for it.
    """
    critic = question.own_critic
    is_learned = recipe.critic is not None and critic is recipe.critic.network and is_network(critic)
    if has_own_start or is_learned:
        mdp = subject.mdp
        # Only the shapes matter here, and whole episodes would insist on a time limit.
        env = make_env(mdp.replace(horizon=mdp.horizon or 1) if isinstance(mdp, TabularMDP) else mdp)
        with float32(), keyed_on(new_key()):
            params, critic_params = widen(jit(functools.partial(_start, recipe, env, seed))())
        subject = subject._replace(params=params) if has_own_start else subject
        critic = at_params(critic, critic_params) if is_learned else critic
    if subject.reference is None:
        # A run's reference is its initial policy, unless the recipe has one, which may be another network's.
        given = recipe.reference and recipe.reference.params
        fits = jax.tree.map(np.shape, given) == jax.tree.map(np.shape, subject.params)
        subject = subject.with_reference(given if fits else subject.params)
    (collector,) = question.collectors
    return subject.world(
        gamma=question.gamma, collector=collector, use=question.use, behaviour=behaviour, own_critic=critic
    )


def _start(recipe: Recipe, env: Env, seed: int) -> tuple[Params, Params]:
    state = recipe.init(key_of(seed), env)
    return state.agent.params, state.memory.critic and state.memory.critic.params


def recipe_notes(recipe: Recipe, question: Question, report: Report, verify: Verify) -> Iterator[str]:
    """Each source of bias alone, and what is not covered."""
    if report.verdict == "biased":
        yield from _sources(recipe, question, report, verify)
    if not is_built_in(type(recipe)):
        yield f"Not covered: whatever {type(recipe).__name__} overrides, apart from its collector."
    if recipe.shared or any(_shares_torso(case.world) for case in report.cases[:1]):
        yield "Not covered: the critic's loss, which moves the policy too, since the two share a torso."
    if recipe.final_entropy_bonus is not None:
        yield "Not covered: the entropy bonus after the first update, which follows its schedule."
    (collector,) = question.collectors
    over = f"the {collector.num_envs} x {collector.num_steps} steps" if collector.resets else "the episodes"
    yield (
        f"This is what the recipe hands to its update rule on a fresh batch, as a mean over {over}, against "
        "the true gradient. Not covered: the clipping of ratios and of the gradient's norm, reused "
        "minibatches, early stopping, a trust region, the scaling of observations and rewards, the units in "
        "which a default Gaussian policy moves, and the optimiser."
    )


def _shares_torso(world: World) -> bool:
    with float64(), keyed_on(world.code):
        return gives_value(world.policy, world.params, world.one_obs)


def _sources(recipe: Recipe, question: Question, report: Report, verify: Verify) -> Iterator[str]:
    """A habit is checked with `reward_to_go` and an exact critic, which bring no bias of their own."""
    use, (collector,) = question.use, question.collectors
    plain = dataclasses.replace(
        question,
        use=use._replace(discount_steps=True, entropy_bonus=0),
        acting=(False,),
        is_aside=True,
        with_memory=False,
    )
    habits: dict[str, tuple[Any, dict[str, Any]]] = {}
    if any(case.world.cuts_episodes for case in report.cases):
        habits[f"Cutting episodes at num_steps={collector.num_steps}"] = (
            reward_to_go,
            {"collectors": (collector,)},
        )
        plain = dataclasses.replace(plain, collectors=(collector.resized(collector.num_envs, None),))
    if any(case.world.truncates_gradient for case in report.cases):
        habits["Stopping the gradient at a segment's first row"] = reward_to_go, {"with_memory": True}
    if not use.discount_steps:
        habits[f"discount_steps=False ({MISSING_DISCOUNT})"] = (
            reward_to_go,
            {"use": use._replace(entropy_bonus=0)},
        )
    if inner := _before_normalizing(recipe.estimator):
        habits["Normalising the weights"] = normalized(reward_to_go), {}
    if use.entropy_bonus:
        habits[f"entropy_bonus={use.entropy_bonus:g}"] = (
            reward_to_go,
            {"use": use._replace(discount_steps=True)},
        )
    if any(question.acting):
        habits[_STALE] = inner or recipe.estimator, {"acting": (True,)}
    checks = [(name, estimator, changes, "exact") for name, (estimator, changes) in habits.items()]
    for name, estimator, changes, critic in [
        *checks,
        *[("", inner or recipe.estimator, {}, None)] * bool(habits),
    ]:
        asked = dataclasses.replace(plain, **changes)
        if name not in ("", _STALE):
            asked = dataclasses.replace(asked, use=asked.use._replace(objective=None))
        try:
            alone = verify(estimator, asked, critic)
        except InputError:
            continue  # There is no exact critic here, or no time limit for whole episodes.
        subject = f"{alone.estimator} {name}" if name == _STALE else f"{name or alone.estimator}, alone"
        yield f"{subject}: {_found(alone)}."


def _before_normalizing(estimator: Configured) -> Configured | None:
    wrapped = getattr(estimator.function, "__wrapped__", None)
    if wrapped is None or not estimator.name.startswith("normalized("):
        return None
    return estimator.replace(function=wrapped)


def _found(report: Report) -> str:
    if report.verdict != "biased":
        return report.verdict + (
            f" to within {percent(report.ruled_out)}" if report.method == "sampling" else ""
        )
    angle = max(case.angle or 0 for case in report.cases if case.verdict == "biased")
    unless = f", but unbiased where {' or '.join(report.conditions)}" if report.conditions else ""
    mistakes = f" ({'; '.join(report.mistakes)})" if report.mistakes else ""
    return f"biased by up to {percent(report.relative_bias)} and {angle:.1f} degrees{mistakes}{unless}"
