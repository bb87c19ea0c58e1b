import jax
import numpy as np
import pytest
from scipy import stats

from pg_jax.algorithms.updates.shuffling import permutation


def draws(size, count):
    keys = jax.random.split(jax.random.key(size), count)
    return np.asarray(jax.jit(jax.vmap(lambda key: permutation(key, size)))(keys))


@pytest.mark.parametrize("size", [1, 2, 97, 600, 8192])
def test_it_is_a_permutation(size):
    np.testing.assert_array_equal(np.sort(draws(size, 8)), np.tile(np.arange(size), (8, 1)))


@pytest.mark.parametrize(("size", "minibatches"), [(512, 4), (600, 5), (2 * 101, 2)])
def test_it_mixes_as_a_uniform_shuffle_does(size, minibatches):
    count, level = 4000, 1e-4
    place = np.argsort(draws(size, count), axis=1)
    for sample in (0, 1, size - 1):
        assert stats.chisquare(np.bincount(place[:, sample], minlength=size)).pvalue > level
    # Steps that are near in time or in the batch share a minibatch no more often than chance has it.
    minibatch, chance = place // (size // minibatches), (size // minibatches - 1) / (size - 1)
    for distance in (1, 2, 4, 16, 24, 25, 32, size // 2):
        together = int(np.sum(minibatch[:, 3] == minibatch[:, 3 + distance]))
        assert stats.binomtest(together, count, chance).pvalue > level
