"""Networks: the built-in ones, those that users bring, and running either along time."""

from pg_jax.networks.feedforward import (
    ACTIVATIONS,
    MLP,
    GaussianPolicy,
    Linear,
    SoftmaxPolicy,
    TablePolicy,
    table_policy,
)
from pg_jax.networks.own import Network, Recurrent, applied, by_value, is_network, map_constants

__all__ = [
    "ACTIVATIONS",
    "MLP",
    "GaussianPolicy",
    "Linear",
    "Network",
    "Recurrent",
    "SoftmaxPolicy",
    "TablePolicy",
    "applied",
    "by_value",
    "is_network",
    "map_constants",
    "table_policy",
]
