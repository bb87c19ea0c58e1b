"""Sampling: whole batches as replicates, each paired with `reward_to_go` on the same episodes."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import numpy as np

from pg_jax._util.checks import InputError
from pg_jax._util.configured import configure
from pg_jax._util.precision import float64
from pg_jax._xla.compiling import jit
from pg_jax.estimators import importance_sampling, reward_to_go
from pg_jax.objectives.regularized import penalized
from pg_jax.types import StepObjective
from pg_jax.verification.methods import bounds
from pg_jax.verification.methods.bounds import Tally, norm
from pg_jax.verification.methods.compiled import CompiledEstimator, side_by_side
from pg_jax.verification.methods.evidence import Evidence, evidence_in
from pg_jax.verification.methods.job import Job, Options
from pg_jax.verification.problems.world import World


class Trial:
    """One job's running test. It grows from look to look until there is a verdict or the budget is spent."""

    def __init__(self, world: World, job: Job, options: Options) -> None:
        self.world, self.job, self.options, batch_size = world, job, options, world.batch_size
        self.has_target = bool(world.targets(job.critic, job.time_limit))
        is_known = not world.truncates_gradient
        self.reference_mean = world.reference_mean(job.critic, job.time_limit) if is_known else None
        # With no exact target, the reference has to stand for it.
        self.standing_for_target = world.reference_critic(job.critic, job.time_limit)
        self.reference_critic = job.critic if self.has_target else self.standing_for_target or job.critic
        self.magnitude = world.magnitude(job.critic, job.time_limit)
        # What one column or group that has not been seen could add to its batch's estimate.
        self.reach = 2 * self.magnitude * world.largest_score * (world.group_size or 1) / batch_size
        self.own, self.reference, self.difference = Tally(), Tally(), Tally()
        self.most = options.most_batches(world.rows, batch_size, world.cost, job.share)
        self.size = min(max(self.most // 16, 256), self.most) if options.stop_early else self.most
        self.look, self.is_open, self.multiple = 0, True, 1.0

    def add(self, estimates: np.ndarray, reference: np.ndarray) -> None:
        """Takes in the estimates [N, P] of as many batches as the budget allows."""
        room = self.most - self.own.count
        if self.options.up_to_scale and not self.own.count:
            # The multiple of the reference that cancels most of the noise.
            self.multiple = float(np.nan_to_num(np.vdot(estimates, reference) / (norm(reference) ** 2 or 1)))
        self.own.add(estimates[:room])
        self.reference.add(reference[:room])
        with np.errstate(invalid="ignore"):
            self.difference.add(estimates[:room] - self.multiple * reference[:room])
        if self.own.count < self.size:
            return
        found = self.evidence()
        # A match with a stand-in for the target decides nothing, however long it is sampled.
        found = dataclasses.replace(found, misses_target=False)
        self.is_open = self.own.count < self.most and found.verdict(self.options.tolerance) == "inconclusive"
        if self.is_open:
            wanted = 0.6 * found.tolerance(self.options.tolerance) * found.unit
            self.size = bounds.next_size(self.own.count, self.most, self.look, found.radius, wanted)
            self.look += 1

    def evidence(self) -> Evidence:
        level = self.options.level / 3  # one share for each of the three tallies
        reach = max(self.reach, self.reference.largest)
        mean, paired = self.own.mean, self.difference.radius(level, abs(self.multiple) * reach)
        doubt, variance = self.reference.radius(level, reach), self.own.variance
        if self.has_target:
            radius = self.own.radius(level, abs(self.multiple) * self.reach)
            if self.reference_mean is not None:
                if paired < radius:
                    mean, radius = self.multiple * self.reference_mean + self.difference.mean, paired
                # If even the reference misses its exact mean, something rare has not been seen.
                miss = norm(self.reference.mean - self.reference_mean)
                radius += 2 * abs(self.multiple) * miss if miss > doubt else 0.0
            found = evidence_in(self.world, self.job, self.options, "sampling", mean, variance)
        else:
            found = Evidence(
                "sampling",
                mean,
                self.reference.mean,
                variance,
                self.magnitude,
                gradient_radius=doubt,
                up_to_scale=self.options.up_to_scale,
                misses_target=self.standing_for_target is None,
            )
            radius = paired + (abs((found.scale or 0) - self.multiple) * doubt if found.up_to_scale else 0)
        return dataclasses.replace(
            found,
            batches=self.own.count,
            radius=radius,
            variance_interval=self.own.variance_interval,
            reference_variance=self.reference.variance,
        )


def chunk_of(world: World, options: Options) -> np.ndarray:
    """The members [N, B] of the batches that are drawn at once."""
    most = options.most_batches(world.rows, world.batch_size, world.cost, share=1.0)
    return side_by_side(min(world.chunk(world.rows), most), world.batch_size)


def sample_batches(world: World, jobs: list[Job], options: Options) -> list[Evidence]:
    """The evidence for each job. All see the same columns, a chunk at a time."""
    sound = configure(importance_sampling if world.off_policy else reward_to_go)
    # The penalty of an objective is no part of the batch's rewards.
    paid = _penalized if isinstance(world.objective, StepObjective) else lambda columns, _: columns
    reference, members = CompiledEstimator(sound, with_bonus=False), chunk_of(world, options)
    trials = [Trial(world, job, options) for job in jobs]
    for chunk in itertools.count():
        running = [trial for trial in trials if trial.is_open]
        if not running:
            break
        drawn = world.draw(options.seed_for(chunk, 0), members.size)
        complete = functools.lru_cache(maxsize=2)(functools.partial(world.batch, drawn))
        references: dict[Any, np.ndarray] = {}
        for trial in running:
            compiled, critic, time_limit, _ = trial.job
            estimates = compiled(world, complete(critic, time_limit), members, options.seed_for(chunk, 1))
            # All that the reference reads of a critic is its value where a return is cut.
            is_cut = time_limit == "bootstrap" or world.collector.resets
            tail = (trial.reference_critic, time_limit) if is_cut else None
            if tail not in references:
                columns = complete(trial.reference_critic, time_limit)
                if not world.use.discount_steps:
                    columns = columns.replace(step_weight=world.gamma ** np.asarray(columns.time, np.float64))
                with float64():
                    columns = paid(columns, world.objective)
                references[tail] = reference(world, columns, members)
                _require_finite(references[tail], world)
            trial.add(estimates, references[tail])
    return [trial.evidence() for trial in trials]


_penalized = jit(penalized)


def _require_finite(reference: np.ndarray, world: World) -> None:
    if not math.isfinite(reference.sum()):
        raise InputError(
            f"Even reward_to_go is not finite on {world.name}, so no estimator can be judged there. Look for "
            "NaN or inf in the environment's rewards and in the policy's gradient."
        )
