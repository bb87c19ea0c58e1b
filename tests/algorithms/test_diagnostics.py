import jax.numpy as jnp
import numpy as np
import pytest

import pg_jax as pg
from pg_jax.algorithms.diagnostics import critic_metrics
from tests.probe_envs import Scripted


def test_explained_variance_is_pooled_over_batches():
    batch = pg.sample_batch(Scripted(4, lambda state, action: 1.0), lambda params, obs: jnp.zeros(2), None)
    random = np.random.default_rng(0)
    # The second batch's targets are all but equal, as when every episode reaches the time limit.
    targets = random.normal(size=(2, 4, 8)) * np.array([1, 1e-3])[:, None, None]
    errors = 0.1 * random.normal(size=targets.shape)
    total, count = np.sum(
        [
            critic_metrics(batch.replace(value=jnp.array(target + error)), jnp.array(target))[
                "explained_variance"
            ]
            for target, error in zip(targets, errors)
        ],
        axis=0,
    )
    assert total / count == pytest.approx(1 - errors.var(axis=(1, 2)).sum() / targets.var(axis=(1, 2)).sum())
