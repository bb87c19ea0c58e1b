"""The loop's functions as programs over a chunk of runs: traced first, then compiled side by side."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax import Array

from pg_jax._util.keys import PROBING, key_of
from pg_jax._util.precision import float32
from pg_jax._xla.compiling import for_loop
from pg_jax._xla.tracing import keyed_on
from pg_jax.algorithms.base import State
from pg_jax.limits import check_memory
from pg_jax.runs.loop import CACHED, SEED, Loop, stretch
from pg_jax.runs.placement import Placement, cores, spec

SMALLER = "Lower chunk_size, num_envs, num_steps, the time limit, the network's size or buffer_size."


@dataclasses.dataclass
class Program:
    """A function over a chunk of runs: traced when it is made, and compiled by `compile_all`."""

    traced: Any
    options: dict[str, Any]
    device: Any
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

    def program(
        self, function: Callable[..., Any], *rest: tuple[Any, bool], code: str = "", donate: Any = ()
    ) -> Program:
        """`function(leaves, *rest)` of one run, over the chunk. `rest` holds (shapes, one for each run?).

        `code` is the fingerprint of what `function` runs beside the loop's parts.
        """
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
        with keyed_on(self.loop.key, code):
            traced = jitted.trace(*jax.tree.map(chunked, stacked, shapes))
        return Program(traced, options, self.placement.devices[0])


@functools.lru_cache(CACHED)
def training_programs(batching: Batching) -> tuple[Program, Program]:
    """`init(leaves, seeds)` and `advance(leaves, state, sums, stretch)`, which uses up the state."""
    loop = batching.loop
    arguments = (loop.state, True), (loop.sums, True), (stretch(0, 0, [], 0), False)
    advance = batching.program(loop.advance, *arguments, donate=1)
    return batching.program(loop.init, (SEED, True)), advance


@functools.lru_cache(CACHED)
def evaluation_program(batching: Batching, episodes: int, greedy: bool, code: str) -> Program:
    """`evaluate(leaves, state, seeds)`."""
    loop = batching.loop
    evaluate = functools.partial(loop.evaluate, episodes, greedy)
    return batching.program(evaluate, (loop.state, True), (SEED, True), code=code)


@functools.lru_cache(CACHED)
def probing_program(batching: Batching, probe: Any, code: str) -> Program:
    """`measure(leaves, state, seeds, point)`."""
    loop = batching.loop

    def measure(leaves: list[Array], state: State, seed: Array, point: Array) -> Any:
        algorithm, env = loop.structure.tree.unflatten(leaves)
        state = probe.with_reference(algorithm, env, state, key_of(seed))
        return probe.measure(algorithm, env, state, key_of(seed, PROBING, point))

    return batching.program(measure, (loop.state, True), (SEED, True), (SEED, False), code=code)


def compile_all(programs: Sequence[Program]) -> None:
    """Compiles those that are new, side by side. Lowering holds the interpreter, so it stays here."""

    def compile_one(program: Program, lowered: Any) -> None:
        with float32():
            compiled = lowered.compile(program.options)
        if use := compiled.memory_analysis():
            needed = use.temp_size_in_bytes + max(use.argument_size_in_bytes, use.output_size_in_bytes)
            check_memory("One chunk of runs", needed, program.device, SMALLER)
        program.compiled = compiled

    pool = ThreadPoolExecutor(cores())
    try:
        jobs = [pool.submit(compile_one, p, p.traced.lower()) for p in programs if p.compiled is None]
        for job in jobs:
            job.result()
    finally:
        # Ctrl-C does not wait for XLA.
        pool.shutdown(wait=False, cancel_futures=True)
