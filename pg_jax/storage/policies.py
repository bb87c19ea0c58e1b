"""Trained policies: acting, evaluating, saving and loading. A file holds arrays and JSON, never a pickle."""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax import networks
from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax._util.keys import EVALUATION, key_of
from pg_jax._util.precision import float32
from pg_jax._util.trees import where
from pg_jax._xla.compiling import jit
from pg_jax._xla.tracing import keyed_on, new_key, same_code
from pg_jax.algorithms.actor_critic import ActorCritic
from pg_jax.algorithms.base import Agent, Algorithm, all_settings, read_algorithm
from pg_jax.algorithms.recipes import RECIPES
from pg_jax.envs import Env, make_env, name_to_remake
from pg_jax.limits import check_horizon
from pg_jax.networks.memory import Carry, has_memory, initial_carry
from pg_jax.storage import files
from pg_jax.storage.folder import POLICY, chunk_files
from pg_jax.storage.identity import describe, digest
from pg_jax.storage.manifest import read_manifest
from pg_jax.storage.parts import acting_code, evaluation_code
from pg_jax.storage.results import Layout, Values
from pg_jax.token_policy import TokenPolicy

_IN_A_FOLDER = "policy.npz"
_BLUEPRINTS = POLICY + "recipes"
_NETWORKS = {
    kind.__name__: kind
    for kind in (
        networks.MLP,
        networks.SoftmaxPolicy,
        networks.GaussianPolicy,
        networks.TablePolicy,
        TokenPolicy,
    )
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TrainedPolicy:
    """A policy with its observation normaliser, which acting and evaluating never change."""

    algorithm: Algorithm
    env: Env
    agent: Agent

    @property
    def params(self) -> Any:
        """The parameters of the policy's network."""
        return self.agent.params

    @property
    def initial_carry(self) -> Carry:
        """The `carry` for `act` at the start of an episode. Without memory it is empty."""
        function: Any = self.algorithm.policy_function(self.env)
        return jax.tree.map(np.array, function.initial_carry) if has_memory(function) else ()

    @float32()
    def act(self, obs: Any, key: Array | None = None, *, carry: Carry = None, reset: Any = False) -> Any:
        """The environment's action for its observation [...]: the likeliest, or with a `key` a sample.

        Observations with leading axes get actions with the same ones. A policy with memory needs a `carry`:
        at first `initial_carry`, and then the one that the last call gave. With one, the result is
        `(carry, action)`. Where `reset` [...] is true, `obs` begins an episode and the carry starts afresh.
        """
        try:
            obs = jax.tree.map(
                lambda _, x: x if isinstance(x, Array) else np.asarray(x), self._obs_shapes, obs
            )
        except ValueError as error:
            raise self._misfit(type(obs).__name__) from error
        leads = set()
        for like, given in zip(*map(jax.tree.leaves, (self._obs_shapes, obs))):
            leads.add(given.shape[: max(given.ndim - like.ndim, 0)])
            if len(leads) > 1 or given.shape[max(given.ndim - like.ndim, 0) :] != like.shape:
                raise self._misfit(jax.tree.map(np.shape, obs))
        lead, initial = leads.pop(), self.initial_carry
        remembers = bool(jax.tree.leaves(initial))
        if remembers and carry is None:
            raise InputError(
                "This policy has memory, so it needs its carry. Start each episode with "
                "`carry = policy.initial_carry`, then call `carry, action = policy.act(obs, carry=carry)`."
            )
        held = _read_carry(carry, reset, initial, lead) if remembers else None
        with keyed_on(acting_code(self.algorithm, self.env, self.agent)):
            held, action = _act(self.algorithm, self.agent, self.env, obs, key, held, lead)
        return action if carry is None else (held if remembers else (), action)

    @float32()
    @same_code()
    def evaluate(self, episodes: int = 100, *, seed: int = 0, greedy: bool = True) -> float:
        """The mean undiscounted return of fresh episodes, with the likeliest actions or sampled ones."""
        number = np.uint32(checks.number("seed", checks.count("seed", seed, 0), 0, 2**32 - 1))
        episodes, greedy = checks.count("episodes", episodes), checks.flag("greedy", greedy)
        check_horizon((env := make_env(self.env)).horizon)
        with keyed_on(evaluation_code(self.algorithm, env, self.agent, episodes, greedy)):
            return float(_evaluate(self.algorithm, self.agent, env, number, episodes, greedy))

    def save(self, path: Any) -> Path:
        """Writes the policy to the file `path`, or to policy.npz if that is a folder. Returns the file."""
        path = files.read_path("path", path)
        path = path / _IN_A_FOLDER if path.is_dir() else path
        one_run = jax.tree.map(lambda x: np.asarray(x)[None], self.agent)
        files.write_arrays(path, packed(one_run, [blueprint(self.algorithm, self.env)]))
        return path

    def __repr__(self) -> str:
        return f"TrainedPolicy({self.algorithm.name} on {self.env.name})"

    @functools.cached_property
    def _obs_shapes(self) -> Any:
        return jax.eval_shape(lambda: self.env.env.reset(jax.random.key(0), self.env.params)[0])

    def _misfit(self, given: Any) -> InputError:
        wanted = jax.tree.map(lambda x: x.shape, self._obs_shapes)
        return InputError(f"An observation of {self.env.name} has shape {wanted}, but this is {given}.")


def load_policy(
    path: Any,
    *,
    seed: int | None = None,
    point: Mapping[str, Any] | int | None = None,
    env: Any = None,
    policy: Any = None,
    algorithm: Algorithm | None = None,
) -> TrainedPolicy:
    """A policy from `Run.save`, from the `out` of `train`, or from that of a sweep with `save_policies`.

    Built-in networks and gymnax environments are made again from their settings. Code is never stored.

    Args:
        seed: Which run of a folder, if it has several.
        point: Which point of a sweep's grid: {axis: label}, or its number in a list of points.
        env: Your own environment, if one was used; or another to act in.
        policy: Your own network, if one was used.
        algorithm: Your own kind of algorithm, if one was used.
    """
    path = files.read_path("path", path)
    if (path / _IN_A_FOLDER).is_file() and seed is None and point is None:
        path = path / _IN_A_FOLDER
    file, run = (path, 0) if path.is_file() else _find(path, seed, point)
    arrays = files.read_arrays(file, lambda name: name.startswith(POLICY))
    if _BLUEPRINTS not in arrays:
        raise InputError(f"{path} holds no policies. A sweep keeps them with save_policies=True.")
    stored = json.loads(arrays.pop(_BLUEPRINTS).tobytes())[run]
    with float32():
        env = _rebuilt_env(stored, env)
        algorithm = _rebuilt_algorithm(stored, policy) if algorithm is None else read_algorithm(algorithm)
        with keyed_on(new_key()):
            shapes = jax.eval_shape(lambda: algorithm.first_agent(jax.random.key(0), env))
        wanted = _named(shapes)
        if {k: x.shape for k, x in wanted.items()} != {k: x.shape[1:] for k, x in arrays.items()}:
            raise InputError(f"The parameters in {file} do not fit this network on {env.name}.")
        leaves = [files.as_type(arrays[name], like.dtype) for name, like in wanted.items()]
        agent = jax.tree.unflatten(jax.tree.structure(shapes), [np.array(leaf[run]) for leaf in leaves])
        return TrainedPolicy(algorithm, env, jax.device_put(agent))


def blueprint(algorithm: Algorithm, env: Env) -> dict[str, Any]:
    """What makes the network and the environment again, as JSON."""
    plain = {
        name: describe(value) for name, value in all_settings(algorithm, env).items() if _is_plain(value)
    }
    if isinstance(algorithm, ActorCritic) and algorithm.shared and algorithm.critic.network == "q":
        plain["critic"] = "q"  # Its head is among the policy's parameters.
    network: Any = algorithm.policy
    if type(network) in _NETWORKS.values():
        fields = [field.name for field in dataclasses.fields(network) if field.name not in ("parent", "name")]
        network = [type(network).__name__, {name: describe(getattr(network, name)) for name in fields}]
    elif network is not None:
        network = type(network).__name__
    return {
        "algorithm": algorithm.name,
        "built_in": type(algorithm).__module__.startswith("pg_jax.") and algorithm.name in RECIPES,
        "settings": {name: value for name, value in plain.items() if "." not in name},
        "network": network,
        "env": env.name,
        "env_params": {name[4:]: value for name, value in plain.items() if name.startswith("env.")},
        "env_digest": _env_digest(env),
    }


def packed(agents: Agent, blueprints: list[dict[str, Any]]) -> Values:
    """The arrays that store N policies. `agents` has leaves [N, ...]."""
    return _named(agents) | {_BLUEPRINTS: np.frombuffer(json.dumps(blueprints).encode(), np.uint8)}


def _named(agent: Agent) -> dict[str, Any]:
    named = jax.tree.leaves_with_path(agent)
    return {POLICY + jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in named}


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str) or getattr(value, "shape", None) == ()


def _env_digest(env: Env) -> str | None:
    """Of the settings of an environment of gymnax's, or of a suite's by name; None for any other."""
    if (name := name_to_remake(env)) is None and not type(env.env).__module__.startswith("gymnax."):
        return None
    arrays = [leaf for leaf in jax.tree.leaves(env.params) if np.ndim(leaf)]
    return digest(describe((name or env.env, arrays)))


def _rebuilt_env(stored: dict[str, Any], given: Any) -> Env:
    if given is not None:
        env = make_env(given)
        has_own_params = isinstance(given, Env | tuple) or env.name != stored["env"]
        return env if has_own_params else make_env(env, stored["env_params"] or None)
    import gymnax

    is_named = stored["env_digest"] and (stored["env"] in gymnax.registered_envs or "/" in stored["env"])
    if is_named and _env_digest(make_env(stored["env"])) == stored["env_digest"]:
        return make_env(stored["env"], stored["env_params"])
    raise InputError(
        f"This policy was trained on an environment of your own, {stored['env']}. Pass it as env=."
    )


def _rebuilt_algorithm(stored: dict[str, Any], policy: Any) -> Algorithm:
    """It acts as the saved one did. What only training needs, such as the estimator, is not restored."""
    if not stored["built_in"]:
        raise InputError(f"{stored['algorithm']} is an algorithm of your own. Pass it as algorithm=.")
    network = stored["network"]
    if policy is None and isinstance(network, str):
        raise InputError(f"This policy has a network of your own, a {network}. Pass it as policy=.")
    if policy is None and network is not None:
        policy = _NETWORKS[network[0]](**network[1])
    return RECIPES[stored["algorithm"]](**stored["settings"], policy=policy)


def _find(folder: Path, seed: Any, point: Any) -> tuple[Path, int]:
    """The chunk file that holds a run, and the run's place in it."""
    manifest = read_manifest(folder)
    if seed is None and len(manifest["seeds"]) > 1:
        raise InputError(f"{folder} holds {len(manifest['seeds'])} seeds. Choose one with seed=.")
    seed = checks.count("seed", manifest["seeds"][0] if seed is None else seed, 0)
    index = Layout(**manifest["layout"]).index(point)
    for file in chunk_files(folder):
        try:
            runs = files.read_arrays(file, lambda name: name in ("points", "seeds"))
        except files.DamagedFile:
            continue
        for place in np.flatnonzero((runs["points"] == index) & (runs["seeds"] == seed)):
            return file, int(place)
    raise InputError(f"{folder} holds no finished run of seed {seed}{f' at {point}' if point else ''}.")


def _read_carry(carry: Carry, reset: Any, initial: Carry, lead: tuple[int, ...]) -> tuple[Carry, Array]:
    """The carry and `reset`, each with the leading axes of the observations."""

    def spread(like: Any, given: Any) -> Array:
        if np.shape(given) not in (np.shape(like), lead + np.shape(like)):
            raise ValueError
        return jnp.broadcast_to(jnp.asarray(given), lead + np.shape(like))

    try:
        return jax.tree.map(spread, initial, carry), spread(False, reset).astype(bool)
    except (ValueError, TypeError) as error:
        wanted = jax.tree.map(lambda x: lead + x.shape, initial)
        raise InputError(
            f"For these observations, carry must be initial_carry or have shapes {wanted}, and reset must be "
            f"one boolean or have shape {lead}."
        ) from error


@functools.partial(jit, static_argnames="lead")
def _act(
    algorithm: Algorithm, agent: Agent, env: Env, obs: Any, key: Any, held: Any, lead: tuple[int, ...]
) -> Any:
    def act(obs: Any, held: Any, key: Any) -> tuple[Carry, Array]:
        if held is None:
            return None, algorithm.act(agent, env, obs, key)
        (carry, reset), initial = held, initial_carry(algorithm.actor(agent, env), env.encode(obs))
        return algorithm.act_with_carry(agent, env, where(reset, initial, carry), obs, key)

    if not lead:
        return act(obs, held, key)
    count = math.prod(lead)
    obs, held = jax.tree.map(lambda x: x.reshape(count, *x.shape[len(lead) :]), (obs, held))
    answers = jax.vmap(act)(obs, held, None if key is None else jax.random.split(key, count))
    return jax.tree.map(lambda x: jnp.reshape(x, lead + x.shape[1:]), answers)


@functools.partial(jit, static_argnames=("episodes", "greedy"))
def _evaluate(algorithm: Algorithm, agent: Agent, env: Env, seed: Any, episodes: int, greedy: bool) -> Array:
    return algorithm.evaluate(agent, env, key_of(seed, EVALUATION), episodes, greedy)
