"""The networks of a policy-gradient algorithm: which policy, which critic, and in which coordinates."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp

from pg_jax._util import checks
from pg_jax._util.checks import InputError, is_none
from pg_jax._util.settings import one_of, real, setting, switch
from pg_jax.algorithms.base import Algorithm, State
from pg_jax.algorithms.coordinates import Coordinates, first_normal, in_action_units, parameters_only
from pg_jax.distributions import ClippedGaussian, Distribution, Gaussian, TanhGaussian, can_squash
from pg_jax.envs import Env
from pg_jax.networks import MLP, GaussianPolicy, SoftmaxPolicy, applied
from pg_jax.networks.feedforward import Heads, Torso
from pg_jax.networks.memory import adapted, has_memory
from pg_jax.networks.recurrent import CELLS, GatedNetwork
from pg_jax.policy import gives_value, with_value
from pg_jax.types import CriticFunction, Params, Policy

_SQUASHES = {"clip": None, "tanh": TanhGaussian, "clipped_score": ClippedGaussian}


class CriticInUse(NamedTuple):
    """`function(params, obs)`, and the `network` that makes its parameters: None if they are the policy's."""

    function: Any
    network: Any

    @property
    def is_shared(self) -> bool:
        return self.network is None

    def params(self, state: State) -> Params:
        return state.agent.params if self.is_shared else state.memory.critic.params

    def at(self, state: State) -> CriticFunction:
        return functools.partial(self.function, self.params(state))


def _read_cell(name: str, value: Any) -> str | None:
    return None if is_none(value) or value is False else checks.choice(name, value, CELLS)


class ActorCritic(Algorithm):
    """The settings that choose a policy and a critic. `PolicyGradient` trains them."""

    critic: Any = None
    recurrent: str | None = setting(None, _read_cell)
    shared: bool = switch(False)

    squash: str = one_of("clip", _SQUASHES)
    state_dependent_std: bool = switch(False)
    log_std: Any = real(0.0, -jnp.inf)

    @property
    def has_memory(self) -> bool:
        """Whether the policy or the critic is recurrent."""
        return bool(self.recurrent) or any(
            map(has_memory, (self.policy, self.critic and self.critic.network))
        )

    def policy_network(self, env: Env) -> Any:
        """The network that is trained: the one that was given, or else the built-in one."""
        if self.policy is not None:
            return self.policy
        if not self.recurrent and not self.shared:
            return self._policy_head(env, self.hidden, self.channels)
        has_q = self.shared and self.critic.network == "q"
        value = MLP(self._critic_outputs(env, "q" if has_q else "value"), ()) if self.shared else None
        return self._on_torso(Heads(self._policy_head(env, ()), value))

    def policy_function(self, env: Env) -> Policy:
        return adapted(self.policy_and_value(env), after=lambda pair, _: pair[0])

    def policy_and_value(self, env: Env) -> Any:
        """Like `policy_function`, with the pair (distribution, the shared critic's output or None)."""
        function, squashed = with_value(self.policy_network(env)), _SQUASHES[self.squash]

        def bounded(pair: tuple[Distribution, Any], obs: Any) -> tuple[Distribution, Any]:
            distribution, value = pair
            if type(distribution) is not Gaussian:
                return pair
            normal = distribution.mean, distribution.log_std + self.log_std
            return Gaussian(*normal) if squashed is None else squashed(*normal, *env.action_bounds()), value

        return adapted(function, after=bounded) if env.actions.is_bounded else function

    def _critic_of_kind(self, kind: Any, env: Env, params: Params) -> CriticInUse | None:
        """From "value", "q", a network or None. `params` are the policy's."""
        if not isinstance(kind, str):
            return None if kind is None else CriticInUse(applied(kind), kind)
        outputs = self._critic_outputs(env, kind)
        if self.shared if self.policy is None else self._has_own_value(env, params):
            self._check_sharing()
            return CriticInUse(adapted(self.policy_and_value(env), after=lambda pair, _: pair[1]), None)
        network = self._on_torso(MLP(outputs, ())) if self.recurrent else self._mlp(outputs)
        return CriticInUse(applied(network), network)

    def _has_own_value(self, env: Env, params: Params) -> bool:
        found = gives_value(self.policy, params, env.blank_obs())
        if self.shared and not found:
            raise InputError("With shared=True, a policy of your own must return (distribution, value).")
        return found

    def _check(self) -> None:
        if not self.hidden and (self.recurrent or (self.shared and self.policy is None)):
            what = f"recurrent={self.recurrent!r} makes a cell of" if self.recurrent else "shared=True shares"
            raise InputError(f"{what} the last hidden layer, but hidden=() has none.")
        if self.shared:
            self._check_sharing()

    def _check_sharing(self) -> None:
        critic = self.critic
        if critic is None or not isinstance(critic.network, str):
            raise InputError("shared=True makes the critic a head on the policy. Leave critic='auto'.")
        if critic.optimizer is not None or critic.learning_rate is not None:
            raise InputError(
                "A critic that shares the policy's network shares its optimizer and learning_rate too. Weigh "
                "its loss with value_coefficient."
            )

    def _critic_outputs(self, env: Env, kind: str) -> int:
        if kind == "value":
            return 1
        if env.actions.number is None:
            raise InputError(
                f"critic='q' needs discrete actions, but those of {env.name} are {env.actions.kind}."
            )
        return env.actions.number

    def _policy_head(self, env: Env, hidden: tuple[int, ...], channels: int = 0) -> Any:
        actions: Any = env.actions
        shape = hidden, self.activation, channels
        if actions.is_bounded:
            return GaussianPolicy(env.action_size, *shape, self.state_dependent_std)
        return SoftmaxPolicy(actions.number or actions.sizes, *shape)

    def _on_torso(self, head: Any) -> Any:
        shape = self.hidden, self.activation, self.channels
        return GatedNetwork(head, self.recurrent, *shape) if self.recurrent else Torso(head, *shape)

    def _coordinates(self, env: Env, params: Params) -> Coordinates:
        if self.policy is not None or not env.actions.is_bounded:
            return parameters_only(self.policy_network(env), params)
        low, high = env.action_bounds()
        if self.squash == "tanh":
            is_squashed = can_squash(low, high)
            low, high = jnp.where(is_squashed, -1, low), jnp.where(is_squashed, 1, high)
        return in_action_units(params, *first_normal(low, high))
