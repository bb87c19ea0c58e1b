"""Updates of networks with memory, against NumPy loops that follow each environment one step at a time."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pg_jax as pg
from pg_jax._xla.compiling import jit
from tests.probe_envs import Scripted

ROWS, COLUMNS, RATE, GAMMA = 5, 4, 0.5, 0.9
FIRST = np.array([0.3, -0.6], np.float32)
# Some hundred float32 roundings of numbers near 1.
TOLERANCE = 2e-5
# Heads terminates after two steps, and tails meets the time limit after three. So segments begin mid-episode.
ENV = Scripted(
    3,
    reward=lambda state, action: 1.0 * (action == state.coin) + state.time,
    ends=lambda state: (state.coin == 1) & (state.time == 2),
    obs=lambda state: jnp.array([state.time, state.coin], jnp.float32),
)


def cell(xp, params, carry, obs):
    """The user's network: two logits, or two Q values, and a value."""
    carry = xp.tanh(params[0:2] @ carry + params[2:4] @ obs)
    return carry, params[4:6] @ carry, params[6] @ carry


def network(output):
    def apply(params, carry, obs):
        carry, *outputs = cell(jnp, params, carry, obs)
        return carry, output(*outputs)

    return pg.Recurrent(apply, lambda key, obs: 0.7 * jax.random.normal(key, (7, 2)), initial_carry=FIRST)


POLICY, VALUE = network(lambda logits, value: logits), network(lambda logits, value: value)
BOTH = network(lambda logits, value: (pg.Categorical(logits), value))


def trained(recipe, *, as_loss=False, **settings):
    """The states before and after each of two updates, and each update's batch and metrics."""
    batches = []

    def target(batch):
        jax.debug.callback(
            lambda batch: batches.append(jax.tree.map(np.array, batch)), batch.replace(key=None)
        )
        return batch.reward + batch.discount * batch.next_value

    def weights(batch):
        return batch.td_error

    def loss(batch):
        return -jnp.sum(jnp.exp(batch.log_prob - batch.behaviour_log_prob) * batch.td_error, 0).mean()

    settings = {"policy": POLICY, "critic": pg.Critic(settings.pop("value", VALUE), target)} | settings
    sizes = {"num_envs": COLUMNS, "num_steps": ROWS, "gamma": GAMMA, "time_limit": "bootstrap"}
    plain = {"optimizer": optax.sgd(RATE), "max_grad_norm": None, "entropy_bonus": 0, "discount_steps": False}
    algorithm = recipe(pg.loss_estimator(loss) if as_loss else weights, **sizes, **plain, **settings)
    env = pg.make_env(ENV)

    def run(key):
        def update(state, _):
            state, metrics = algorithm.step(state, env)
            return state, (state.agent.params, state.memory.critic, metrics)

        first = algorithm.init(key, env)
        return (first.agent.params, first.memory.critic), jax.lax.scan(update, first, length=2)[1]

    first, (policies, critics, metrics) = jax.block_until_ready(jit(run)(jax.random.key(1)))
    jax.effects_barrier()
    policies = np.float64([first[0], *policies])
    critics = policies if critics is None else np.float64([first[1].params, *critics.params])
    assert batches[0].terminated.any() and batches[0].truncated.any()
    return policies, critics, batches, metrics


def follow(params, carries, batch, columns=range(COLUMNS)):
    """Logits and values at each real step and at its true next state, by (row, column); the last carries."""
    now, after, last = {}, {}, list(carries)
    for column in columns:
        carry = carries[column]
        for row in np.flatnonzero(batch.valid[:, column]):
            obs = batch.obs[row, column]
            carry, *now[row, column] = cell(np, params, carry, obs)
            _, *after[row, column] = cell(np, params, carry, obs + np.array([1, 0]))
            if batch.terminated[row, column] or batch.truncated[row, column]:
                carry = FIRST
        last[column] = carry
    return now, after, last


def probs(logits):
    return np.exp(logits) / np.exp(logits).sum()


def chance(outputs, batch, place):
    return probs(outputs[place][0])[batch.action[place]]


def slope(function, params):
    """By a complex step, which is exact to rounding."""
    steps = 1e-30j * np.eye(params.size).reshape(-1, *params.shape)
    return np.reshape([function(params + step).imag / 1e-30 for step in steps], params.shape)


def policy_slope(params, carries, batch, columns, divisor):
    def gain(params):
        now = follow(params, carries, batch, columns)[0]
        return sum(chance(now, batch, at) / np.exp(batch.log_prob[at]) * errors[at] for at in now) / divisor

    errors = targets(batch) - batch.value
    return slope(gain, params)


def critic_slope(params, carries, batch, columns, divisor):
    def gain(params):
        now = follow(params, carries, batch, columns)[0]
        return -sum((now[at][1] - targets(batch)[at]) ** 2 for at in now) / 2 / divisor

    return slope(gain, params)


def targets(batch):
    return batch.reward + GAMMA * batch.next_value


def assert_batch(batch, acted, current, valued):
    for at in acted[0]:
        found = [np.exp(batch.behaviour_log_prob[at]), np.exp(batch.log_prob[at]), batch.value[at]]
        wanted = [chance(acted[0], batch, at), chance(current[0], batch, at), valued[0][at][1]]
        np.testing.assert_allclose(found, wanted, atol=TOLERANCE)
        next_value = 0 if batch.terminated[at] else valued[1][at][1]
        np.testing.assert_allclose(batch.next_value[at], next_value, atol=TOLERANCE)


def splits(parts):
    """Every way to deal the columns into so many minibatches, in order."""
    if parts == 1:
        return [[range(COLUMNS)]]
    return [[half, set(range(COLUMNS)) - set(half)] for half in itertools.combinations(range(COLUMNS), 2)]


PPO = {"epochs": 1, "minibatches": 2}
SHARED = {"policy": BOTH, "value": "auto", "value_coefficient": 0.3}


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (pg.ppo, PPO | {"clip": np.inf}),
        (pg.ppo, PPO | {"clip": np.inf} | SHARED),
        (pg.ppo, PPO | {"as_loss": True}),
        (pg.impala, {"lag": 1}),
        pytest.param(pg.impala, {"lag": 1} | SHARED, marks=pytest.mark.slow),
        pytest.param(pg.grpo, PPO | {"clip": np.inf, "group_size": 1} | SHARED, marks=pytest.mark.slow),
        (pg.grpo, PPO | {"clip": np.inf, "group_size": 1}),
    ],
    ids=["ppo", "shared", "loss", "lag", "shared-lag", "shared-episodes", "episodes"],
)
def test_updates_replay_whole_columns_from_the_carry_that_acted(recipe, settings):
    policies, critics, batches, _ = trained(recipe, **settings)
    is_shared, parts = "value" in settings, settings.get("minibatches", 1)
    acting = valuing = [FIRST] * COLUMNS
    for update, batch in enumerate(batches):
        acted = follow(policies[max(update - settings.get("lag", 0), 0)], acting, batch)
        valuing = acting if is_shared else valuing
        valued = follow(critics[update], valuing, batch)
        assert_batch(batch, acted, follow(policies[update], acting, batch), valued)

        steps, misses = batch.valid.sum() / parts, []
        divisor = COLUMNS / parts if recipe is pg.grpo else steps
        for split in splits(parts):
            policy, critic = policies[update], critics[update]
            for columns in split:
                to_policy = RATE * policy_slope(policy, acting, batch, columns, divisor)
                to_critic = RATE * critic_slope(critic, valuing, batch, columns, steps)
                if is_shared:
                    to_policy = to_critic = to_policy + settings["value_coefficient"] * to_critic
                policy, critic = policy + to_policy, critic + to_critic
            misses.append(np.abs([policy - policies[update + 1], critic - critics[update + 1]]).max())
        assert min(misses) < TOLERANCE < 0.01 * np.abs(policies[update + 1] - policies[update]).max()
        acting, valuing = acted[2], valued[2]
    assert recipe is pg.grpo or (batches[1].time[0] > 0).any()


def test_a_trust_region_is_measured_along_the_replay():
    policies, _, batches, metrics = trained(pg.trpo, epochs=1, minibatches=2, max_kl=0.01)
    carries, batch = follow(policies[0], [FIRST] * COLUMNS, batches[0])[2], batches[1]
    gradient = policy_slope(policies[1], carries, batch, range(COLUMNS), ROWS * COLUMNS)
    np.testing.assert_allclose(metrics["gradient_norm"].total[1], np.linalg.norm(gradient), atol=TOLERANCE)
    old, new = ([probs(out[0]) for out in follow(at, carries, batch)[0].values()] for at in policies[1:])
    kl = np.mean(np.sum(old * np.log(np.divide(old, new)), axis=1))
    assert 0 < kl <= 0.01
    np.testing.assert_allclose(metrics["kl"].total[1], kl, atol=TOLERANCE)


def test_the_reference_and_a_q_critic_keep_carries_of_their_own():
    policies, critics, batches, _ = trained(pg.a2c, value=POLICY, objective=pg.objectives.kl_regularized(0.0))
    carries = [[FIRST] * COLUMNS] * 3
    for update, batch in enumerate(batches):
        sources = policies[update], critics[update], policies[0]
        acted, valued, anchor = (follow(params, own, batch) for params, own in zip(sources, carries))
        for at in acted[0]:
            found = np.exp(batch.reference_log_prob[at]), batch.next_value[at]
            next_value = 0 if batch.terminated[at] else probs(acted[1][at][0]) @ valued[1][at][0]
            np.testing.assert_allclose(found, [chance(anchor[0], batch, at), next_value], atol=TOLERANCE)
        carries = acted[2], valued[2], anchor[2]


@pytest.mark.parametrize("estimator", ["reward_to_go", "dice"])
def test_an_estimate_on_a_sampled_segment_follows_the_carry(estimator):
    params = np.asarray(POLICY.init(jax.random.key(2), None))
    batch = pg.sample_batch(ENV, POLICY, params, num_envs=COLUMNS, num_steps=ROWS, gamma=GAMMA)
    weights, host = np.asarray(batch.step_weight * pg.returns(batch)), jax.device_get(batch.replace(key=None))

    def gain(params):
        now = follow(params, [FIRST] * COLUMNS, host)[0]
        return sum(np.log(chance(now, host, at)) * weights[at] for at in now) / COLUMNS

    found = jax.jit(lambda: pg.estimate(estimator, batch, POLICY, params))()
    np.testing.assert_allclose(found, slope(gain, np.float64(params)), atol=5 * TOLERANCE)  # returns reach 5


def test_an_estimator_that_scores_single_steps_refuses_memory():
    with pytest.raises(pg.InputError, match=r"optimal_baseline .* has memory"):
        pg.train(pg.reinforce("optimal_baseline", policy=POLICY), ENV, steps=100)
