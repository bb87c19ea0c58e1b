"""Each command's arguments. Their docstrings are the help. Numbers stay text, so that 5e5 is a count."""

import dataclasses
from typing import Annotated, Any

from tyro.conf import Positional, UseAppendAction, arg

DESCRIPTION = """Verify policy-gradient estimators against the exact gradient, then sweep them over seeds.

Begin with `pg-jax compare`.

An estimator is a built-in's name, such as "gae(lam=0.5)", or file.py:function."""

Count = Annotated[str, arg(metavar="N", help_behavior_hint=lambda default: f"(default: {default})")]
Number = Annotated[str | None, arg(metavar="N", help_behavior_hint="")]
Name = Annotated[str | None, arg(metavar="NAME", help_behavior_hint="")]
Path = Annotated[str | None, arg(metavar="PATH", help_behavior_hint="")]
Pairs = UseAppendAction[Annotated[list[list[str]], arg(metavar="NAME=VALUE ...", help_behavior_hint="")]]
Axes = UseAppendAction[Annotated[list[list[str]], arg(metavar="NAME=A,B ...", help_behavior_hint="")]]


@dataclasses.dataclass(kw_only=True)
class Compare:
    """Print estimators' bias and variance against the exact gradient, train each on many seeds, and plot.

    Example: pg-jax compare baseline gae mine.py:my_estimator --env FrozenLake-misc"""

    estimators: Positional[Annotated[tuple[str, ...], arg(metavar="[ESTIMATOR ...]")]] = (
        "reward_to_go",
        "baseline",
        "leave_one_out",
        "batch_mean",
        "gae",
    )
    """Built-ins' names, or file.py:function."""
    env: Annotated[str, arg(metavar="NAME")] = "Catch-bsuite"
    """A gymnax environment, TokenTask, or file.py:name. With no exact gradient, variances are sampled."""
    algorithm: Annotated[str, arg(metavar="NAME")] = "reinforce"
    """What trains with each estimator: reinforce, grpo, a2c, ppo, trpo or impala."""
    seeds: Count = "64"
    """How many seeds, or which: 0-9 or 3,5,8."""
    steps: Number = None
    """Environment steps of each run. By default 20,000 on Catch, and else 100,000."""
    critic: Name = None
    """The critic of the table: exact (the default, if there is one), zero, wrong, fitted or file.py:name."""
    group_size: Number = None
    """Each run of this many episodes shares a start, in the table and in training."""
    objective: Name = None
    """What the table's bias is against, such as "kl_regularized(0.1)", "best_of(4)" or file.py:function."""
    set: Pairs = dataclasses.field(default_factory=list)
    """Settings on top of the preset, such as gamma=0.9, hidden=64x64 or env.gravity=9."""
    out: Path = None
    """The results folder. By default a folder in ./runs."""
    same_code: bool = False
    """Resume where pg_jax cannot confirm that your code is unchanged, as after an upgrade."""


@dataclasses.dataclass(kw_only=True)
class Verify:
    """Check an estimator's mean against the exact gradient.

    Exit status: 0 unbiased, 1 biased, 3 inconclusive, 2 a mistake in the input.

    Example: pg-jax verify mine.py:my_estimator --critic exact"""

    estimator: Positional[Annotated[str, arg(metavar="ESTIMATOR")]]
    """A built-in's name, or file.py:function."""
    env: Name = None
    """A gymnax environment, TokenTask, or file.py:name. By default a battery of awkward MDPs."""
    critic: Name = None
    """any (the default: all of the others), zero, exact, wrong, or your own as file.py:name."""
    time_limit: Name = None
    """terminal (the default), where the time limit is the end, or bootstrap."""
    gamma: Number = None
    """The discount. By default 0.99, or several in the battery."""
    batch_size: Number = None
    """Columns in a batch: episodes, or segments."""
    num_steps: Number = None
    """Check on segments of this many rows, which run on through resets."""
    group_size: Number = None
    """Check on groups of this many whole episodes, which share a start."""
    objective: Name = None
    """Such as "kl_regularized(0.1)", "entropy_regularized(0.1)", "best_of(4)" or file.py:function."""
    policy: Name = None
    """With --env: a network of your own, as file.py:name. By default a linear policy."""
    params: Name = None
    """With --env: the policy's parameters, as file.py:name. By default seeded random ones."""
    reference: Name = None
    """With --env: the reference policy's parameters, as file.py:name. By default seeded random ones."""
    behind: Annotated[str | None, arg(metavar="KL,KL", help_behavior_hint="")] = None
    """Also give the bias where the acting policy is these KLs behind. By default, only for a loss."""
    up_to_scale: bool = False
    """Only the direction counts, and the scale is reported."""
    budget: Number = None
    """How long the battery's random search is, as a multiple of the usual."""
    tolerance: Number = None
    """On the relative bias. By default 1e-6, or 0.05 where anything is sampled."""
    method: Name = None
    """enumeration, recursion or sampling. By default the first that fits."""
    episodes: Number = None
    """The most episodes that one case may sample."""
    off_policy: bool = False
    """Also check with episodes from another policy."""
    set: Pairs = dataclasses.field(default_factory=list)
    """The estimator's settings, such as lam=0.5."""
    json: bool = False
    """Print the report as JSON."""


@dataclasses.dataclass(kw_only=True)
class Training:
    algorithm: Positional[Annotated[str, arg(metavar="ALGORITHM")]]
    """reinforce, grpo, a2c, ppo, trpo, impala, dqn or q_learning. It starts from its preset."""
    env: Positional[Annotated[str, arg(metavar="ENV")]]
    """A gymnax environment such as CartPole-v1, TokenTask, or file.py:name."""
    steps: Count = "100_000"
    """Environment steps of a run, such as 5e5."""
    estimator: Name = None
    """A built-in's name, or file.py:function. By default the algorithm's own."""
    set: Pairs = dataclasses.field(default_factory=list)
    """Settings on top of the preset, such as learning_rate=3e-4, estimator.lam=0.9 or env.gravity=9."""
    eval_episodes: Count = "0"
    """Evaluate the likeliest action on this many episodes at each logging point."""
    eval_sampled: bool = False
    """Evaluate sampled actions instead."""
    log_points: Count = "50"
    """How many points of the curves are logged."""
    out: Path = None
    """The results folder. By default a folder in ./runs. The same command again resumes."""
    checkpoint_seconds: Count = "30"
    """The most training that a kill can lose."""
    same_code: bool = False
    """Resume where pg_jax cannot confirm that your code is unchanged, as after an upgrade."""


@dataclasses.dataclass(kw_only=True)
class Train(Training):
    """Train one seed, with checkpoints, and keep its curves and policy.

    Example: pg-jax train ppo CartPole-v1 --steps 2e5 --set learning_rate=3e-4"""

    seed: Count = "0"
    """All of the run's randomness comes from this number."""


@dataclasses.dataclass(kw_only=True)
class Sweep(Training):
    """Train every point of a grid on many seeds, on all cores or devices.

    Example: pg-jax sweep ppo CartPole-v1 --seeds 64 --grid learning_rate=3e-4,1e-3 estimator.lam=0.5,0.9"""

    seeds: Count = "16"
    """How many seeds, or which: 0-9 or 3,5,8. Asking for more later adds only those."""
    grid: Axes = dataclasses.field(default_factory=list)
    """Settings and their values. All combinations are run."""
    save_policies: bool = False
    """Keep each run's last policy."""
    chunk_size: Number = None
    """How many runs share one call. By default, what fits the cache or memory."""
    distributed: bool = False
    """Share the sweep among the hosts of a cluster that JAX detects, such as a SLURM job."""
    coordinator: Annotated[str | None, arg(metavar="HOST:PORT", help_behavior_hint="")] = None
    """Share the sweep among --hosts hosts, which meet at this address of host 0. Nothing is detected."""
    hosts: Number = None
    """With --coordinator: how many hosts there are."""
    host_index: Number = None
    """With --coordinator: which one this is, from 0."""


@dataclasses.dataclass(kw_only=True)
class Report:
    """Write a results folder as one self-contained HTML page, and print its final scores.

    Example: pg-jax report runs/lam --csv lam.csv"""

    folder: Positional[Annotated[str, arg(metavar="FOLDER")]]
    """The results folder of compare, train or sweep. It need not be finished."""
    out: Path = None
    """The page's file. By default report.html in the folder."""
    metric: Name = None
    """The score. By default eval_return, or else episode_return."""
    csv: Path = None
    """Also write every run's curves to this CSV file."""


COMMANDS: dict[str, Any] = {
    "compare": Compare,
    "verify": Verify,
    "train": Train,
    "sweep": Sweep,
    "report": Report,
}
