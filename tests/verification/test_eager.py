"""NumPy functions, PyTorch losses and outside layouts, as a user wraps them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pg_jax as pg

# Episodes end both ways, and segments of 3 rows meet a reset, a time limit and a cut.
MDP = pg.exact.random_mdp(num_states=3, num_actions=2, num_outcomes=2, num_terminal=1, horizon=2)
EPISODES = {"gamma": 0.9, "batch_size": 1}
SEGMENTS = EPISODES | {"num_steps": 3}
# Two starts of unequal difficulty, and answers of one token or two.
ANSWERS = pg.TabularMDP.from_outcomes(
    next_state=np.array([[3, 3], [2, 3], [3, 3], [3, 3]])[:, :, None],
    probability=np.ones((4, 2, 1)),
    reward=np.array([[1.0, 0.0], [2.0, 3.0], [2.0, -1.0], [0.0, 0.0]]),
    initial=[0.5, 0.5, 0, 0],
    terminal=np.arange(4) == 3,
    horizon=2,
)
GROUPS = {"gamma": 1, "group_size": 2, "batch_size": 4, "critic": "zero"}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def verify(estimator, mdp=MDP, question=EPISODES, **more):
    return pg.verify(estimator, mdp, behind=(), **question | more)


def assert_same_means(report, twin):
    """Under every critic and target, not only those of the verdict."""
    for case, other in zip(report.cases + report.other_cases, twin.cases + twin.other_cases, strict=True):
        for ours, theirs in zip(jax.tree.leaves(case.mean), jax.tree.leaves(other.mean), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)


def looped_gae(batch, *, lam=1.0, bug=None, bootstrap=False):
    x = pg.layouts.time_major(batch)
    done = x.episode_start if bug == "done is one row off" else x.done
    if bug == "the last done is ignored":
        done[-1] = 0
    reward = x.reward + bootstrap * x.gamma * x.limit_value
    advantages, later, next_value = np.zeros_like(reward), 0, x.last_value
    for t in reversed(range(len(reward))):
        delta = reward[t] + x.gamma * (1 - done[t]) * next_value - x.value[t]
        advantages[t] = later = delta + x.gamma * lam * (1 - done[t]) * later
        next_value = x.value[t]
    return batch.step_weight * advantages


def gae(**settings):
    return pg.from_numpy(pg.configure(looped_gae, **settings))


def to_go(batch):
    return batch.step_weight * pg.returns(batch)


@pytest.mark.parametrize("question", [EPISODES, SEGMENTS], ids=["episodes", "segments"])
def test_a_python_loop_has_the_mean_of_its_jax_twin(question):
    report = verify(gae(lam=0.5, bootstrap=True), question=question)
    assert (report.verdict, report.method) == ("biased", "enumeration")
    assert_same_means(report, verify(pg.configure(pg.estimators.gae, lam=0.5), question=question))


def test_one_done_flag_needs_the_limit_value_to_bootstrap():
    assert verify(gae(), question=SEGMENTS)
    assert verify(gae(), question=SEGMENTS, time_limit="bootstrap").verdict == "biased"
    assert verify(gae(bootstrap=True), question=SEGMENTS, time_limit="bootstrap")


@pytest.mark.parametrize("bug", ["done is one row off", "the last done is ignored"])
def test_a_planted_bug_is_caught_through_time_major(bug):
    assert verify(gae(bug=bug), ANSWERS, SEGMENTS, critic="exact").verdict == "biased"
    assert verify(gae(), ANSWERS, SEGMENTS, critic="exact")


def test_a_function_may_write_into_its_inputs():
    def in_place(batch):
        reward = batch.reward
        for t in reversed(range(len(reward) - 1)):
            reward[t] += batch.gamma * reward[t + 1]
        reward *= batch.step_weight
        batch.valid[:] = False
        return reward

    assert verify(pg.from_numpy(in_place))


def test_a_function_may_hand_out_one_buffer_every_time():
    buffers = {}

    def reusing(batch):
        out = buffers.setdefault(batch.reward.shape, np.empty(batch.reward.shape))
        out[:] = to_go(batch)
        return out

    assert verify(pg.from_numpy(reusing))


def test_float32_passes_and_hides_no_small_bias():
    assert verify(pg.from_numpy(lambda batch: to_go(batch).astype(np.float32)))
    assert verify(pg.from_numpy(lambda batch: 1.0001 * to_go(batch).astype(np.float32))).verdict == "biased"


@pytest.mark.parametrize("source", ["its own generator", "batch.key"])
def test_a_function_that_draws_random_numbers_is_sampled(source):
    own = np.random.default_rng(0)

    def noisy(batch, *, scale=1.0):
        rng = np.random.default_rng(batch.key) if source == "batch.key" else own
        return to_go(batch) * rng.normal(scale, 0.02)

    question = {"critic": "zero", "episodes": 1000, "tolerance": 0.2}
    report = verify(pg.from_numpy(noisy), ANSWERS, **question)
    assert (report.verdict, report.method) == ("unbiased", "sampling")
    assert verify(pg.from_numpy(pg.configure(noisy, scale=2.0)), ANSWERS, **question).verdict == "biased"


def rarely(batch):
    """True of one batch in 625, where all four columns take the same one of five ways."""
    return bool(np.all(batch.reward[1] == -1))


def test_a_field_that_is_read_in_a_rare_branch_is_not_missed():
    def eager(batch):
        weights = batch.step_weight * pg.backward_sum(batch.reward, batch.gamma)
        return weights + batch.value if rarely(batch) else weights

    def twin(batch):
        weights = batch.step_weight * pg.backward_sum(batch.reward, batch.gamma)
        return weights + batch.value * jnp.all(batch.reward[1] == -1)

    report = verify(pg.from_numpy(eager), ANSWERS, batch_size=4)
    verdicts = {case.critic: case.verdict for case in report.cases}
    assert verdicts == {"zero": "unbiased", "exact": "biased", "wrong": "biased"}
    assert_same_means(report, verify(twin, ANSWERS, batch_size=4))


def test_a_key_that_is_read_in_a_rare_branch_is_refused():
    def eager(batch):
        return to_go(batch) + (np.random.default_rng(batch.key).normal() if rarely(batch) else 0)

    with pytest.raises(ValueError, match="reads batch.key on a few batches only"):
        verify(pg.from_numpy(eager), ANSWERS, batch_size=4)


def test_returns_works_on_numpy_arrays():
    report = verify(pg.from_numpy(to_go), question=SEGMENTS)
    assert report
    assert_same_means(report, verify(to_go, question=SEGMENTS))


def score_loss(batch):
    return -(to_go(batch) * batch.log_prob * batch.valid).sum() / batch.reward.shape[1]


def test_returns_works_on_tensors(torch):
    report = verify(pg.from_torch(score_loss), question=SEGMENTS)
    assert report
    assert_same_means(report, verify(to_go, question=SEGMENTS))


def test_a_torch_loss_with_an_entropy_term_has_the_mean_of_its_jax_twin(torch):
    def loss(batch):
        return score_loss(batch) - 0.3 * (batch.distribution.entropy() * batch.valid).sum()

    report = verify(pg.from_torch(loss))
    assert report.verdict == "biased"
    assert_same_means(report, verify(pg.loss_estimator(loss)))


def test_a_first_read_under_no_grad_keeps_the_gradient(torch):
    def loss(batch):
        with torch.no_grad():
            old = batch.log_prob.clone()
        return -(to_go(batch) * torch.exp(batch.log_prob - old) * batch.valid).sum()

    assert verify(pg.from_torch(loss))


def test_an_unmasked_torch_loss_is_refused(torch):
    with pytest.raises(ValueError, match="gradient on padding"):
        verify(pg.from_torch(lambda batch: -(batch.reward.sum(0) * batch.log_prob).sum()))


@pytest.mark.parametrize("loss", [lambda batch: batch.log_prob, lambda batch: 1.0], ids=["array", "float"])
def test_a_torch_loss_that_is_not_one_tensor_of_one_number_is_refused(torch, loss):
    with pytest.raises(ValueError, match="a loss is one number"):
        verify(pg.from_torch(loss))


def left_out(x):
    """Each answer's reward less the mean of all others in the batch."""
    return x.reward - (x.reward.sum() - x.reward) / (len(x.reward) - 1)


def left_out_weights(batch):
    x = pg.layouts.batch_major(batch)
    return (left_out(x)[:, None] * x.mask).T


def left_out_loss(batch):
    x = pg.layouts.batch_major(batch)
    return -(left_out(x) * (x.log_prob * x.mask).sum(1)).mean()


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_per_group_gives_an_eager_function_one_group_at_a_time(kind):
    if kind == "torch":
        pytest.importorskip("torch")
    eager = pg.from_torch(left_out_loss) if kind == "torch" else pg.from_numpy(left_out_weights)
    # A baseline from other episodes is sound either way, so only the variance tells the two apart.
    grouped, mixed = verify(pg.per_group(eager), ANSWERS, GROUPS), verify(eager, ANSWERS, GROUPS)
    twin = verify(pg.per_group(left_out_weights), ANSWERS, GROUPS)
    assert grouped
    assert grouped.variance == pytest.approx(twin.variance, rel=1e-9)
    assert mixed.variance != pytest.approx(twin.variance, rel=0.01)


def test_batch_major_numbers_the_groups_and_holds_the_critic():
    def weights(batch):
        x = pg.layouts.batch_major(batch)
        assert (x.group.tolist(), x.group_size) == ([0, 0, 1, 1], 2)
        return (x.reward[:, None] - x.value).T

    def twin(batch):
        return batch.reward.sum(0) - batch.value

    report, expected = (
        verify(each, ANSWERS, GROUPS, critic="wrong") for each in (pg.from_numpy(weights), twin)
    )
    assert report.variance == pytest.approx(expected.variance, rel=1e-9)


def test_compare_gives_eager_functions_the_figures_of_their_twin(torch):
    estimators = {"jax": to_go, "numpy": pg.from_numpy(to_go), "torch": pg.from_torch(score_loss)}
    table = pg.compare(estimators, MDP, behind=(), **EPISODES)
    for name in ("numpy", "torch"):
        assert table[name].variance == pytest.approx(table["jax"].variance, rel=1e-9)
        assert table[name].relative_bias < 1e-9


@pytest.mark.parametrize(
    "use",
    [
        lambda eager: pg.train(pg.reinforce(eager), MDP, steps=64),
        lambda eager: pg.train(pg.ppo(eager), MDP, steps=64),
        pg.Probe,
        pg.normalized,
    ],
    ids=["reinforce", "ppo", "probe", "normalized"],
)
def test_compiled_code_refuses_an_eager_function_by_name(use):
    with pytest.raises(ValueError, match="to_go (runs eagerly|is eager)"):
        use(pg.from_numpy(to_go))


@pytest.mark.slow
def test_the_battery_passes_a_numpy_loop_with_an_exact_critic_alone():
    report = pg.verify(gae(lam=0.9))
    assert report.conditions == ("the critic is exact",)
    assert report.kinds == {"whole episodes": "biased", "segments": "biased"}
    assert report.relative_bias == pytest.approx(
        pg.verify(pg.configure(pg.estimators.gae, lam=0.9)).relative_bias
    )
