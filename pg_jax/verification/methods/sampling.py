"""Sampling: whole batches as replicates, each paired with `reward_to_go` on the same episodes."""

import functools
import itertools
import math

import numpy as np

from pg_jax._util.checks import InputError
from pg_jax._util.configured import configure
from pg_jax.estimators import importance_sampling, reward_to_go
from pg_jax.verification.methods import bounds
from pg_jax.verification.methods.bounds import Tally, norm
from pg_jax.verification.methods.compiled import CompiledEstimator
from pg_jax.verification.methods.job import Job, Options
from pg_jax.verification.problems.problem import World
from pg_jax.verification.reporting.case import Evidence


class Trial:
    """One job's running test. It grows from look to look until there is a verdict or the budget is spent."""

    def __init__(self, world: World, batch_size: int, job: Job, options: Options) -> None:
        self.job, self.options = job, options
        self.gradient = world.gradient(job.critic, job.time_limit)
        self.magnitude = world.magnitude(job.critic, job.time_limit)
        # What one episode that has not been seen could add to its batch's estimate.
        self.reach = 2 * self.magnitude * world.largest_score / batch_size
        self.own, self.reference, self.difference = Tally(), Tally(), Tally()
        self.most = options.most_batches(world.rows, batch_size, world.cost, job.share)
        self.size = min(max(self.most // 16, 256), self.most) if options.stop_early else self.most
        self.look, self.is_open = 0, True

    def add(self, estimates: np.ndarray, reference: np.ndarray) -> None:
        """Takes in the estimates [N, P] of as many batches as the budget allows."""
        room = self.most - self.own.count
        self.own.add(estimates[:room])
        self.reference.add(reference[:room])
        with np.errstate(invalid="ignore"):
            self.difference.add(estimates[:room] - reference[:room])
        if self.own.count < self.size:
            return
        found = self.evidence()
        self.is_open = self.own.count < self.most and found.verdict(self.options.tolerance) == "inconclusive"
        if self.is_open:
            wanted = 0.6 * found.tolerance(self.options.tolerance) * found.unit
            self.size = bounds.next_size(self.own.count, self.most, self.look, found.radius, wanted)
            self.look += 1

    def evidence(self) -> Evidence:
        level = self.options.level / 3  # one share for each of the three tallies
        reach = max(self.reach, self.reference.largest)
        mean, radius = self.own.mean, self.difference.radius(level, reach)
        gradient, gradient_radius = self.reference.mean, self.reference.radius(level, reach)
        if self.gradient is not None:
            # If even the reference misses the exact gradient, something rare has not been seen.
            miss = norm(gradient - self.gradient)
            gradient, direct = self.gradient, self.own.radius(level, self.reach)
            mean, radius = (gradient + self.difference.mean, radius) if radius < direct else (mean, direct)
            radius += 2 * miss if miss > gradient_radius else 0.0
        return Evidence(
            "sampling",
            mean,
            gradient,
            self.own.variance,
            self.magnitude,
            batches=self.own.count,
            radius=radius,
            gradient_radius=gradient_radius if self.gradient is None else None,
            variance_interval=self.own.variance_interval,
            reference_variance=self.reference.variance,
        )


def chunk_size(world: World, batch_size: int, options: Options) -> int:
    """How many batches are drawn at once."""
    most = options.most_batches(world.rows, batch_size, world.cost, share=1.0)
    return min(world.chunk(world.rows, batch_size), most)


def sample_batches(world: World, batch_size: int, jobs: list[Job], options: Options) -> list[Evidence]:
    """The evidence for each job. All see the same episodes, a chunk at a time."""
    sound = configure(importance_sampling if world.off_policy else reward_to_go)
    reference = CompiledEstimator(sound, world.function, discount_steps=True)
    trials = [Trial(world, batch_size, job, options) for job in jobs]
    for chunk in itertools.count():
        running = [trial for trial in trials if trial.is_open]
        if not running:
            break
        drawn = world.draw(options.seed_for(chunk, 0), chunk_size(world, batch_size, options), batch_size)
        complete = functools.lru_cache(maxsize=1)(functools.partial(world.episodes, drawn))
        references: dict[str | None, np.ndarray] = {}
        for trial in running:
            program, critic, time_limit, _ = trial.job
            arguments = complete(critic, time_limit), world.params, world.gamma
            tail = critic if time_limit == "bootstrap" else None  # all that the reference reads of a critic
            if tail not in references:
                references[tail] = reference(*arguments)
                _require_finite(references[tail], world)
            trial.add(program(*arguments, options.seed_for(chunk, 1)), references[tail])
    return [trial.evidence() for trial in trials]


def _require_finite(reference: np.ndarray, world: World) -> None:
    if not math.isfinite(reference.sum()):
        raise InputError(
            f"Even reward_to_go is not finite on {world.name}, so no estimator can be judged there. Look for "
            "NaN or inf in the environment's rewards and in the policy's gradient."
        )
