"""The shapes in annotations are enforced here, and cost nothing elsewhere."""

import dataclasses

import jax
import numpy as np
import pytest
from beartype import beartype
from jaxtyping import AbstractArray, TypeCheckError, jaxtyped

import pg_jax as pg
from pg_jax.batch import Weights
from pg_jax.estimators import CATALOGUE

TABLE = np.zeros((5, 3), np.float32)
WEIGHTED = [f for f in CATALOGUE.values() if not vars(f).keys() & {"returns_gradient", "is_loss"}]


@pytest.fixture(scope="module")
def batch():
    mdp = pg.exact.random_mdp(horizon=4)
    return pg.sample_batch(mdp, pg.table_policy, TABLE, num_envs=2, critic=lambda obs: obs @ TABLE)


def test_a_batch_has_the_shapes_and_types_that_it_declares(batch):
    shaped = [
        f for f in dataclasses.fields(batch) if isinstance(f.type, type) and issubclass(f.type, AbstractArray)
    ]
    assert len(shaped) == 11
    with jaxtyped("context"):
        assert [f.name for f in shaped if not isinstance(getattr(batch, f.name), f.type)] == []


@pytest.mark.parametrize("function", [*WEIGHTED, pg.returns, pg.lambda_returns], ids=lambda f: f.__name__)
def test_results_are_as_annotated(batch, function):
    result = jax.eval_shape(jaxtyped(function, typechecker=beartype), batch)
    assert all(leaf.shape[:2] == (4, 2) for leaf in jax.tree.leaves(result))


def test_a_wrong_shape_would_be_caught(batch):
    def summed(batch: pg.Batch) -> Weights:
        return batch.reward.sum(axis=0)

    with pytest.raises(TypeCheckError):
        jaxtyped(summed, typechecker=beartype)(batch)
