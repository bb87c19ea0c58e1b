"""The one training loop of a run, as three functions: `init`, `advance` and `evaluate`.

`advance` runs a stretch of updates, whose ends are arguments. So the budget and the number of logging points
change no program, and neither where the host stops nor what it does between calls can change a result.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.keys import EVALUATION, key_of
from pg_jax._util.trees import where
from pg_jax._xla.compiling import in_the_loop
from pg_jax._xla.hashing import program_hash
from pg_jax._xla.jaxprs import made_bytes, size_in_bytes
from pg_jax._xla.tracing import keyed_on, new_key, same_code
from pg_jax.algorithms.base import State
from pg_jax.batch import Batch
from pg_jax.fingerprints import env_code
from pg_jax.limits import check_parameters
from pg_jax.runs.planning.groups import Structure
from pg_jax.storage.parts import batch_of, own_parts, training_codes

# In one call of `advance`.
MOST_INTERVALS = 32
CACHED = 128
SEED = jax.ShapeDtypeStruct((), np.uint32)


class Stretch(NamedTuple):
    """What one call runs. Counts are updates, or for whole episodes steps, as pairs of words.

    Attributes:
        start, total: [2], what is done so far, and the run's budget.
        stops: [K, 2], the ends of the next logging intervals, or of the call if that comes first.
        complete: How many of those intervals the call finishes.
    """

    start: Any
    total: Any
    stops: Any
    complete: Any


class Interval(NamedTuple):
    """The report of one run's interval. `means` [M] follows `Loop.metrics`; `steps` is `State.steps`."""

    means: Any
    steps: Any
    diverged: Any


def stretch(start: int, stop: int, ends: list[int], total: int) -> Stretch:
    """From `start` to `stop`. `ends` are those of the next intervals, and the last is not before `stop`."""
    stops = [min(end, stop) for end in ends] + [stop] * (MOST_INTERVALS - len(ends))
    words = np.array([divmod(count, 2**32) for count in (start, total, *stops)], np.uint32)
    return Stretch(words[0], words[1], words[2:], np.int32(sum(end <= stop for end in ends)))


class Loop:
    """The loop of one run with a given structure. Making it traces the algorithm, which checks the input.

    Attributes:
        key: For `keyed_on`, around whatever traces this loop's code.
        codes: The fingerprint of each part of the user's, as it was traced.
        state, sums: The shapes of a run's state, and of its metrics' sums over an interval so far.
    """

    @same_code()
    def __init__(self, structure: Structure) -> None:
        self.structure, leaves = structure, list(structure.leaves)
        self.algorithm, self.env = structure.tree.unflatten(leaves)
        self.key = new_key() if own_parts(self.algorithm) else env_code(self.env)
        # Jitted, so that the algorithm's Python runs once, whatever is wrapped around it later.
        self.init, self.step = jax.jit(self._init), jax.jit(self._step)
        with keyed_on(self.key):
            init = self.init.trace(leaves, SEED)
            self.state = self.init.eval_shape(leaves, SEED)
            check_parameters(sum(leaf.size for leaf in jax.tree.leaves(self.state.agent.params)))
            step = self.step.trace(leaves, self.state, jax.ShapeDtypeStruct((), np.float32))
        self.programs = init.jaxpr, step.jaxpr
        self.metrics: list[str] = sorted(step.out_info[1])
        self.sums = jax.ShapeDtypeStruct((2, len(self.metrics), 2), np.float32)
        held, largest = (
            sum(map(size_in_bytes, jax.tree.leaves(self.state))),
            max(made_bytes(step.jaxpr.jaxpr)),
        )
        self.least_bytes = max(held, largest)
        # A rough working set: the state, and a few arrays like the largest that an update makes. Padded
        # episodes keep many more of that size alive.
        self.run_bytes = held + (4 if self.algorithm.steps_per_update() else 16) * largest
        self.codes = self._codes()

    def is_current(self) -> bool:
        """Whether the user's code still traces as it did."""
        try:
            return self._codes() == self.codes
        except Exception:  # it no longer fits these shapes; a new loop shows any real mistake
            return False

    @functools.cached_property
    def whole_code(self) -> str:
        """The fingerprint of `init` and of a whole update."""
        return "".join(map(program_hash, self.programs))

    @functools.cached_property
    def batch(self) -> Batch:
        """The shapes of an update's batch."""
        with keyed_on(self.key):
            return jax.eval_shape(batch_of, self.algorithm, self.env, self.state)

    def _codes(self) -> dict[str, str]:
        return training_codes(self.algorithm, self.env, self.state, lambda: self.batch)

    def _init(self, leaves: list[Array], seed: Array) -> State:
        algorithm, env = self.structure.tree.unflatten(leaves)
        return _strongly_typed(algorithm.init(key_of(seed), env))

    @in_the_loop()
    def _step(self, leaves: list[Array], state: State, progress: Array) -> Any:
        algorithm, env = self.structure.tree.unflatten(leaves)
        return _strongly_typed(algorithm.step(state, env, progress))

    def advance(
        self, leaves: list[Array], state: State, sums: Array, part: Stretch
    ) -> tuple[State, Array, Interval]:
        """The state and the open interval's `sums` after `part`, and a report [K, ...] of each interval.

        It is one loop, so that runs of whole episodes wait for each other only at its end.
        """
        stops, counts_updates = part.stops, self.algorithm.steps_per_update() is not None

        def ahead(done: Array) -> Array:
            return (done[0] < stops[:, 0]) | ((done[0] == stops[:, 0]) & (done[1] < stops[:, 1]))

        def update(carry: Any) -> Any:
            done, state, before, sums, totals, steps = carry
            state, metrics = self.step(leaves, state, _as_float(done) / _as_float(part.total))
            pairs = jnp.array([tuple(metrics[name]) for name in self.metrics], jnp.float32).reshape(-1, 2)
            interval = jnp.argmax(ahead(done))
            sums = _added(jnp.where(interval == before, sums, 0), pairs)
            totals = where(jnp.arange(len(stops)) == interval, sums[:1], totals)
            steps = where(ahead(done), state.steps[None], steps)
            return done.at[1].add(1) if counts_updates else state.steps, state, interval, sums, totals, steps

        totals = jnp.zeros((len(stops), *sums.shape[1:])).at[0].set(sums[0])
        done, steps = part.start if counts_updates else state.steps, jnp.tile(state.steps, (len(stops), 1))
        _, state, last, sums, totals, steps = jax.lax.while_loop(
            lambda carry: jnp.any(ahead(carry[0])), update, (done, state, jnp.int32(0), sums, totals, steps)
        )
        means = jnp.where(totals[..., 1] > 0, totals[..., 0] / totals[..., 1], jnp.nan)
        params = jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, jax.tree.leaves(state.agent.params))])
        report = Interval(means, steps, jnp.full(len(stops), ~jnp.all(jnp.isfinite(params))))
        return state, jnp.where(last == part.complete, sums, 0), report

    def evaluate(self, episodes: int, greedy: bool, leaves: list[Array], state: State, seed: Array) -> Array:
        """The mean return of fresh episodes, which depend on the seed and the steps taken alone."""
        algorithm, env = self.structure.tree.unflatten(leaves)
        return algorithm.evaluate(state.agent, env, key_of(seed, EVALUATION, *state.steps), episodes, greedy)


def loop_of(structure: Structure) -> Loop:
    """The last loop of this structure, unless the user's code has changed since it was traced."""
    kept = _kept(structure)
    if not kept or not kept[0].is_current():
        kept[:] = [Loop(structure)]
    return kept[0]


@functools.lru_cache(CACHED)
def _kept(structure: Structure) -> list[Loop]:
    return []


def _added(sums: Array, terms: Array) -> Array:
    """Kahan's summation: `sums` [2, ...] holds a total, and what rounding has added to it."""
    terms = terms - sums[1]
    total = sums[0] + terms
    return jnp.stack([total, jnp.where(jnp.isfinite(total), (total - sums[0]) - terms, 0)])


def _strongly_typed(tree: Any) -> Any:
    """A weak type in the state would turn strong in the loop, which would then be traced again."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)) if jax.typeof(x).weak_type else x, tree)


def _as_float(words: Array) -> Array:
    return jnp.float32(words[0]) * 2.0**32 + jnp.float32(words[1])
