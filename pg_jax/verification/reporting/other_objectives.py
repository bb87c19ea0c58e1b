"""What a biased estimator optimises: known objectives, fitted to its exact means in several cases.

A candidate is a term for the rewards, and at most one for the entropy or the KL. Their factors are free, and
may differ with the shape of the batch.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import binom, log_softmax

from pg_jax._util.checks import InputError
from pg_jax.exact.chain import Chain
from pg_jax.objectives import best_of
from pg_jax.verification.methods.bounds import norm
from pg_jax.verification.problems.tabular import TableWorld
from pg_jax.verification.reporting.case import Case
from pg_jax.verification.reporting.mistakes import can_predict

# A fit is sought at float64's precision, and only then at that of an estimator that rounds to float32.
_MATCHES = 1e-9, 1e-5
# The forms of a KL can be only 1% apart, so a term must be this many times the tolerance to be named.
_VISIBLE = 1e3
_ROUNDING = 1e-13
# What trainers add to the standard deviation that GRPO divides by.
_EPSILONS = 0.0, 1e-4, 1e-6
# A fit counts once it holds for this many more policies than it has factors.
_SPARE = 2
_MOST_K = 64
# A larger case is not run again only to confirm that its scale alone is wrong.
_CHEAP_ROWS = 2**20


class Term(NamedTuple):
    """Something with a gradient in the logits [S, A] of any world."""

    name: str
    of_logits: Callable[[TableWorld], np.ndarray]
    variant: tuple[float, ...] = ()


def optimized_by(cases: list[Case], fresh: Callable[[Case, int], list[Case]]) -> str | None:
    """The objective whose gradient is the mean in all of `cases` that can tell, in words; or None.

    `fresh(case, count)` gives cases like `case` at so many other policies.
    """
    usable = sorted(
        filter(_can_tell, cases), key=lambda case: (case.world.is_extra, -_table(case).num_columns)
    )
    if not any(case.verdict == "biased" for case in usable):
        return None
    binary = [case for case in usable if _table(case).has_binary_returns and _shares_a_start(case)]
    fresh = functools.cache(fresh)
    found = _search(usable, len(binary) == len(usable), fresh)
    if found is None and 0 < len(binary) < len(usable):
        found = _search(binary, True, fresh)
        return found and f"{found}, where every return is 0 or 1"
    return found or None


def _search(cases: list[Case], is_binary: bool, fresh: Callable[[Case, int], list[Case]]) -> str | None:
    """Empty where the mean is only a multiple of the return's gradient, as the report's scale says."""
    first = next((case for case in cases if case.verdict == "biased"), None)
    if first is None:
        return None
    of_rewards, penalties = list(_of_rewards(cases, is_binary)), list(_penalties(cases))
    candidates = [*zip(of_rewards), *itertools.product(of_rewards, penalties)]
    for match, terms in itertools.product(_MATCHES, candidates):
        fit = functools.partial(_factors, terms=terms, match=match)
        is_plain = terms == (_RETURN,) and first.world.objective is None
        with contextlib.suppress(InputError):  # Not every term exists in every world.
            if fit([first]) is None or (shapes := _by_shape(cases, fit)) is None:
                continue
            alike = max(shapes, key=lambda pair: len({case.world for case in pair[0]}))[0]
            missing = len(terms) + _SPARE - len({case.world for case in alike})
            if missing > 0 and is_plain and first.evidence.batches * first.evidence.steps > _CHEAP_ROWS:
                return ""
            more = fresh(alike[0], missing) if missing > 0 else []
            if len(more) >= missing and (factors := fit(alike + more)) is not None:
                if is_plain and factors.any():
                    return ""
                varies = any(not np.allclose(other, factors, rtol=1e-3) for _, other in shapes)
                return _in_words(terms, factors) + f" (factors at B = {alike[0].batch_size})" * varies
    return None


def _by_shape(
    cases: list[Case], fit: Callable[..., np.ndarray | None]
) -> list[tuple[list[Case], np.ndarray]] | None:
    shapes: dict[tuple[int, int], list[Case]] = {}
    for case in cases:
        shapes.setdefault((case.batch_size, _table(case).listed_rows), []).append(case)
    fitted = []
    for alike in shapes.values():
        if (factors := fit(alike)) is None:
            return None
        fitted.append((alike, factors))
    return fitted


def _factors(cases: list[Case], terms: tuple[Term, ...], match: float) -> np.ndarray | None:
    """One factor for each term, such that their sum is the mean in every case; or None."""
    # Rounding is in proportion to the estimates and the rewards, however small the mean is.
    sizes = [
        norm(c.evidence.mean) + (c.evidence.size + c.evidence.magnitude) * _ROUNDING / match or 1
        for c in cases
    ]
    design = np.array(
        [[_gradient(_table(c), term) / size for term in terms] for c, size in zip(cases, sizes)]
    )
    design, means = design.swapaxes(1, 2), np.array([c.evidence.mean / size for c, size in zip(cases, sizes)])
    lengths = np.linalg.norm(design, axis=(0, 1))
    if not np.all(np.isfinite(lengths) & (lengths > 0)):
        return None
    shares = np.linalg.lstsq((design / lengths).reshape(-1, len(terms)), means.ravel(), rcond=1e-9)[0]
    if np.linalg.norm(design @ (shares / lengths) - means, axis=1).max() > match:
        return None
    if len(terms) > 1 and match < abs(shares[1]) < _VISIBLE * match:
        return None
    return np.where(np.abs(shares) > match, shares / lengths, 0)


def _in_words(terms: tuple[Term, ...], factors: np.ndarray) -> str:
    words = ""
    for term, factor in zip(terms, factors):
        if factor:
            sign = (" less " if factor < 0 else " plus ") if words else "minus " * bool(factor < 0)
            words += sign + ("" if (size := f"{abs(factor):.4g}") == "1" else f"{size} times ") + term.name
    return words or "a constant: it is zero"


def _gradient(world: TableWorld, term: Term) -> np.ndarray:
    if (key := (Term, term.name, term.variant)) not in world.memo:
        world.memo[key] = world.pull_back(term.of_logits(world) * ~world.mdp.terminal[:, None])
    return world.memo[key]


def _can_tell(case: Case) -> bool:
    world = case.world
    if not can_predict(case) or case.method == "sampling" or world.collector.resets or world.cuts_episodes:
        return False
    return case.time_limit == "terminal" or not world.meets_limit


def _table(case: Case) -> TableWorld:
    assert isinstance(case.world, TableWorld)
    return case.world


def _shares_a_start(case: Case) -> bool:
    return bool(case.group_size) or np.count_nonzero(case.mdp.initial) == 1


def _of_rewards(cases: list[Case], is_binary: bool) -> Iterator[Term]:
    yield _RETURN
    if any(case.gamma < 1 for case in cases):
        yield Term("the undiscounted return", lambda world: world.evaluate(None, 1.0).logit_gradient)
    sizes = {case.group_size or case.batch_size for case in cases}
    if len(sizes) > 1 or not all(_shares_a_start(case) and case.method == "enumeration" for case in cases):
        return
    (size,) = sizes
    if is_binary:
        name = f"a function of each start's chance of success p that tends to 2 arcsin(sqrt p), at n = {size}"
        for variant in dict.fromkeys(
            (epsilon, size - bool(epsilon and ddof)) for epsilon in _EPSILONS for ddof in (0, 1)
        ):
            yield Term(
                name, functools.partial(_by_start, functools.partial(_slope_of_grpo, size, *variant)), variant
            )
        # With the group's mean as a baseline, the last term drops out.
        for last in (size, size - 1):
            slope = functools.partial(lambda p, last: np.sum((1 - p) ** np.arange(last)), last=last)
            yield Term(f"the sum of pass@k / k up to k = {last}", functools.partial(_by_start, slope))
    for k in range(2, min(size, _MOST_K) + 1):
        yield Term(f"best_of({k})" + f", which is pass@{k}" * is_binary, functools.partial(_best_of, k))


def _slope_of_grpo(size: int, epsilon: float, divisor: int, p: float) -> float:
    """A group with a share q of successes moves p by `q (1 - q) / spread`, in units of `p (1 - p)`."""
    wins = np.arange(1, size)
    squares = wins * (size - wins) / size
    moves = squares / size / (np.sqrt(squares / divisor) + epsilon)
    return float(np.sum(binom(size, wins) * moves * p ** (wins - 1) * (1 - p) ** (size - wins - 1)))


def _best_of(k: int, world: TableWorld) -> np.ndarray:
    return world.evaluate(best_of(k), world.gamma).logit_gradient


def _by_start(slope: Callable[[float], float], world: TableWorld) -> np.ndarray:
    """For the mean over starts of a function of each one's value, from that function's `slope`."""
    mdp, values = world.mdp, Chain(world.mdp, world.probs, world.gamma).values()
    slopes = np.array([slope(p) if start and 0 < p < 1 else 0 for start, p in zip(mdp.initial, values)])
    total = mdp.initial @ slopes
    if not total > 0:
        return np.zeros_like(world.probs)
    chain = Chain(mdp.replace(initial=mdp.initial * slopes / total), world.probs, world.gamma)
    return total * chain.logit_gradient(world.gamma)


def _penalties(cases: list[Case]) -> Iterator[Term]:
    frozen = "with the visits frozen"
    forms: dict[str, Callable[[TableWorld, float], np.ndarray]] = {
        "the KL(policy, reference) of whole episodes": lambda w, rate: _of_episodes(_log_ratio(w), w, rate),
        f"each state's KL(policy, reference), {frozen}": lambda w, rate: _of_states(_log_ratio(w), w, rate),
        f"each state's KL(reference, policy), the other way round, {frozen}": _reverse_of_states,
        "the KL(reference, policy) of whole episodes, the other way round": _reverse_of_episodes,
        "the entropy of whole episodes": lambda w, rate: _of_episodes(-_log_probs(w), w, rate),
        f"each state's entropy, {frozen}": lambda w, rate: _of_states(-_log_probs(w), w, rate),
    }
    for name, form in forms.items():
        yield Term(name, functools.partial(lambda world, form: form(world, world.gamma), form=form))
    for name, form in forms.items() if any(case.gamma < 1 for case in cases) else ():
        yield Term(
            f"{name}, undiscounted", functools.partial(lambda world, form: form(world, 1.0), form=form)
        )


def _log_probs(world: TableWorld) -> np.ndarray:
    return np.where(world.probs > 0, log_softmax(world.distributions.logits, axis=1), 0)


def _log_ratio(world: TableWorld) -> np.ndarray:
    return _log_probs(world) - np.where(world.probs > 0, world.reference_log_probs, 0)


def _of_episodes(paid: np.ndarray, world: TableWorld, rate: float) -> np.ndarray:
    """For the sum over an episode of `paid` [S, A]."""
    if not np.isfinite(paid).all():
        return np.full_like(paid, np.nan)
    return Chain(world.mdp.penalized(world.mdp.mean_reward - paid), world.probs, rate).logit_gradient(rate)


def _of_states(paid: np.ndarray, world: TableWorld, rate: float) -> np.ndarray:
    """For each state's mean of `paid` [S, A], with no regard to which states follow."""
    with np.errstate(invalid="ignore"):
        return (
            _visits(world, world.probs, rate) * world.probs * (paid - np.vecdot(world.probs, paid)[:, None])
        )


def _reverse_of_states(world: TableWorld, rate: float) -> np.ndarray:
    return _visits(world, world.probs, rate) * (world.probs - np.exp(world.reference_log_probs))


def _reverse_of_episodes(world: TableWorld, rate: float) -> np.ndarray:
    reference = np.exp(world.reference_log_probs)
    return _visits(world, reference, rate) * (world.probs - reference)


def _visits(world: TableWorld, probs: np.ndarray, rate: float) -> np.ndarray:
    return Chain(world.mdp, probs, rate).visits(rate)[:, None]


_RETURN = Term("the return", lambda world: world.evaluate(None, world.gamma).logit_gradient)
