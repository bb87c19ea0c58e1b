"""Reading what the caller asks about: the environment, the policy and its parameters, and the critic."""

import contextlib
import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.precision import widen
from pg_jax._util.trees import flatten, require_like
from pg_jax.critics import Critic
from pg_jax.distributions import Categorical, Distribution, Gaussian
from pg_jax.envs import Env, make_env
from pg_jax.exact.histories import list_histories
from pg_jax.exact.models.lqg import LQG
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.exact.policies import Parameters
from pg_jax.exact.tabulation.tabulate import tabulate
from pg_jax.networks import is_network, table_policy
from pg_jax.networks.memory import has_memory
from pg_jax.types import Params
from pg_jax.verification.problems.parameters import generic_params, perturbed
from pg_jax.verification.problems.remembering import HistoryWorld
from pg_jax.verification.problems.simulated import QuadraticWorld, SimulatedWorld, blank_obs
from pg_jax.verification.problems.tabular import TableWorld
from pg_jax.verification.problems.world import Use, World, features

# A new table would be a new environment, whose rollout compiles again.
_named_table = functools.lru_cache(maxsize=4)(tabulate)


def read_critic(critic: Any) -> tuple[str, Any]:
    """A critic's name, and the caller's own critic if the name is "own"."""
    if isinstance(critic, Critic):
        # "value", "q" and "auto" are learned from scratch, so nothing is known of what they hold.
        return ("any", None) if isinstance(critic.network, str) else ("own", critic.network)
    if isinstance(critic, str):
        return checks.choice("critic", critic, ["any", "zero", "exact", "wrong", "fitted"]), None
    return "own", critic


def critics_meant(name: str, world: World) -> tuple[str, ...]:
    """The critics of `world` that `name` stands for."""
    if name not in ("any", "own", *world.critics):
        known = " or ".join(map(repr, world.critics))
        raise InputError(f"There is no {name} critic for {world.name}. Use {known}, or a critic of your own.")
    return world.critics if name == "any" else (name,)


class Subject(NamedTuple):
    """An environment in its most exact form, with a policy and its parameters in float64."""

    name: str
    mdp: Any
    policy: Any
    params: Params
    reference: Params = None

    def world(self, **settings: Any) -> World:
        """The most exact kind of `World` that these allow. `settings` are its other fields."""
        parts, settings = self[:4], {"reference": self.reference, **settings}
        if self.has_table(critic := settings.get("own_critic")):
            if not (has_memory(self.policy) or has_memory(critic)):
                return TableWorld(*parts, **settings)
            histories = list_histories(self.mdp)
            return HistoryWorld(self.name, histories.mdp, *parts[2:], histories=histories, **settings)
        if isinstance(self.mdp, LQG) and settings.get("use", Use()).objective is None:
            # A policy that is not affine has no closed form.
            with contextlib.suppress(InputError):
                return QuadraticWorld(*parts, **settings)
        return SimulatedWorld(*parts, **settings)

    def has_table(self, critic: Any) -> bool:
        """Whether its worlds with this critic are tables."""
        remembers = has_memory(self.policy) or has_memory(critic)
        return isinstance(self.mdp, TabularMDP) and not (remembers and _has_too_many_histories(self.mdp))

    def nearby(self, seed: int, amount: float) -> Params:
        """Other parameters of the policy. See `perturbed`."""
        return perturbed(self.params, seed, amount, self.policy)

    def read_params(self, name: str, given: Params) -> Params:
        """Other parameters of the policy, such as the acting ones, in float64; or None."""
        if given is None:
            return None
        given = np.asarray(given) if isinstance(self.params, np.ndarray) else given
        require_like(name, given, self.params)
        return _finite(
            name, jax.tree.map(lambda leaf, like: np.asarray(leaf, like.dtype), given, self.params)
        )

    def with_reference(self, reference: Params) -> "Subject":
        """With the caller's reference policy, if there is one."""
        return self._replace(reference=self.read_params("reference", reference))


@functools.lru_cache(maxsize=4)
def _has_too_many_histories(mdp: TabularMDP) -> bool:
    try:
        list_histories(mdp)
    except InputError:
        return True
    return False


def read_subject(env: Any, policy: Any, params: Params) -> Subject:
    """What the caller gave, with the defaults for a missing policy and missing parameters."""
    name = repr(env)
    if not isinstance(env, TabularMDP | LQG):
        try:
            if isinstance(env, str):
                name, env = env, _named_table(env)
            else:
                given, env = env, tabulate(env)
                name = str(getattr(given, "name", env))
        except InputError:
            env = make_env(env)
            name = env.name
    policy, params = _policy_and_params(env, policy, params)
    Parameters(params).require_floats()
    return Subject(name, env, policy, _finite("params", widen(params)))


def _finite(name: str, params: Params) -> Params:
    if not np.isfinite(flatten(params)).all():
        why = " A reference that gives an action no chance makes the KL infinite." * (name == "reference")
        raise InputError(
            f"{name} holds NaN or inf.{why} To mask an action, set its logit in the policy itself."
        )
    return params


def linear_softmax(params: Array, obs: Any) -> Categorical:
    """The default policy for discrete actions: `table_policy` on any pytree of observations."""
    return table_policy(params, features(obs))


def bounded_gaussian(params: dict[str, Array], obs: Any) -> Gaussian:
    """The default policy for continuous actions: linear in the squashed observation."""
    return Gaussian(jnp.tanh(features(obs)) @ params["weights"] + params["bias"], params["log_std"])


@dataclasses.dataclass(frozen=True)
class _Linear:
    """The default policy for any other kind of action: linear in the squashed observation."""

    actions: Any

    def __call__(self, params: Array, obs: Any) -> Distribution:
        return self.actions.distribution(jnp.tanh(features(obs)) @ params)


def _policy_and_params(env: Any, policy: Any, params: Any) -> tuple[Any, Any]:
    if isinstance(env, LQG) and policy in (None, LQG.policy):
        return LQG.policy, perturbed(env.init_params(), 0, 0.1) if params is None else params
    if policy is not None and params is not None:
        return policy, params
    obs = env.observe_states(0) if isinstance(env, TabularMDP) else blank_obs(make_env(env))
    if is_network(policy):
        return policy, generic_params(policy, obs)
    if policy not in (None, table_policy):
        raise InputError("A policy that is a plain function needs its params too: pass params=.")
    width = flatten(obs).size
    if isinstance(env, Env) and env.num_actions is None and not env.actions.is_bounded:
        outputs = np.zeros((width, env.actions.outputs))
        return _Linear(env.actions), perturbed(outputs, 0, 0.5) if params is None else params
    if env.num_actions is None:
        zeros = np.zeros(env.action_size)
        start = {"weights": np.zeros((width, env.action_size)), "bias": zeros, "log_std": zeros - 0.5}
        return bounded_gaussian, perturbed(start, 0, 0.5) if params is None else params
    shape = (width, env.num_actions)
    if params is None:
        # Scaled so that the logits have a spread of about a half: never uniform, and never saturated.
        squares = width
        if isinstance(env, TabularMDP):
            squares = np.sum(flatten(env.observation) ** 2) / env.num_states or 1
        params = np.random.default_rng(0).normal(size=shape) * 0.5 / math.sqrt(squares)
    if jax.tree.map(np.shape, params) != shape:
        raise InputError(f"With no policy, params is the table of `pg.table_policy`, of shape {shape}.")
    return linear_softmax, params
