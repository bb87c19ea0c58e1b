"""Critics as tables over time and state: exact, wrong, or the caller's own."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pg_jax._util.checks import InputError
from pg_jax._util.precision import float64, widen
from pg_jax._xla.compiling import jit
from pg_jax._xla.tracing import keyed_on
from pg_jax.critics import named_outputs, prediction
from pg_jax.distributions import Categorical
from pg_jax.exact.chain import Chain
from pg_jax.exact.models import tables
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.fingerprints import code_of
from pg_jax.types import CriticFunction, Observation

# A critic's outputs by name, each [H + 1 or 1, S, ...].
Outputs = dict[str, Any]


def predictions(
    critic: CriticFunction, observations: Observation, policy: Categorical, resize_q: bool
) -> Outputs:
    """The outputs of `critic` at observations [S, ...]. With `resize_q`, Q gets the policy's actions."""
    with float64():
        code = code_of(critic, jax.tree.map(lambda x: x[0], observations))
        with keyed_on(code):
            return jax.tree.map(lambda x: x[None], widen(_predict(critic, observations, policy, resize_q)))


@functools.partial(jit, static_argnums=3)
def _predict(
    critic: CriticFunction, observations: Observation, policy: Categorical, resize_q: bool
) -> Outputs:
    def predict(obs: Observation, distribution: Categorical) -> Outputs:
        outputs = named_outputs(critic(obs))
        if resize_q and "q_values" in outputs:
            outputs["q_values"] = jnp.resize(outputs["q_values"], distribution.logits.shape)
        return prediction(outputs, distribution)

    return jax.vmap(predict)(observations, policy)


def exact_q(chain: Chain) -> np.ndarray:
    """Q [H + 1, S, A], whose last row is the tail, or [1, S, A] with no time limit."""
    if chain.horizon is None:
        return chain.q_values(chain.values())[None]
    at_limit = np.broadcast_to(chain.tail[:, None], chain.probs.shape)
    return np.stack([*map(chain.q_values, chain.values_by_time()[1:]), at_limit])


def endless_values(chain: Chain) -> np.ndarray:
    """V [S] with no time limit, or where that is infinite, with a whole limit still to go."""
    try:
        return Chain(chain.mdp.replace(horizon=None), chain.probs, chain.gamma).values()
    except InputError:
        return chain.values()


def read_tables(mdp: TabularMDP, given: Any) -> Outputs:
    """The caller's table of V or Q, or a dictionary of both."""
    states, horizon = mdp.num_states, mdp.horizon
    times: list[tuple[int, ...]] = [()] if horizon is None else [(), (horizon + 1,)]
    shapes = {
        "value": [(*time, states) for time in times],
        "q_values": [(*time, states, mdp.num_actions) for time in times + [(horizon,)] * bool(horizon)],
    }
    if not isinstance(given, Mapping):
        given = tables.array("critic", given, *shapes["value"], *shapes["q_values"])
        given = {"value" if given.shape in shapes["value"] else "q_values": given}
    if not given or given.keys() - shapes.keys():
        raise InputError(f"A critic's tables are named 'value' and 'q_values', not {list(given)}.")
    outputs = {}
    for name, table in given.items():
        table = tables.finite("critic", tables.array(f"critic[{name!r}]", table, *shapes[name]))
        outputs[name] = table.reshape(-1, *shapes[name][0])
    return outputs
