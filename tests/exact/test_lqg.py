import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pg_jax as pg
from tests.exact.oracles import complex_step, flat

RNG = np.random.default_rng(0)
LQG = pg.LQG(
    dynamics=0.4 * RNG.normal(size=(3, 3)),
    control=RNG.normal(size=(3, 2)),
    state_cost=np.diag([1.0, 2, 3]) + 0.2,
    action_cost=[[0.5, 0.1], [0.1, 0.2]],
    noise_std=[0.1, 0.5, 0.3],
    initial_mean=[1, -1, 0.5],
    horizon=5,
)
PARAMS = {"gain": 0.2 * RNG.normal(size=(2, 3)), "bias": RNG.normal(size=2), "log_std": np.array([-0.5, 0.1])}


def forward_objective(params, tail):
    """Carries the state's mean and covariance forward, where the closed form carries values backward."""
    gain, action_noise = params["gain"], np.diag(np.exp(2 * params["log_std"]))
    mean, covariance, total = LQG.initial_mean, np.diag(LQG.initial_std**2), 0
    closed = LQG.dynamics + LQG.control @ gain
    for time in range(5):
        action = gain @ mean + params["bias"]
        cost = np.trace(LQG.state_cost @ (covariance + np.outer(mean, mean)))
        cost += np.trace(
            LQG.action_cost @ (gain @ covariance @ gain.T + action_noise + np.outer(action, action))
        )
        total -= 0.9**time * cost
        mean = LQG.dynamics @ mean + LQG.control @ action
        covariance = closed @ covariance @ closed.T + LQG.control @ action_noise @ LQG.control.T
        covariance = covariance + np.diag(LQG.noise_std**2)
    last = np.append(mean, 1)
    return total + 0.9**5 * (last @ tail @ last + np.trace(tail[:3, :3] @ covariance))


@pytest.mark.parametrize("tail", [np.zeros((4, 4)), RNG.normal(size=(4, 4))])
def test_closed_form_matches_propagated_moments(tail):
    value = pg.exact.objective(LQG, LQG.policy, PARAMS, gamma=0.9, tail=tail)
    assert isinstance(value, np.float64)
    assert value == pytest.approx(forward_objective(PARAMS, tail), rel=1e-13)
    found = flat(pg.exact.gradient(LQG, LQG.policy, PARAMS, gamma=0.9, tail=tail))
    np.testing.assert_allclose(
        found, complex_step(lambda point: forward_objective(point, tail), PARAMS), rtol=1e-11
    )


def test_sampled_returns_match_the_objective_and_the_values():
    values = LQG.values(LQG.policy, PARAMS, gamma=0.9)

    def episode(key):
        def step(carry, key):
            obs, state = carry
            action_key, step_key = jax.random.split(key)
            action = LQG.policy(PARAMS, obs).sample(action_key)
            q_value = values.q_value(obs, action, state.time)
            after, state_after, reward, _, truncated, info = LQG.step(step_key, state, action)
            td_error = reward + 0.9 * values.value(info["final_observation"], state.time + 1) - q_value
            advantage = q_value - values.value(obs, state.time)
            return (after, state_after), (
                reward,
                truncated,
                jnp.array([td_error, td_error * action[0], advantage]),
            )

        keys = jax.random.split(key, 6)
        return jax.lax.scan(step, LQG.reset(keys[0]), keys[1:])[1]

    rewards, truncated, errors = jax.jit(jax.vmap(episode))(jax.random.split(jax.random.key(0), 20_000))
    assert rewards.dtype == np.float32
    assert (truncated == (np.arange(5) == 4)).all()
    shortfall = np.asarray(rewards) @ 0.9 ** np.arange(5) - pg.exact.objective(
        LQG, LQG.policy, PARAMS, gamma=0.9
    )
    zero_mean = np.column_stack([shortfall, np.asarray(errors)[:, :-1].reshape(20_000, -1)])
    assert (np.abs(zero_mean.mean(0)) < 4.5 * zero_mean.std(0) / 20_000**0.5).all()


def test_any_affine_parametrisation_is_accepted():
    def policy(params, obs):
        return pg.Gaussian(params[0] @ (2 * obs) + params[1], jnp.log(params[2]))

    params = (PARAMS["gain"] / 2, PARAMS["bias"], np.exp(PARAMS["log_std"]))
    expected = pg.exact.gradient(LQG, LQG.policy, PARAMS, gamma=0.9)
    np.testing.assert_allclose(
        pg.exact.gradient(LQG, policy, params, gamma=0.9)[0], 2 * expected["gain"], rtol=1e-12
    )


@pytest.mark.parametrize(
    "policy",
    [
        lambda params, obs: pg.Gaussian(jnp.tanh(params @ obs), 0.0),
        lambda params, obs: pg.Gaussian(params @ jax.nn.relu(obs), 0.0),
        lambda params, obs: pg.Gaussian(params @ obs, params @ obs),
        lambda params, obs: pg.TanhGaussian(params @ obs, 0.0),
        lambda params, obs: pg.Categorical(params @ obs),
    ],
)
def test_other_policies_are_refused_even_where_they_look_affine(policy):
    with pytest.raises(pg.InputError, match="LQG"):
        pg.exact.gradient(LQG, policy, np.zeros((2, 3)), gamma=0.9)


@pytest.mark.parametrize("keywords", [{"dynamics": np.eye(3)}, {"noise_std": -1}, {"horizon": None}])
def test_bad_settings_are_named(keywords):
    with pytest.raises(pg.InputError, match=next(iter(keywords))):
        pg.LQG(**keywords)
