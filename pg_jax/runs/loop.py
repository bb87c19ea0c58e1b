"""The one training loop, as three programs that the host calls in turn: `init`, `advance` and `evaluate`.

`advance` runs a few logging intervals, whose lengths are arguments. So the budget and the number of
logging points change no program, and nothing that happens between calls can change training.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.keys import EVALUATION, PROBING, key_of
from pg_jax._util.precision import float32
from pg_jax._util.trees import where
from pg_jax._xla.compiling import for_loop
from pg_jax._xla.jaxprs import made_bytes, size_in_bytes
from pg_jax.algorithms.base import State
from pg_jax.runs.groups import Group, Structure
from pg_jax.runs.placement import Placement, cores, spec

# In one call of `advance`.
MOST_INTERVALS = 32

_SEED = jax.ShapeDtypeStruct((), np.uint32)
_SPANS = jax.ShapeDtypeStruct((MOST_INTERVALS, 3, 2), np.uint32)
_CACHED = 128


class Interval(NamedTuple):
    """The report of one run's interval. `means` [M] follows `Loop.metrics`; `steps` is `State.steps`."""

    means: Any
    steps: Any
    diverged: Any


def span(start: int, stop: int, total: int) -> np.ndarray:
    """An interval and the whole budget, in updates or for whole episodes in steps, as pairs of words."""
    return np.array([divmod(int(count), 2**32) for count in (start, stop, total)], np.uint32)


class Loop:
    """The loop of one run with a given structure. Making it traces the algorithm, which checks the input."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        leaves = list(structure.leaves)
        # Jitted, so that the algorithm's Python runs once, whatever is wrapped around it later.
        self.init, self.step = jax.jit(self._init), jax.jit(self._step)
        self.state = self.init.eval_shape(leaves, _SEED)
        step = self.step.trace(leaves, self.state, jax.ShapeDtypeStruct((), np.float32))
        self.metrics: list[str] = sorted(step.out_info[1])
        # A rough working set: the state, and a few arrays like the largest that an update makes. Padded
        # episodes keep many more of that size alive.
        arrays = 4 if structure.tree.unflatten(leaves)[0].steps_per_update() else 16
        largest = max(made_bytes(step.jaxpr.jaxpr))
        self.run_bytes = sum(map(size_in_bytes, jax.tree.leaves(self.state))) + arrays * largest

    def _init(self, leaves: list[Array], seed: Array) -> State:
        algorithm, env = self.structure.tree.unflatten(leaves)
        return _strongly_typed(algorithm.init(key_of(seed), env))

    def _step(self, leaves: list[Array], state: State, progress: Array) -> Any:
        algorithm, env = self.structure.tree.unflatten(leaves)
        return _strongly_typed(algorithm.step(state, env, progress))

    def advance(self, leaves: list[Array], state: State, spans: Array) -> tuple[State, Interval]:
        """The intervals `spans` [K, 3, 2], with a report [K, ...] of each. Rows of zeros only fill up.

        It is one loop, so that runs of whole episodes wait for each other only at its end.
        """
        algorithm, _ = self.structure.tree.unflatten(leaves)
        (start, _, total), stops = spans[0], spans[:, 1]

        def ahead(done: Array) -> Array:
            return (done[0] < stops[:, 0]) | ((done[0] == stops[:, 0]) & (done[1] < stops[:, 1]))

        def update(carry: tuple[Array, State, Array, Array]) -> tuple[Array, State, Array, Array]:
            done, state, sums, steps = carry
            state, metrics = self.step(leaves, state, _as_float(done) / _as_float(total))
            pairs = jnp.array([tuple(metrics[name]) for name in self.metrics], jnp.float32).reshape(-1, 2)
            is_current = jnp.arange(len(spans)) == jnp.argmax(ahead(done))
            sums, steps = where(is_current, sums + pairs, sums), where(ahead(done), state.steps[None], steps)
            return done.at[1].add(1) if counts_updates else state.steps, state, sums, steps

        counts_updates = algorithm.steps_per_update() is not None
        sums, steps = jnp.zeros((len(spans), len(self.metrics), 2)), jnp.tile(state.steps, (len(spans), 1))
        carry = start if counts_updates else state.steps, state, sums, steps
        _, state, sums, steps = jax.lax.while_loop(lambda carry: jnp.any(ahead(carry[0])), update, carry)
        means = jnp.where(sums[..., 1] > 0, sums[..., 0] / sums[..., 1], jnp.nan)
        params = jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, jax.tree.leaves(state.agent.params))])
        return state, Interval(means, steps, jnp.full(len(spans), ~jnp.all(jnp.isfinite(params))))

    def evaluate(self, episodes: int, greedy: bool, leaves: list[Array], state: State, seed: Array) -> Array:
        """The mean return of fresh episodes, which depend on the seed and the steps taken alone."""
        algorithm, env = self.structure.tree.unflatten(leaves)
        return algorithm.evaluate(state.agent, env, key_of(seed, EVALUATION, *state.steps), episodes, greedy)


@dataclasses.dataclass
class Program:
    """A function over a chunk of runs: traced when it is made, and compiled by `compile_all`."""

    traced: Any
    options: dict[str, Any]
    compiled: Any = None

    def __call__(self, *args: Any) -> Any:
        return self.compiled(*args)


@dataclasses.dataclass(frozen=True)
class Batching:
    """`size` runs in one call. A single run has no leading axis, since `vmap` over one only costs time.

    `one_core` is for a chunk that runs while others keep the remaining cores busy.
    """

    loop: Loop
    stacked: tuple[bool, ...]
    size: int
    placement: Placement
    one_core: bool

    @property
    def lead(self) -> tuple[int, ...]:
        return (self.size,) if self.size > 1 else ()

    def program(self, function: Callable[..., Any], *rest: tuple[Any, bool], donate: Any = ()) -> Program:
        """`function(leaves, *rest)` of one run, over the chunk. `rest` holds (shapes, one for each run?)."""
        shapes = (list(self.loop.structure.leaves), *(shape for shape, _ in rest))
        stacked = (list(self.stacked), *(each for _, each in rest))
        if self.lead:
            function = jax.vmap(function, jax.tree.map(lambda each: 0 if each else None, stacked))
        function, options = for_loop(function, self.placement.platform, self.one_core)
        if mesh := self.placement.mesh:
            # Each device then runs its own loops, and needs no word from the others on when to stop.
            specs = jax.tree.map(spec, stacked)
            function = jax.shard_map(
                function, mesh=mesh, in_specs=specs, out_specs=spec(True), check_vma=False
            )

        def chunked(each: bool, tree: Any) -> Any:
            lead, sharding = self.lead if each else (), self.placement.sharding(each)
            return jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(lead + x.shape, x.dtype, sharding=sharding), tree
            )

        jitted = jax.jit(function, donate_argnums=donate, out_shardings=self.placement.sharding(True))
        return Program(jitted.trace(*jax.tree.map(chunked, stacked, shapes)), options)


def loop_of(group: Group) -> Loop:
    """A group's loop. Unlike `jax.jit`, it is traced again once a helper of the user's has been redefined."""
    return _loop(group.structure, group.code)


@functools.lru_cache(_CACHED)
def _loop(structure: Structure, code: str) -> Loop:
    return Loop(structure)


@functools.lru_cache(_CACHED)
def training_programs(batching: Batching) -> tuple[Program, Program]:
    """`init(leaves, seeds)` and `advance(leaves, state, spans)`, which uses up the state that it is given."""
    loop = batching.loop
    advance = batching.program(loop.advance, (loop.state, True), (_SPANS, False), donate=1)
    return batching.program(loop.init, (_SEED, True)), advance


@functools.lru_cache(_CACHED)
def evaluation_program(batching: Batching, episodes: int, greedy: bool) -> Program:
    """`evaluate(leaves, state, seeds)`."""
    loop = batching.loop
    return batching.program(
        functools.partial(loop.evaluate, episodes, greedy), (loop.state, True), (_SEED, True)
    )


@functools.lru_cache(_CACHED)
def probing_program(batching: Batching, probe: Any, code: str) -> Program:
    """`measure(leaves, state, seeds, point)`. `code` changes once a helper of an estimator is edited."""
    loop = batching.loop

    def measure(leaves: list[Array], state: State, seed: Array, point: Array) -> Any:
        return probe.measure(*loop.structure.tree.unflatten(leaves), state, key_of(seed, PROBING, point))

    return batching.program(measure, (loop.state, True), (_SEED, True), (_SEED, False))


def compile_all(programs: Sequence[Program]) -> None:
    """Compiles those that are new, side by side. Lowering holds the interpreter, so it stays here."""

    def compile_one(program: Program, lowered: Any) -> None:
        with float32():
            program.compiled = lowered.compile(program.options)

    pool = ThreadPoolExecutor(cores())
    try:
        jobs = [pool.submit(compile_one, p, p.traced.lower()) for p in programs if p.compiled is None]
        for job in jobs:
            job.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _strongly_typed(tree: Any) -> Any:
    """A weak type in the state would turn strong in the loop, which would then be traced again."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)) if jax.typeof(x).weak_type else x, tree)


def _as_float(words: Array) -> Array:
    return jnp.float32(words[0]) * 2.0**32 + jnp.float32(words[1])
