import itertools

import numpy as np
import pytest

import pg_jax as pg
from tests import episodes as oracle


def test_each_answer_is_one_episode_that_is_paid_at_its_end():
    def reward(prompt, answer):
        return 10 * sum(prompt) + sum(answer) + len(answer) / 8

    task = pg.TokenTask([(1,), (0, 0)], reward=reward, vocabulary=2, max_length=3, weights=[1, 3])
    episodes = oracle.every_episode(task, lambda states: np.zeros(3))
    answers = [answer for length in range(4) for answer in itertools.product(range(2), repeat=length)]
    wanted = {
        (share * 3.0 ** -min(len(answer) + 1, 3), reward(prompt, answer))
        for prompt, share in (((1,), 0.25), ((0, 0), 0.75))
        for answer in answers
    }
    assert len(episodes) == 2 * len(answers) and not any(any(e.rewards[:-1]) for e in episodes)
    assert {(round(e.probability, 12), e.paid(1)) for e in episodes} == {(round(p, 12), r) for p, r in wanted}
    # The policy sees the prompt, and then its own tokens.
    (last,) = {e.states[2] for e in episodes if e.actions[:2] == (1, 0) and e.paid(1) >= 10}
    np.testing.assert_array_equal(task.observation[last], [[0, 1], [0, 0], [0, 1], [1, 0]])


def test_the_default_task_can_be_solved_and_has_prompts_of_unequal_difficulty():
    task = pg.TokenTask()
    starts = task.initial > 0
    assert np.all(pg.exact.optimal_values(task, gamma=1)[starts] == 1)
    by_chance = pg.exact.values(task, lambda params, obs: params, np.zeros(4), gamma=1)[starts]
    assert set(np.round(1 / by_chance)) == {16, 64}


def test_a_prompt_with_two_answers_looks_the_same_for_both():
    task = pg.TokenTask([(0,), (0,)], [(1,), (2,)])
    one, other = task.observation[task.initial > 0]
    np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompts": [(3,)]}, "the token 3"),
        ({"prompts": [1, 2]}, "token sequences"),
        ({"prompts": [(0, 0, 0)], "max_length": 2}, "longer than max_length"),
        ({"answers": [(0,)]}, "but 1 answers"),
        ({"max_length": 40}, "at most 200,000 states"),
        ({"weights": [1] * 5 + [-1]}, "not negative"),
        ({"reward": lambda prompt, answer: None}, "reward must be a number"),
    ],
)
def test_bad_input_is_refused_by_name(settings, message):
    with pytest.raises(pg.InputError, match=message):
        pg.TokenTask(**settings)
