"""Prints the tables of docs/audit.md: `python experiments/audit/run.py [rlax] [rejax] [sb3] [trl]`.

Every biased verdict is confirmed on its smallest failing case by independent.py, or the run fails.
"""

import argparse
import importlib
from importlib.metadata import version

import independent
import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import pg_jax as pg

PACKAGES = {"rlax": "rlax", "rejax": "rejax", "sb3": "stable-baselines3", "trl": "trl"}
# The project's default for an exact verdict, which leaves room for a library's float32.
TOLERANCE = 1e-6


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(np.float64)


def percent(share):
    return f"{float(f'{100 * share:.3g}'):g}%"


def problem_of(case):
    """The case as NumPy tables."""

    def log_probs(params):
        with jax.enable_x64():
            params = ravel_pytree(case.params)[1](params)
            logits = jax.vmap(lambda obs: case.policy(params, obs).logits)(np.float64(case.mdp.observation))
            return np.asarray(jax.nn.log_softmax(logits))

    acting = case.behaviour if case.off_policy else case.params
    policies = map(flat, (case.params, acting, case.reference))
    return independent.Problem(case, log_probs, *policies)


def confirm(check, case):
    """The bias on `case` in words, once an independent calculation has found the same two vectors."""
    assert check.calculation, f"{check.name} is biased on {case}, and has no calculation to confirm it."
    problem, objective = problem_of(case), check.question.get("objective")
    mean, gradient = problem.mean(check.calculation), problem.gradient(objective.weight if objective else 0)
    norm = np.linalg.norm
    for ours, reported in (mean, flat(case.mean)), (gradient, flat(case.gradient)):
        assert norm(ours - reported) < TOLERANCE * norm(reported), (check.name, case, ours, reported)
    if check.question.get("up_to_scale"):
        angle = np.arccos(np.clip(mean @ gradient / norm(mean) / norm(gradient), -1, 1))
        assert angle > 10 * TOLERANCE, (check.name, case, angle)
        return f"{np.degrees(angle):.3g}°"
    bias = norm(mean - gradient) / norm(gradient)
    assert bias > 10 * TOLERANCE, (check.name, case, bias)
    return percent(bias)


def row(check):
    report, asked = pg.verify(check.estimator, **check.question), check.question
    target = [report.worst.objective]
    target += ["bootstrapped at the limit"] * (asked.get("time_limit") == "bootstrap")
    target += ["exact critic"] * (asked.get("critic") == "exact") + ["gamma = 1"] * (asked.get("gamma") == 1)
    target += ["off-policy"] * asked.get("off_policy", False) + ["segments"] * ("num_steps" in asked)
    verdict, sizes = report.verdict, ["", ""]
    if verdict == "biased":
        angle = max(case.angle or 0 for case in report.cases if case.verdict == "biased")
        worst = f"{angle:.3g}°" if asked.get("up_to_scale") else percent(report.relative_bias)
        verdict, sizes = "**biased**", [confirm(check, report.smallest_failing_case), worst]
    elif asked.get("up_to_scale"):
        verdict += " up to scale"
    if report.conditions:
        verdict += f", but not where {' or '.join(report.conditions)}"
    return f"| {' | '.join([check.name, ', '.join(target), verdict, *sizes])} |", report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", help=f"any of {', '.join(PACKAGES)}; by default all")
    parser.add_argument("--reports", action="store_true", help="print each full report after its row")
    args = parser.parse_args()
    if unknown := set(args.libraries) - PACKAGES.keys():
        parser.error(f"{min(unknown)} is none of {', '.join(PACKAGES)}")
    for library in args.libraries or PACKAGES:
        print(f"\n## {PACKAGES[library]} {version(PACKAGES[library])}\n")
        print("| Function | Objective | Verdict | Smallest | Worst |\n|---|---|---|---|---|")
        for check in importlib.import_module(f"of_{library}").CHECKS:
            line, report = row(check)
            print(f"{line}\n{report}\n" if args.reports else line, flush=True)


if __name__ == "__main__":
    main()
