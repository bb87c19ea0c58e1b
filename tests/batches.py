"""Batches written out by hand."""

import jax
import jax.numpy as jnp

import pg_jax as pg


def column(values, dtype=jnp.float32):
    values = jnp.asarray(values, dtype)
    return values[:, None] if values.ndim == 1 else values


def batch_of(reward, gamma, value=None, next_value=None, terminated=None, truncated=None, ratio=None):
    """One or more unpadded columns, with `step_weight` 1."""
    reward = column(reward)
    zero, no = jnp.zeros_like(reward), jnp.zeros(reward.shape, bool)
    return pg.Batch(
        obs=zero[..., None],
        action=zero.astype(jnp.int32),
        reward=reward,
        terminated=no if terminated is None else column(terminated, bool),
        truncated=no if truncated is None else column(truncated, bool),
        valid=~no,
        time=zero.astype(jnp.int32),
        log_prob=zero if ratio is None else jnp.log(column(ratio)),
        behaviour_log_prob=zero,
        value=zero if value is None else column(value),
        next_value=zero if next_value is None else column(next_value),
        step_weight=zero + 1,
        gamma=jnp.float32(gamma),
        key=jax.random.key(0),
    )
