"""Small MDPs to try things on."""

import numpy as np

from pg_jax._util.checks import count
from pg_jax.exact.models.mdp import TabularMDP


def short_corridor(horizon: int | None = None) -> TabularMDP:
    """Sutton and Barto's Example 13.1: three states that look alike, then the goal, at -1 a step.

    Action 0 is left and 1 is right, but the second state swaps them. Every observation is [1].
    """
    next_state = np.array([[0, 1], [2, 0], [1, 3], [3, 3]])
    return TabularMDP(
        transition=np.eye(4)[next_state],
        reward=-np.ones((4, 2)),
        initial=[1, 0, 0, 0],
        terminal=[False, False, False, True],
        observation=np.ones((4, 1)),
        horizon=horizon,
    )


def random_mdp(
    seed: int = 0,
    *,
    num_states: int = 5,
    num_actions: int = 3,
    num_outcomes: int | None = None,
    num_terminal: int = 0,
    num_features: int | None = None,
    horizon: int | None = None,
) -> TabularMDP:
    """An MDP with random transitions [num_states, num_actions, num_outcomes], and standard normal rewards.

    Args:
        num_outcomes: Next states of each action, drawn with replacement. By default all can follow.
        num_terminal: How many of the last states are terminal.
        num_features: Length of the normal observations. By default they are one-hot.
    """
    rng = np.random.default_rng(count("seed", seed, 0))
    num_states = count("num_states", num_states, count("num_terminal", num_terminal, 0) + 1)
    width = num_states if num_outcomes is None else count("num_outcomes", num_outcomes)
    shape = (num_states, count("num_actions", num_actions), width)
    terminal = np.arange(num_states) >= num_states - num_terminal
    initial = rng.exponential(size=num_states) * ~terminal
    return TabularMDP.from_outcomes(
        np.broadcast_to(np.arange(width), shape)
        if num_outcomes is None
        else rng.integers(num_states, size=shape),
        rng.dirichlet(np.ones(width), shape[:2]),
        rng.normal(size=shape),
        initial / initial.sum(),
        terminal,
        None if num_features is None else rng.normal(size=(num_states, count("num_features", num_features))),
        horizon,
    )
