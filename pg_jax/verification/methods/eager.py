"""An estimator that cannot be traced, called on one batch after another. Its gradient is still compiled."""

import hashlib
import threading
import time
from typing import Any

import jax
import numpy as np

from pg_jax._util.configured import Configured
from pg_jax._util.precision import float64
from pg_jax.batch import Batch
from pg_jax.estimators.eager import EagerBatch, on_arrays
from pg_jax.surrogate import Credit, WrongAnswer, is_eager, read_answer
from pg_jax.verification.methods.compiled import CompiledEstimator, Traits
from pg_jax.verification.methods.refusals import refusals
from pg_jax.verification.problems.world import World

# Batches that are each given twice, to see whether the answer is random.
_TRIED = 16
_TIMED = 256
# Outside code may keep state between its lines, as a rollout buffer does.
_ONE_AT_A_TIME = threading.RLock()


def runner_for(estimator: Configured) -> CompiledEstimator:
    """What runs `estimator` on many batches."""
    return EagerEstimator(estimator) if is_eager(estimator) else CompiledEstimator(estimator)


class EagerEstimator(CompiledEstimator):
    """Calls cost more than all else here, so none is made again with the same inputs.

    It notes which fields the calls on some batches have read. A critic or a target that changes none of
    those cannot change the answers either.
    """

    spare = 64

    def __init__(self, estimator: Configured) -> None:
        super().__init__(estimator)
        self._kept = threading.local()

    def credit(
        self, world: World, columns: Batch, members: np.ndarray, seed: int = 0, count: int | None = None
    ) -> Credit:
        wanted = members[:count]
        credit = self._credit(world, jax.tree.map(np.asarray, columns), wanted, seed)
        return jax.tree.map(lambda x: np.resize(x, (len(members), *x.shape[1:])), credit)

    def _credit(self, world: World, columns: Batch, members: np.ndarray, seed: int) -> Credit:
        if self.traits(world, columns).is_randomized:
            return self._answers(columns, members, seed, set())
        if getattr(self._kept, "world", None) is not world:
            self._kept.world, self._kept.answers = world, {}
        earlier = self._kept.answers.setdefault(_digest(members), [])
        for read, seen, credit in earlier:
            if _digest([getattr(columns, name) for name in read]) == seen:
                return credit
        # A shuffle may change nothing.
        distinct, places = np.unique(members, axis=0, return_inverse=True)
        fields: set[str] = set()
        credit = jax.tree.map(lambda x: x[places], self._answers(columns, distinct, seed, fields))
        if "key" in fields:
            raise WrongAnswer(
                f"{self.estimator.name} reads batch.key on a few batches only, so it was taken to draw no "
                "random numbers. Read batch.key in its first line."
            )
        read = sorted(fields | {"valid"})
        earlier[:] = [*earlier[-5:], (read, _digest([getattr(columns, name) for name in read]), credit)]
        return credit

    def traits(self, world: World, columns: Batch) -> Traits:
        shape = len(columns.reward), world.batch_size, world.group_size, tuple(columns.critic)
        if shape not in self._traits:
            columns = jax.tree.map(np.asarray, columns)
            members = np.random.default_rng(0).integers(
                columns.valid.shape[1], size=(_TRIED, world.batch_size)
            )
            read: set[str] = set()
            with refusals(self.estimator):
                once, again = (_digest(self._answers(columns, members, 0, read)) for _ in range(2))
            self._traits[shape] = Traits("", "key" in read or once != again, None)
        return self._traits[shape]

    def seconds(self, world: World, columns: Batch, members: np.ndarray) -> float:
        """The time for one call. The compiled gradient adds next to nothing."""
        columns, members = jax.tree.map(np.asarray, columns), members[:_TIMED]
        start = time.perf_counter()
        self._answers(columns, members, 0, set())
        return (time.perf_counter() - start) / len(members)

    def _answers(self, columns: Batch, members: np.ndarray, seed: int, read: set[str]) -> Credit:
        """With leaves [N, T, B, ...]. The names of the fields that were fetched are added to `read`."""
        keys = np.random.default_rng(seed).integers(2**32, size=(len(members), 2), dtype=np.uint32)

        def batch_at(index: int, read: set[str]) -> Batch:
            def pick(x: np.ndarray) -> np.ndarray:
                return x.take(members[index], axis=1) if x.ndim else x

            def fetch(name: str) -> Any:
                read.add(name)
                return keys[index] if name == "key" else on_arrays(pick, getattr(columns, name))

            return EagerBatch.fetching(fetch, columns.grouped_by)

        first, answers, shape = batch_at(0, set()), [], (len(columns.valid), members.shape[1])
        with _ONE_AT_A_TIME, float64():
            for index in range(len(members)):
                answer = self.estimator(batch_at(index, read))
                if type(answer) is not np.ndarray or answer.shape != shape:
                    answer = read_answer(self.estimator, answer, first)
                # Copied, since a function may hand out the same buffer every time.
                answers.append(on_arrays(lambda x: np.array(x, np.float64), answer))
        return _stacked(answers, np.asarray(columns.valid)[:, members].swapaxes(0, 1))


def _stacked(answers: list[Any], valid: np.ndarray) -> Credit:
    """Weights or `Credit`s as one that is 0 on padding. A part that only some have is 0 in the others."""

    def stack(*leaves: np.ndarray) -> Any:
        both = np.array(leaves)
        return np.where(np.expand_dims(valid, tuple(range(valid.ndim, both.ndim))), both, 0)

    if not any(isinstance(answer, Credit) for answer in answers):
        return Credit(stack(*answers))
    credits, parts = [answer if isinstance(answer, Credit) else Credit(answer) for answer in answers], {}
    for name in vars(credits[0]):
        given = [getattr(credit, name) for credit in credits]
        zero = jax.tree.map(np.zeros_like, next((part for part in given if part is not None), None))
        parts[name] = jax.tree.map(stack, *(zero if part is None else part for part in given))
    return Credit(**parts)


def _digest(tree: Any) -> bytes:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.digest()
