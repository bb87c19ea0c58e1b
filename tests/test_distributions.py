import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

import pg_jax as pg
from pg_jax.distributions import JointCategorical, MultiCategorical

seeded = given(st.integers(0, 2**32 - 1))
quick = settings(derandomize=True, deadline=None, max_examples=15)
# A few dozen float64 operations on numbers near 1.
EXACT = {"rtol": 1e-12, "atol": 1e-13}


@pytest.fixture(autouse=True)
def in_float64():
    with jax.enable_x64():
        yield


@quick
@seeded
def test_categorical_matches_scipy(seed):
    logits, others = np.random.default_rng(seed).normal(size=(2, 5)) * 3
    p, q = special.softmax(logits), special.softmax(others)
    ours = pg.Categorical(jnp.asarray(logits))
    np.testing.assert_allclose(ours.log_prob(jnp.arange(5)), np.log(p), **EXACT)
    np.testing.assert_allclose(ours.entropy(), stats.entropy(p), **EXACT)
    np.testing.assert_allclose(ours.kl(pg.Categorical(jnp.asarray(others))), stats.entropy(p, q), **EXACT)


@quick
@seeded
def test_gaussian_matches_scipy(seed):
    mean, log_std, action, other_mean, other_log_std = np.random.default_rng(seed).normal(size=(5, 2)) / 2
    ours, theirs = pg.Gaussian(mean, log_std), stats.norm(mean, np.exp(log_std))
    np.testing.assert_allclose(ours.log_prob(action), theirs.logpdf(action).sum(), **EXACT)
    np.testing.assert_allclose(ours.entropy(), theirs.entropy().sum(), **EXACT)
    # The log ratio is a quadratic, so three Gauss-Hermite nodes integrate it exactly.
    nodes, weights = special.roots_hermitenorm(3)
    x = mean + np.exp(log_std) * nodes[:, None]
    log_ratio = theirs.logpdf(x) - stats.norm(other_mean, np.exp(other_log_std)).logpdf(x)
    kl = weights @ log_ratio.sum(axis=1) / weights.sum()
    np.testing.assert_allclose(ours.kl(pg.Gaussian(other_mean, other_log_std)), kl, **EXACT)


def test_samples_follow_their_law():
    key, n = jax.random.key(0), 20_000
    p = np.array([0.1, 0.6, 0.3])
    drawn = pg.Categorical(jnp.broadcast_to(jnp.log(p), (n, 3))).sample(key)
    assert stats.chisquare(np.bincount(drawn), n * p).pvalue > 1e-3
    drawn = pg.Gaussian(jnp.full((n, 1), 2.0), jnp.log(3.0)).sample(key)
    assert stats.kstest(drawn[:, 0], stats.norm(2, 3).cdf).pvalue > 1e-3


def test_masked_logits():
    logits = jnp.array([0, 0, -jnp.inf])
    assert pg.Categorical(logits).entropy() == pytest.approx(np.log(2))
    assert pg.Categorical(logits).kl(pg.Categorical(logits)) == 0

    def everything(logits):
        ours = pg.Categorical(logits)
        return ours.entropy() + ours.kl(ours) + ours.log_prob(0)

    np.testing.assert_allclose(jax.grad(everything)(logits), [0.5, -0.5, 0], **EXACT)


def test_saturated_tanh_in_float32():
    def log_prob(mean):
        return pg.TanhGaussian(mean, jnp.float32(0)).log_prob(jnp.float32([10]))

    with jax.enable_x64(False):
        value, gradient = jax.value_and_grad(log_prob)(jnp.float32([10]))
    assert value == pytest.approx(17.6948, abs=5e-5)
    assert gradient == 0


def test_the_squashed_density_has_mass_one():
    ours = pg.TanhGaussian(jnp.array([0.3]), jnp.array([-0.5]), -1.0, 3.0)
    density = jax.jit(lambda y: jnp.exp(ours.log_prob(jnp.arctanh((y - 1) / 2)[None])))
    mass, error = integrate.quad(density, -1, 3)
    assert abs(mass - 1) <= error
    np.testing.assert_allclose(ours.for_env(jnp.array([0.7])), 1 + 2 * np.tanh(0.7), **EXACT)


def test_the_clipped_score_keeps_the_mean_and_lowers_the_variance():
    def moment(kind, power):
        score = jax.jit(jax.grad(lambda mean, a: kind(mean[None], jnp.zeros(1)).log_prob(a[None])))

        def term(a):
            return stats.norm.pdf(a, 0.4) * float(score(0.4, a) * np.clip(a, -1, 1) ** 3) ** power

        return integrate.quad(term, -10, 10, points=[-1, 1])

    (clipped, error), (plain, other_error) = moment(pg.ClippedGaussian, 1), moment(pg.Gaussian, 1)
    assert abs(clipped - plain) <= error + other_error
    assert moment(pg.ClippedGaussian, 2)[0] < moment(pg.Gaussian, 2)[0]


SIZES = (2, 4, 3)
COMBINATIONS = np.array(list(np.ndindex(SIZES)))


def law_by_listing(logits, allows):
    """The probability of each combination: the product of softmaxes, given that it is allowed."""
    parts = [special.softmax(part) for part in np.split(logits, np.cumsum(SIZES)[:-1])]
    weights = np.array([allows(a) * np.prod([p[i] for p, i in zip(parts, a)]) for a in COMBINATIONS])
    return weights / weights.sum()


ROWS = np.array([[1, 1, 0, 0], [0, 1, 1, 0], [1, 0, 1, 1]])
JOINT = np.indices(SIZES).sum(axis=0) % 3 == 0
MASKS = {
    "flat": (np.array([1, 1, 0, 1, 1, 0, 1, 0, 1]), lambda a: ROWS[[0, 1, 2], a].all()),
    "rows": (ROWS, lambda a: ROWS[[0, 1, 2], a].all()),
    "a row allows nothing": (ROWS * [[1], [1], [0]], lambda a: ROWS[[0, 1], a[:2]].all()),
    "joint": (JOINT, lambda a: JOINT[tuple(a)]),
    "nothing is allowed": (JOINT & False, lambda a: True),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("joint", [False, True])
def test_masked_choices_match_a_list_of_all_combinations(mask, joint):
    mask, allows = MASKS[mask]
    logits, others = np.random.default_rng(0).normal(size=(2, 9))
    p, q = law_by_listing(logits, allows), law_by_listing(others, allows)

    def made(logits):
        if joint:
            return JointCategorical(logits[COMBINATIONS + [0, 2, 6]].sum(-1), SIZES).masked(mask)
        return MultiCategorical(logits, list(SIZES)).masked(mask)

    @jax.jit
    def answers(logits, others):
        ours = made(logits)
        drawn = ours.from_noise(ours.noise(jax.random.key(0), (20_000,)))
        slope = jax.grad(lambda x: made(x).entropy() + made(x).kl(made(others)) + made(x).log_prob(drawn[0]))
        moments = jnp.exp(ours.log_prob(COMBINATIONS)), ours.entropy(), ours.kl(made(others))
        return moments, ours.mode(), ours.certain().sample(jax.random.key(1)), drawn, slope(logits)

    moments, mode, certain, drawn, slope = answers(logits, others)
    for ours, theirs in zip(moments, (p, stats.entropy(p), stats.entropy(p, q))):
        np.testing.assert_allclose(ours, theirs, **EXACT)
    np.testing.assert_array_equal([mode, certain], [COMBINATIONS[p.argmax()]] * 2)
    counts = np.bincount(np.ravel_multi_index(np.asarray(drawn).T, SIZES), minlength=len(p))
    assert not counts[p == 0].any()
    assert stats.chisquare(counts[p > 0], 20_000 * p[p > 0]).pvalue > 1e-3
    assert np.isfinite(slope).all()


def test_a_mask_or_logits_that_do_not_fit_the_choices_are_refused():
    with pytest.raises(pg.InputError, match=r"needs \(9,\) or \(3, 4\) .* or \(2, 4, 3\)"):
        MultiCategorical(jnp.zeros(9), SIZES).masked(jnp.ones(8))
    with pytest.raises(pg.InputError, match="each choice, or each pair"):
        MultiCategorical(jnp.zeros(4), (2, 2)).masked(jnp.ones((2, 2)))
    with pytest.raises(pg.InputError, match=r"needs logits \[..., 9\]"):
        MultiCategorical(jnp.zeros((3, 4)), SIZES).mode()
