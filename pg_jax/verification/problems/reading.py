"""Reading what the caller asks about: the environment, the policy and its parameters, and the critic."""

import contextlib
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
from pg_jax._util.trees import flatten
from pg_jax.critics import Critic
from pg_jax.distributions import Categorical, Gaussian
from pg_jax.envs import make_env
from pg_jax.exact.models.lqg import LQG
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.exact.policies import Parameters
from pg_jax.exact.tabulation.tabulate import tabulate
from pg_jax.networks import table_policy
from pg_jax.types import Params
from pg_jax.verification.problems.parameters import generic_params, is_network, perturbed
from pg_jax.verification.problems.simulated import QuadraticWorld, SimulatedWorld, blank_obs
from pg_jax.verification.problems.tabular import TableWorld
from pg_jax.verification.problems.world import World, features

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

    def world(self, **settings: Any) -> World:
        """The most exact kind of `World` that these allow. `settings` are its other fields."""
        if isinstance(self.mdp, TabularMDP):
            return TableWorld(*self, **settings)
        if isinstance(self.mdp, LQG):
            # A policy that is not affine has no closed form.
            with contextlib.suppress(InputError):
                return QuadraticWorld(*self, **settings)
        return SimulatedWorld(*self, **settings)

    def nearby(self, seed: int, amount: float) -> Params:
        """Other parameters of the policy. See `perturbed`."""
        return perturbed(self.params, seed, amount, self.policy)

    def read_behaviour(self, behaviour: Params) -> Params:
        """The acting policy's parameters in float64, or None."""
        if behaviour is None:
            return None
        wanted = jax.tree.map(np.shape, self.params)
        behaviour = np.asarray(behaviour) if isinstance(self.params, np.ndarray) else behaviour
        if callable(behaviour) or jax.tree.map(np.shape, behaviour) != wanted:
            raise InputError(f"behaviour is the policy's parameters when it acted, of shapes {wanted}.")
        as_params = jax.tree.map(lambda leaf, like: np.asarray(leaf, like.dtype), behaviour, self.params)
        return _finite("behaviour", as_params)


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
        raise InputError(f"{name} holds NaN or inf. To mask an action, set its logit in the policy itself.")
    return params


def linear_softmax(params: Array, obs: Any) -> Categorical:
    """The default policy for discrete actions: `table_policy` on any pytree of observations."""
    return table_policy(params, features(obs))


def bounded_gaussian(params: dict[str, Array], obs: Any) -> Gaussian:
    """The default policy for continuous actions: linear in the squashed observation."""
    return Gaussian(jnp.tanh(features(obs)) @ params["weights"] + params["bias"], params["log_std"])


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
