"""A linear-quadratic-Gaussian environment: continuous actions, and a gradient in closed form."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from pg_jax._util.checks import InputError, count, number
from pg_jax._util.precision import float64, widen
from pg_jax._xla.compiling import jit
from pg_jax._xla.tracing import keyed_on
from pg_jax.distributions import Gaussian
from pg_jax.envs.protocol import gymnax_environments
from pg_jax.exact.models import tables
from pg_jax.exact.models.environment import (
    EpisodeState,
    PlainEnvironment,
    TimeLimit,
    to_jax,
)
from pg_jax.exact.policies import Parameters, gradient_of
from pg_jax.fingerprints import code_of
from pg_jax.limits import check_horizon
from pg_jax.policy import as_function


class QuadraticValues(struct.PyTreeNode):
    """A policy's exact values on an `LQG`, as quadratic forms. The methods take one step and can be traced.

    Attributes:
        state_forms: [H + 1, N + 1, N + 1], with `V_t(x) = z @ state_forms[t] @ z` for `z = (x, 1)`.
        action_forms: [H + 1, N + 1 + D, N + 1 + D], the same for Q and `z = (x, 1, u)`.
    """

    state_forms: Any
    action_forms: Any

    def value(self, obs: Array, time: Array | int) -> Array:
        """`V_time(obs)` for obs [N]."""
        return _quadratic(to_jax(self.state_forms)[time], jnp.append(obs, 1))

    def q_value(self, obs: Array, action: Array, time: Array | int) -> Array:
        """`Q_time(obs, action)` for obs [N] and action [D]."""
        return _quadratic(to_jax(self.action_forms)[time], jnp.append(jnp.append(obs, 1), action))


class LQG(PlainEnvironment):
    """`x' = dynamics @ x + control @ u + noise`, paying `-(x @ state_cost @ x + u @ action_cost @ u)`.

    A gymnax environment that shows its state x [N], takes unbounded actions u [D], and ends only by its
    time limit. The default is a damped point mass (position, velocity) to be brought to the origin.

    Args:
        dynamics: [N, N].
        control: [N, D].
        state_cost: [N, N], or a number for that multiple of the identity.
        action_cost: [D, D], or a number.
        noise_std: [N] or a number: the spread of the independent normal noise on each step.
        initial_mean, initial_std: [N] or numbers: the normal law of the first state.
        horizon: The time limit.
    """

    horizon: int

    def __init__(
        self,
        dynamics: Any = ((0.9, 0.3), (0.0, 0.8)),
        control: Any = ((0.0,), (0.5,)),
        state_cost: Any = 1.0,
        action_cost: Any = 0.1,
        noise_std: Any = 0.1,
        initial_mean: Any = 1.0,
        initial_std: Any = 0.5,
        horizon: int = 10,
    ) -> None:
        self.control = tables.finite("control", np.atleast_2d(tables.array("control", control)))
        if self.control.ndim != 2 or not self.control.size:
            raise InputError(f"control has shape {self.control.shape}, but must be [N, D].")
        self.state_size, self.num_actions = self.control.shape
        self.dynamics = _read("dynamics", dynamics, np.eye(self.state_size))
        self.state_cost = _read("state_cost", state_cost, np.eye(self.state_size))
        self.action_cost = _read("action_cost", action_cost, np.eye(self.num_actions))
        self.noise_std = _read("noise_std", noise_std, np.ones(self.state_size))
        self.initial_mean = _read("initial_mean", initial_mean, np.ones(self.state_size))
        self.initial_std = _read("initial_std", initial_std, np.ones(self.state_size))
        number("noise_std", self.noise_std.min(), 0)
        number("initial_std", self.initial_std.min(), 0)
        self.horizon = count("horizon", horizon)

    def __repr__(self) -> str:
        return f"LQG(state [{self.state_size}], action [{self.num_actions}], horizon={self.horizon})"

    @staticmethod
    def policy(params: dict[str, Array], obs: Array) -> Gaussian:
        """The linear Gaussian policy: mean `gain @ obs + bias`, and a free `log_std`."""
        return Gaussian(params["gain"] @ obs + params["bias"], params["log_std"])

    def init_params(self) -> dict[str, np.ndarray]:
        """Parameters of `policy`: gain [D, N] and bias [D] of 0, log_std [D] of -0.5."""
        zeros = np.zeros(self.num_actions, np.float32)
        return {"gain": np.zeros(self.control.T.shape, np.float32), "bias": zeros, "log_std": zeros - 0.5}

    def objective(self, policy: Any, params: Any, *, gamma: float, tail: Any = None) -> Any:
        """J for an affine Gaussian policy. `tail` [N + 1, N + 1] is a form in (x, 1), paid at the end."""
        return self._evaluate(_objective, policy, params, gamma, tail)[()]

    def gradient(self, policy: Any, params: Any, *, gamma: float, tail: Any = None) -> Any:
        """The gradient of `objective`: a pytree like `params`."""
        Parameters(params).require_floats()
        return self._evaluate(gradient_of, policy, params, gamma, tail)

    def values(self, policy: Any, params: Any, *, gamma: float, tail: Any = None) -> QuadraticValues:
        """V and Q at every time from 0 to H, where both are `tail`."""
        return self._evaluate(_values, policy, params, gamma, tail)

    def closed_form(self, policy: Any, params: Any, gamma: float, tail: Any) -> "ClosedForm":
        """`objective` as a function of parameters shaped like `params`. Call it under x64."""
        function = as_function(policy)
        leaves, structure = jax.tree.flatten(Parameters(params).tree)
        form = _read("tail", 0.0 if tail is None else tail, np.eye(self.state_size + 1))
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        check_horizon(self.horizon)
        code = code_of(function, jax.tree.unflatten(structure, shapes), np.zeros(self.state_size))
        _require_affine(function, code, structure, shapes, self.control.shape)
        # Copies, since JAX remembers a NumPy array's precision by identity.
        system = _System(*(np.array(getattr(self, name), np.float64) for name in _System._fields))
        return ClosedForm(system, self.horizon, function, code, number("gamma", gamma, 0, 1), form)

    def _evaluate(
        self, program: Callable[..., Any], policy: Any, params: Any, gamma: float, tail: Any
    ) -> Any:
        params = Parameters(params).tree
        with float64():
            problem = self.closed_form(policy, params, gamma, tail)
            with keyed_on(problem.code):
                return widen(program(problem, params))

    def reset_env(self, key: Array, params: TimeLimit | None = None) -> tuple[Array, EpisodeState]:
        """`obs, state` at the start of an episode."""
        position = _draw(key, *_single(self.initial_mean, self.initial_std))
        return position, EpisodeState(position, jnp.int32(0))

    def step_env(
        self, key: Array, state: EpisodeState, action: Array, params: TimeLimit | None = None
    ) -> tuple[Any, ...]:
        """`obs, state, reward, terminated, info`, with no reset and no time limit."""
        dynamics, control, state_cost, action_cost, noise_std = _single(
            self.dynamics, self.control, self.state_cost, self.action_cost, self.noise_std
        )
        action = jnp.asarray(action, jnp.float32).reshape(self.num_actions)
        cost = _quadratic(state_cost, state.position) + _quadratic(action_cost, action)
        mean = jnp.sum(state.position * dynamics, axis=1) + jnp.sum(action * control, axis=1)
        position = _draw(key, mean, noise_std)
        return position, EpisodeState(position, state.time + 1), -cost, jnp.array(False), {}

    def action_space(self, params: TimeLimit | None = None) -> Any:
        """An unbounded `Box` [D]."""
        return gymnax_environments().spaces.Box(-np.inf, np.inf, (self.num_actions,))

    def observation_space(self, params: TimeLimit | None = None) -> Any:
        """An unbounded `Box` [N]."""
        return gymnax_environments().spaces.Box(-np.inf, np.inf, (self.state_size,))


class _System(NamedTuple):
    dynamics: Any
    control: Any
    state_cost: Any
    action_cost: Any
    noise_std: Any
    initial_mean: Any
    initial_std: Any


class ClosedForm(struct.PyTreeNode):
    """J of an `LQG` as a function of the parameters. `code` is the policy's fingerprint."""

    lqg: _System
    horizon: int = struct.field(pytree_node=False)
    policy: Callable[..., Any] = struct.field(pytree_node=False)
    code: str = struct.field(pytree_node=False)
    gamma: Any
    tail: Any

    def __call__(self, params: Any) -> Array:
        return _objective(self, params)


def _read(name: str, value: Any, unit: np.ndarray) -> np.ndarray:
    given = tables.finite(name, tables.array(name, value, unit.shape, ()))
    return given if given.ndim else given * unit


def _single(*arrays: np.ndarray) -> list[np.ndarray]:
    return [array.astype(np.float32) for array in arrays]


def _draw(key: Array, mean: Any, std: np.ndarray) -> Array:
    return jax.random.normal(key, std.shape, jnp.float32) * std + mean


def _quadratic(form: Any, vector: Array) -> Array:
    # Not a matrix product, which a GPU would round to 10 bits in a float32 rollout.
    return jnp.sum(vector[:, None] * form * vector)


@jit
def _values(problem: ClosedForm, params: Any) -> QuadraticValues:
    lqg, policy, gamma, tail = problem.lqg, problem.policy, problem.gamma, problem.tail
    size, num_actions = lqg.control.shape
    origin = jnp.zeros(size)
    at_origin = policy(params, origin)
    gain = jax.jacfwd(lambda obs: policy(params, obs).mean)(origin)
    action_variance = jnp.exp(2 * at_origin.log_std)
    # (x, 1) -> (x, 1, mean action) -> (mean next x, 1)
    act = jnp.vstack([jnp.eye(size + 1), jnp.column_stack([gain, at_origin.mean])])
    move = jnp.vstack([jnp.column_stack([lqg.dynamics, np.zeros(size), lqg.control]), np.eye(len(act))[size]])
    reward = -jax.scipy.linalg.block_diag(lqg.state_cost, 0.0, lqg.action_cost)

    def backup(later: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        q_form = reward + gamma * move.T @ later @ move
        q_form = q_form.at[size, size].add(gamma * jnp.sum(jnp.diag(later)[:size] * lqg.noise_std**2))
        form = (
            (act.T @ q_form @ act).at[size, size].add(jnp.sum(jnp.diag(q_form)[size + 1 :] * action_variance))
        )
        return form, (form, q_form)

    _, (forms, q_forms) = jax.lax.scan(backup, tail, length=problem.horizon, reverse=True)
    last_q = jnp.pad(tail, (0, num_actions))
    return QuadraticValues(jnp.concatenate([forms, tail[None]]), jnp.concatenate([q_forms, last_q[None]]))


@jit
def _objective(problem: ClosedForm, params: Any) -> Array:
    lqg, values = problem.lqg, _values(problem, params)
    spread = jnp.sum(jnp.diag(values.state_forms[0])[:-1] * lqg.initial_std**2)
    return values.value(jnp.asarray(lqg.initial_mean), 0) + spread


@lru_cache(maxsize=64)
def _require_affine(
    policy: Callable[..., Any], code: str, structure: Any, shapes: tuple[Any, ...], sizes: tuple[int, int]
) -> None:
    """Probe at generic parameters: a network that is affine only at 0 has another gradient."""
    rng = np.random.default_rng(0)
    params = structure.unflatten([rng.uniform(0.2, 0.7, leaf.shape).astype(leaf.dtype) for leaf in shapes])
    obs = rng.normal(size=(60 + 3 * sizes[0], sizes[0]))
    obs *= np.geomspace(0.1, 1e4, len(obs))[:, None]
    with jax.ensure_compile_time_eval(), keyed_on(code):
        found = widen(jax.vmap(partial(policy, params))(jnp.asarray(obs)))
    if type(found) is not Gaussian or found.mean.shape != (len(obs), sizes[1]):
        raise InputError(
            f"This LQG needs a policy that returns pg.Gaussian with a mean of shape ({sizes[1]},)."
        )
    design = np.column_stack([obs, np.ones(len(obs))])
    error = design @ np.linalg.lstsq(design, found.mean)[0] - found.mean
    if not (
        np.abs(error).max() <= 1e-9 * np.abs(found.mean).max()
        and np.ptp(found.log_std, axis=0).max() <= 1e-12
    ):
        raise InputError(
            "LQG has a closed form only for a policy whose mean is affine in the state and whose log_std "
            "does not depend on it. Use LQG.policy, or a GaussianPolicy with no hidden layers."
        )
