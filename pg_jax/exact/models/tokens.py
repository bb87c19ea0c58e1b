"""`TokenTask`: prompts and answers, as in language-model training, small enough for an exact gradient."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax.exact.models import tables
from pg_jax.exact.models.mdp import TabularMDP

Tokens = tuple[int, ...]

_PROMPTS = (0,), (0, 1), (1, 2), (2, 1), (2, 0), (1, 1)
_MOST_STATES, _LONGEST = 200_000, 256


class TokenTask(TabularMDP):
    """An episode answers one prompt, a token at a step, and is paid once, for the whole answer.

    The tokens are 0 to `vocabulary - 1`, and the action `vocabulary` is the end token. An answer also ends
    after `max_length` actions. By default the answer that pays 1 is the prompt reversed, so that longer
    prompts are harder. An observation is one-hot, [longest prompt + max_length - 1, vocabulary]: the prompt
    and then the answer so far, each filled up with zeros.

    Args:
        prompts: Sequences of tokens.
        answers: The one that pays 1 for each prompt. A prompt may come twice, with different answers: the
            policy then cannot tell which is wanted, and the best of k differs from the best single try.
        reward: In place of `answers`, `reward(prompt, answer)` of two tuples, without the end token.
        weights: [prompts], how often each comes. Equal by default.

    Attributes:
        end_token: The number of that action.
    """

    def __init__(
        self,
        prompts: Sequence[Sequence[int]] = _PROMPTS,
        answers: Sequence[Sequence[int]] | None = None,
        *,
        reward: Callable[[Tokens, Tokens], float] | None = None,
        vocabulary: int = 3,
        max_length: int = 3,
        weights: Any = None,
    ) -> None:
        self.end_token = size = checks.count("vocabulary", vocabulary)
        limit, self.prompts = checks.count("max_length", max_length), _read("prompts", prompts, size)
        count = len(self.prompts)
        if limit > _LONGEST or count * sum(size**n for n in range(limit)) > _MOST_STATES:
            raise InputError(
                f"A TokenTask has answers of at most {_LONGEST} tokens, and at most {_MOST_STATES:,} states: "
                "one for each prompt and unfinished answer. Lower vocabulary or max_length."
            )
        pay = _payment(self.prompts, answers, reward, size, limit)
        share = np.ones(count) if weights is None else tables.array("weights", weights, (count,))
        if not (np.all(share >= 0) and 0 < share.sum() < np.inf):
            raise InputError("weights must be finite, not negative, and not all 0.")

        begun = [answer for n in range(limit) for answer in itertools.product(range(size), repeat=n)]
        number = {state: place for place, state in enumerate(itertools.product(range(count), begun))}
        end, width = len(number), max(map(len, self.prompts))
        shape = end + 1, max(width + limit - 1, 1), size
        tables.check_size("This task's observations", int(np.prod(shape)), "Lower vocabulary or max_length.")
        next_state, paid = np.full((end + 1, size + 1, 1), end), np.zeros((end + 1, size + 1))
        seen = np.zeros(shape, np.float32)
        for (index, answer), state in number.items():
            for place, token in (*enumerate(self.prompts[index]), *enumerate(answer, width)):
                seen[state, place, token] = 1
            paid[state, size] = pay(index, answer)
            for token in range(size):
                longer = (*answer, token)
                if len(longer) == limit:
                    paid[state, token] = pay(index, longer)
                else:
                    next_state[state, token] = number[index, longer]
        initial = np.zeros(end + 1)
        initial[: end : len(begun)] = share / share.sum()
        terminal = np.arange(end + 1) == end
        self._set_dynamics(
            "probability", *tables.from_lists(next_state, np.ones(next_state.shape), paid, terminal)
        )
        self._set_episodes(initial, seen, limit)

    def __repr__(self) -> str:
        return (
            f"TokenTask({len(self.prompts)} prompts, vocabulary={self.end_token}, max_length={self.horizon})"
        )


def _payment(
    prompts: list[Tokens], answers: Any, reward: Any, size: int, limit: int
) -> Callable[[int, Tokens], float]:
    """What an answer to the prompt of some number pays."""
    if reward is not None:
        if answers is not None or not callable(reward):
            raise InputError("Give TokenTask either answers or a function reward(prompt, answer).")

        def paid(index: int, answer: Tokens) -> float:
            given = reward(prompts[index], answer)
            return float(given) if isinstance(given, bool) else checks.number("An answer's reward", given)

        return paid
    wanted = [prompt[::-1] for prompt in prompts] if answers is None else _read("answers", answers, size)
    if len(wanted) != len(prompts):
        raise InputError(f"There are {len(prompts)} prompts, but {len(wanted)} answers.")
    if len(longest := max(wanted, key=len)) > limit:
        raise InputError(
            f"The answer {longest} is longer than max_length={limit}, so it could never be given."
        )
    return lambda index, answer: float(answer == wanted[index])


def _read(name: str, given: Any, size: int) -> list[Tokens]:
    try:
        found = [tuple(checks.count(f"A token of {name}", token, 0) for token in each) for each in given]
    except TypeError:
        found = []
    if not found:
        raise InputError(
            f"{name} must be a list of token sequences, such as [(0, 1), (2,)], not {given!r:.80}."
        )
    if (largest := max(itertools.chain(*found), default=0)) >= size:
        raise InputError(
            f"{name} hold the token {largest}, but with vocabulary={size} the last is {size - 1}."
        )
    return found
