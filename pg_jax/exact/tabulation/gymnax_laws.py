"""The laws of gymnax's finite environments, written from their constructor arguments and parameters."""

from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import Any

import numpy as np

from pg_jax._util.checks import InputError
from pg_jax.envs import Env
from pg_jax.exact.models.mdp import TabularMDP
from pg_jax.exact.tabulation.search import Law, Move


def _law(
    env: Env, starts: Iterable[Any], step: Callable[..., Iterable[Move]], observe: Callable[..., Any]
) -> Law:
    """A law over states that are tuples, from `step(action, *state)` and `observe(*state)`."""
    actions = range(env.num_actions or 0)
    return Law(
        starts,
        lambda states: ([list(step(action, *state)) for action in actions] for state in states),
        lambda state: np.asarray(observe(*state), np.float32),
        env.horizon,
    )


def _marks(shape: tuple[int, ...], *cells: tuple[int, int]) -> np.ndarray:
    image = np.zeros(shape)
    for cell in cells:
        image[cell] = 1
    return image


def frozen_lake(env: Env) -> TabularMDP:
    """Needs no search, and so keeps each tile's own number."""
    from gymnax.environments.misc.frozen_lake import GOAL, HOLE, START

    lake = env.env
    tiles = np.asarray(lake.desc).ravel()
    side = (1 - lake.success_rate) / 2
    turns, chances = ([-1, 0, 1], [side, lake.success_rate, side]) if lake.is_slippery else ([0], [1.0])
    direction = (np.arange(4)[:, None] + turns) % 4
    row, column = np.divmod(np.arange(tiles.size)[:, None, None], lake.ncol)
    row = np.clip(row + np.array([0, 1, 0, -1])[direction], 0, lake.nrow - 1)
    column = np.clip(column + np.array([-1, 0, 1, 0])[direction], 0, lake.ncol - 1)
    next_state = row * lake.ncol + column
    reward = np.select([tiles == GOAL, tiles == HOLE, tiles >= 0], list(np.asarray(lake.reward_schedule)))
    probability = np.broadcast_to(chances, next_state.shape)
    terminal = np.isin(tiles, (GOAL, HOLE))
    return TabularMDP.from_outcomes(
        next_state, probability, reward[next_state], tiles == START, terminal, horizon=env.horizon
    )


def four_rooms(env: Env) -> Law:
    """States are (position, goal)."""
    rooms, params = env.env, env.params
    is_open, directions = np.asarray(rooms.env_map), np.asarray(rooms.directions).tolist()
    cells = [tuple(cell) for cell in np.asarray(rooms.coords).tolist()]
    fixed_start, fixed_goal = (
        tuple(np.asarray(cell).tolist()) for cell in (rooms.pos_fixed, rooms.goal_fixed)
    )
    redrawn = float(np.clip(float(params.fail_prob) * 4 / 3, 0, 1))

    def starts() -> Iterator[tuple[Any, Any]]:
        for goal in (
            map(tuple, np.asarray(rooms.available_goals).tolist())
            if params.resample_goal_pos
            else [fixed_goal]
        ):
            drawn = [cells[-1] if cell == goal else cell for cell in cells[:-1]]
            yield from product(drawn if params.resample_init_pos else [fixed_start], [goal])

    def step(action: int, position: tuple[int, int], goal: tuple[int, int]) -> Iterator[Move]:
        for executed, (down, right) in enumerate(directions):
            cell = (position[0] + down, position[1] + right)
            cell = cell if is_open[cell] else position
            yield Move(
                redrawn / 4 + (1 - redrawn) * (executed == action), (cell, goal), cell == goal, cell == goal
            )

    def observe(position: tuple[int, int], goal: tuple[int, int]) -> Any:
        if rooms.use_visual_obs:
            return np.stack([~is_open, _marks(is_open.shape, position[::-1])], axis=2)
        return position + goal

    return _law(env, starts(), step, observe)


def catch(env: Env) -> Law:
    """States are (ball row, ball column, paddle column)."""
    rows, columns = env.env.rows, env.env.columns
    if rows < 2:
        raise InputError("with one row the ball never lands.")

    def step(action: int, row: int, ball: int, paddle: int) -> Iterator[Move]:
        paddle, lands = min(max(paddle + action - 1, 0), columns - 1), row + 2 == rows
        yield Move(1, (row + 1, ball, paddle), lands * (1 if paddle == ball else -1), lands)

    starts = [(0, ball, columns // 2) for ball in range(columns)]
    return _law(
        env, starts, step, lambda row, ball, paddle: _marks((rows, columns), (row, ball), (-1, paddle))
    )


def deep_sea(env: Env) -> Law:
    """States are (row, column)."""
    size, params = env.env.size, env.params
    if not params.deterministic:
        raise InputError("with deterministic=False its last reward has Gaussian noise, which no table holds.")
    rightward = np.asarray(env.env.action_mapping) if params.randomize_actions else np.ones((size, size))

    def step(action: int, row: int, column: int) -> Iterator[Move]:
        # A map drawn for each episode is hidden, and no cell is met twice: either action is a coin toss.
        right = 0.5 if params.sample_action_map else float(action == rightward[row, column])
        reward = (column == size - 1) - float(params.unscaled_move_cost) / size
        yield Move(right, (row + 1, min(column + 1, size - 1)), reward, row + 1 == size)
        yield Move(1 - right, (row + 1, max(column - 1, 0)), 0, row + 1 == size)

    return _law(env, [(0, 0)], step, lambda row, column: _marks((size + 1, size), (row, column))[:size])


def umbrella_chain(env: Env) -> Law:
    """States are (time, need, has, distractors)."""
    length, bits = int(env.params.chain_length), env.env.n_distractor
    if bits > 6:
        raise InputError(f"{bits} distractors give each action {2 ** (bits + 1):,} outcomes; 6 is the most.")
    noises = list(product((0, 1), repeat=bits))

    def step(action: int, time: int, need: int, has: int, _: tuple[int, ...]) -> Iterator[Move]:
        has, ends = action if time == 0 else has, time + 1 == length
        rewards = [1 if has == need else -1] if ends else [-1, 1]
        for reward, noise in product(rewards, noises):
            yield Move(1 / (len(rewards) * len(noises)), (time + 1, need, has, noise), reward, ends)

    def observe(time: int, need: int, has: int, noise: tuple[int, ...]) -> Any:
        return need, has, 1 - np.float32(time) / length, *noise

    return _law(env, product([0], (0, 1), (0, 1), noises), step, observe)


def memory_chain(env: Env) -> Law:
    """States are (time, context, query, last reward). The observation lags the state by a step."""
    length, bits = int(env.params.memory_length), env.env.num_bits

    def step(action: int, time: int, context: tuple[int, ...], query: int, _: int) -> Iterator[Move]:
        reward = (time == length) * (1 if action == context[query] else -1)
        yield Move(1, (time + 1, context, query, reward), reward, time == length)

    def observe(time: int, context: tuple[int, ...], query: int, _: int) -> Any:
        shown = max(time - 1, 0)
        hint = [(shown == 0) * (2 * bit - 1) for bit in context]
        return 1 - np.float32(shown) / length, query * (shown == length - 1), *hint

    starts = ((0, context, query, 0) for context in product((0, 1), repeat=bits) for query in range(bits))
    return _law(env, starts, step, observe)


def discounting_chain(env: Env) -> Law:
    """States are (time, first action). The time limit is the task's natural end."""
    chain, params = env.env, env.params
    length, due = int(params.max_steps_in_episode), np.asarray(params.reward_timestep)

    def step(action: int, time: int, context: int) -> Iterator[Move]:
        context = action if time == 0 else context
        prize = (
            float(params.optimal_return) if chain.mapping_seed in (context, context - chain.n_actions) else 1
        )
        yield Move(
            1, (time + 1, context), prize * (time + 1 == due.take(context, mode="clip")), time + 1 == length
        )

    return _law(env, [(0, -1)], step, lambda time, context: (context, np.float32(time) / length))


def simple_bandit(env: Env) -> Law:
    """The arms are shuffled out of sight before the one pull, so each pays any of the prizes."""
    prizes = np.linspace(0, 1, env.env.n_actions)
    return _law(
        env, [()], lambda action: (Move(1 / len(prizes), (), prize, True) for prize in prizes), lambda: [[1]]
    )


_LAWS: dict[str, Callable[[Env], Law | TabularMDP]] = {
    "FrozenLake": frozen_lake,
    "FourRooms": four_rooms,
    "Catch": catch,
    "DeepSea": deep_sea,
    "UmbrellaChain": umbrella_chain,
    "MemoryChain": memory_chain,
    "DiscountingChain": discounting_chain,
    "SimpleBandit": simple_bandit,
}


def known_law(env: Env) -> Law | TabularMDP | None:
    """The law of `env` if it is one of these, unwrapped and with its dynamics unchanged."""
    for kind in type(env.env).__mro__:
        if kind.__module__.startswith("gymnax.") and kind.__name__ in _LAWS:
            return None if overrides(env.env, kind) else _LAWS[kind.__name__](env)
    return None


def overrides(instance: Any, kind: type) -> list[str]:
    """The methods of `kind` that `instance`, or a subclass, replaces and that could change its dynamics."""
    owners = [instance, *(owner for owner in type(instance).__mro__ if owner not in kind.__mro__)]
    names = {name for owner in owners for name in vars(owner) if not name.startswith("__")} - {"render"}
    return sorted(name for name in names if callable(getattr(kind, name, None)))
