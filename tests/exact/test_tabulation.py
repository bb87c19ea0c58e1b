from collections import defaultdict

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.environments.bsuite.catch import Catch
from gymnax.environments.misc.frozen_lake import FrozenLake
from gymnax.wrappers.purerl import FlattenObservationWrapper, GymnaxWrapper, LogWrapper, StickyActionWrapper
from scipy import stats

import pg_jax as pg


def blind_policy(params, obs):
    return pg.Categorical(params)


def uniform_value(mdp, gamma=0.99):
    return pg.exact.objective(mdp, blind_policy, np.zeros(mdp.num_actions), gamma=gamma)


@pytest.mark.parametrize(
    ("name", "live", "terminal", "value"),
    [
        ("FourRooms-misc", 103, 1, 0.0525866492649),
        ("FrozenLake-misc", 11, 5, 0.0123561372262),
        ("Catch-bsuite", 195, 25, -0.553646816657),
        ("DeepSea-bsuite", 36, 8, -0.00118757633299),
        ("UmbrellaChain-bsuite", 40, 4, 0),
        ("MemoryChain-bsuite", 12, 4, 0),
        ("DiscountingChain-bsuite", 496, 5, (1.1 + 0.99**2 + 0.99**9 + 0.99**29 + 0.99**99) / 5),
    ],
)
def test_sizes_limits_and_values(name, live, terminal, value):
    mdp = pg.tabulate(name)
    assert ((~mdp.terminal).sum(), mdp.terminal.sum()) == (live, terminal)
    assert mdp.horizon == gymnax.make(name)[1].max_steps_in_episode
    assert uniform_value(mdp) == pytest.approx(value, rel=1e-11, abs=1e-15)


def assert_law_matches_sampled_steps(mdp, env, episodes=3000, steps=8):
    """Every sampled history must be possible in the table, and as frequent as the table says."""

    def episode(key):
        def step(state, key):
            action_key, step_key = jax.random.split(key)
            action = jax.random.randint(action_key, (), 0, mdp.num_actions)
            out = env.step(step_key, state, action)
            return out.state, (action, out.obs, out.reward, out.terminated)

        keys = jax.random.split(key, steps + 1)
        obs, state = env.reset(keys[0])
        return obs, jax.lax.scan(step, state, keys[1:])[1]

    keys = jax.random.split(jax.random.key(0), episodes)
    first, (actions, obs, rewards, ended) = jax.device_get(jax.jit(jax.vmap(episode))(keys))
    assert first.shape[1:] == mdp.observation.shape[1:]
    weights = np.random.default_rng(0).normal(size=first[0].size)
    codes = mdp.observation.reshape(mdp.num_states, -1) @ weights
    surprise = defaultdict(lambda: np.zeros(2))  # observed less expected, and its variance

    def observe(label, states, chances, paid, code, reward=0.0, end=False):
        matches = (
            (np.abs(codes[states] - code) < 1e-5)
            & (np.abs(paid - reward) < 1e-6)
            & (mdp.terminal[states] == end)
        )
        share = chances[matches].sum()
        assert share > 0, label
        # Outcomes that look alike form a group. Each surprise has mean 0 under the law of the table.
        groups = np.unique(
            np.round(codes[states] + np.pi * paid + mdp.terminal[states], 5), return_inverse=True
        )[1]
        law = np.bincount(groups, chances)
        for index, chance in enumerate(law[:8]):
            surprise[index] += [(groups[matches][0] == index) - chance, chance * (1 - chance)]
        surprise["likelihood"] += [share - law @ law, law @ law**2 - (law @ law) ** 2]
        return states[matches], chances[matches] / share

    starts = np.flatnonzero(mdp.initial)
    for row in range(episodes):
        belief = observe("start", starts, mdp.initial[starts], 0 * starts, first[row].ravel() @ weights)
        for time in range(min(steps, mdp.horizon)):
            pairs = (belief[0], actions[row, time])
            chances = (belief[1][:, None] * mdp.probability[pairs]).ravel()
            outcomes = mdp.next_state[pairs].ravel(), chances, mdp.outcome_reward[pairs].ravel()
            states, chances = observe(
                time, *outcomes, obs[row, time].ravel() @ weights, rewards[row, time], ended[row, time]
            )
            states, groups = np.unique(states, return_inverse=True)
            belief = states, np.bincount(groups, chances)
            if ended[row, time]:
                break
    for label, (excess, variance) in surprise.items():
        assert abs(excess) <= stats.norm.isf(1e-5) * max(variance, 0) ** 0.5 + 1e-9, label


@pytest.mark.parametrize(
    ("name", "arguments", "changes"),
    [
        (
            "FrozenLake-misc",
            {"desc": ["FHF", "FSF", "HFG"], "success_rate": 0.6, "reward_schedule": (5, -2, -0.5)},
            {},
        ),
        ("FrozenLake-misc", {"map_name": "8x8", "is_slippery": False}, {}),
        (
            "FourRooms-misc",
            {"goal_fixed": [2, 2], "pos_fixed": [1, 1], "use_visual_obs": True},
            {"fail_prob": 0.5},
        ),
        ("FourRooms-misc", {}, {"resample_init_pos": True, "fail_prob": 0.9}),
        ("FourRooms-misc", {}, {"resample_goal_pos": True}),
        ("Catch-bsuite", {"rows": 4, "columns": 4}, {}),
        ("DeepSea-bsuite", {"size": 4, "action_mapping_key": jax.random.key(5)}, {"unscaled_move_cost": 0.3}),
        ("DeepSea-bsuite", {"size": 3}, {"randomize_actions": False}),
        ("DeepSea-bsuite", {"size": 3}, {"sample_action_map": True}),
        ("UmbrellaChain-bsuite", {"n_distractor": 2}, {"chain_length": 3}),
        ("MemoryChain-bsuite", {"num_bits": 3}, {"memory_length": 3}),
        ("DiscountingChain-bsuite", {"mapping_seed": 1}, {"max_steps_in_episode": 6, "optimal_return": 2.0}),
        ("SimpleBandit-bsuite", {"num_actions": 4}, {}),
    ],
)
def test_laws_match_sampled_steps(name, arguments, changes):
    env = pg.make_env(gymnax.make(name, **arguments), changes)
    assert_law_matches_sampled_steps(pg.tabulate(env), env, episodes=600)


def test_the_sampled_check_catches_a_wrong_law():
    with pytest.raises(AssertionError):
        wrong = pg.tabulate("FourRooms-misc", {"fail_prob": 0.25})
        assert_law_matches_sampled_steps(wrong, pg.make_env("FourRooms-misc"), episodes=600)


@struct.dataclass
class WalkState(environment.EnvState):
    position: jax.Array
    earned: jax.Array


class Walk(environment.Environment):
    """Left or right from 0, ending at 3. `earned` is a counter that nothing reads."""

    def __init__(self, floor=0, pays_time=False):
        self.floor, self.pays_time = floor, pays_time

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=7)

    def reset_env(self, key, params):
        return jnp.zeros(1), WalkState(time=0, position=jnp.int32(0), earned=jnp.float32(0))

    def step_env(self, key, state, action, params):
        jax.random.normal(key)  # drawn, but not used
        position = jnp.maximum(state.position + 2 * action - 1, self.floor)
        reward = 1.0 * (state.time if self.pays_time else position)
        state = WalkState(time=state.time + 1, position=position, earned=state.earned + reward)
        return jnp.float32(position)[None], state, reward, position == 3, {}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(-np.inf, 3, (1,))


class Doubled(GymnaxWrapper):
    def step(self, key, state, action, params=None):
        obs, state, reward, *rest = self._env.step(key, state, action, params)
        return obs, state, 2 * reward, *rest


class Impatient(Walk):
    def is_truncated(self, state, params):
        return state.time >= 4


class Restless(Walk):
    def is_truncated(self, state, params):
        return super().is_truncated(state, params) | (state.position == 2)


class Reversed(FrozenLake):
    def step_env(self, key, state, action, params):
        return super().step_env(key, state, 3 - action, params)


class WideCatch(Catch):
    def __init__(self):
        super().__init__(rows=3, columns=7)


def walk_value(floor=0, pays_time=False, limit=7, position=0, time=0):
    if position == 3 or time == limit:
        return 0
    moves = [max(position + step, floor) for step in (-1, 1)]
    return np.mean(
        [
            (time if pays_time else to) + 0.99 * walk_value(floor, pays_time, limit, to, time + 1)
            for to in moves
        ]
    )


@pytest.mark.parametrize(
    ("env", "value"),
    [
        (Walk(), walk_value()),
        (Walk(pays_time=True), walk_value(pays_time=True)),
        (Walk(floor=-(10**9)), walk_value(floor=-(10**9))),
        (Doubled(Walk()), 2 * walk_value()),
        (LogWrapper(Walk()), walk_value()),
        (Impatient(), walk_value(limit=4)),
        (Doubled(Impatient()), 2 * walk_value(limit=4)),
    ],
)
def test_deterministic_environments_are_searched(env, value):
    assert uniform_value(pg.tabulate(env)) == pytest.approx(value, abs=1e-13)


def test_a_clock_and_counters_add_no_states():
    with jax.enable_x64():
        mdp = pg.tabulate(Walk(), {"max_steps_in_episode": 2})
    assert (mdp.observation.ravel().tolist(), mdp.horizon) == ([0, 1, 2, 3], 2)
    assert uniform_value(mdp.replace(horizon=7)) == pytest.approx(walk_value())


def test_a_table_cut_at_the_limit_cannot_be_extended():
    with pytest.raises(pg.InputError, match="first 7 steps"):
        pg.tabulate(Walk(pays_time=True)).replace(horizon=None)


def test_a_subclass_gets_its_parents_law_only_with_its_parents_dynamics():
    assert pg.tabulate(WideCatch()).initial.max() == 1 / 7
    env = pg.make_env(Reversed(is_slippery=False))
    assert_law_matches_sampled_steps(pg.tabulate(env), env, episodes=50)


@pytest.mark.parametrize(
    ("env", "keywords", "reason"),
    [
        ("CartPole-v1", {}, "start is random"),
        ("Breakout-MinAtar", {}, "random"),
        ("Pendulum-v1", {}, "continuous"),
        ("DeepSea-bsuite", {"env_params": {"deterministic": False}}, "Gaussian noise"),
        ("Catch-bsuite", {"max_states": 100}, "more than 100 states"),
        (
            Walk(floor=-(10**9)),
            {"env_params": {"max_steps_in_episode": 10**8}, "max_states": 5000},
            "still appear",
        ),
        (Reversed(), {}, "steps are random"),
        (FlattenObservationWrapper(Catch()), {}, "wrapper"),
        (StickyActionWrapper(Walk(), 0.25), {}, "steps are random"),
        (Restless(), {}, "truncates"),
        ("FrozenLak-misc", {}, "Did you mean"),
        ("Blackjack", {}, "no transition table"),
        ("Taxi", {"env_params": {"fickle_passenger": True}}, "fickle"),
        (gymnasium.wrappers.TransformReward(gymnasium.make("FrozenLake-v1"), abs), {}, "TransformReward"),
    ],
)
def test_refusals_say_why(env, keywords, reason):
    with pytest.raises(pg.InputError, match=reason):
        pg.tabulate(env, **keywords)


def test_gymnasium_agrees_with_gymnax_on_frozen_lake():
    theirs = pg.tabulate(gymnasium.make("FrozenLake-v1", map_name="8x8", max_episode_steps=17))
    ours = pg.tabulate(FrozenLake(map_name="8x8"))
    assert theirs.horizon == 17
    for table in ("transition", "reward", "initial", "terminal", "observation"):
        np.testing.assert_allclose(getattr(theirs, table), getattr(ours, table), atol=1e-15)


def test_taxi_and_cliff_walking():
    cliff, taxi = pg.tabulate("cliffwalking"), pg.tabulate("Taxi")
    assert (cliff.horizon, taxi.horizon, taxi.num_states) == (None, 200, 500)
    assert cliff.initial @ pg.exact.optimal_values(cliff, gamma=1) == pytest.approx(-13)
    # Going on after a drop-off would collect its 20 again and again.
    assert pg.exact.optimal_values(taxi, gamma=1).max() == 20


def test_a_state_that_only_some_transitions_end_in_gets_a_terminal_copy():
    class Loop(gymnasium.Env):
        P = {0: {0: [(0.5, 0, 1.0, False), (0.5, 0, 3.0, True)]}}
        initial_state_distrib = [1.0]

    mdp = pg.tabulate(Loop())
    assert (mdp.terminal.tolist(), mdp.observation.tolist()) == ([False, True], [[1], [1]])
    assert uniform_value(mdp, gamma=1) == pytest.approx(4)
