"""Solving `x = b + rate * P x` and its transpose, for a substochastic P that may be large."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import LinearOperator, bicgstab, splu

from pg_jax._util.checks import InputError

TOO_RARE = (
    "Episodes end so rarely under this policy that float64 cannot tell it from never. "
    "Use gamma < 1, or give the MDP a horizon."
)
_RESIDUAL = 1e-14  # relative to the solution: some 50 roundings
_SMALL = 800  # states up to which dense factors cost less than iterating
_NARROW = 450  # bandwidth up to which sparse factors stay small, as on a grid of 450 x 450
_MAX_SWEEPS = 40_000  # enough for a rate of 0.999


class Resolvent:
    """`(I - rate * P)^-1` for P [S, S], dense or sparse. Factors are kept for further right-hand sides.

    Factoring is best on small or grid-like chains, but fills the memory on well-connected ones. Those mix
    fast, which suits a Krylov method. An iterated answer counts only once its residual has been checked.
    """

    def __init__(self, matrix: Any, rate: float) -> None:
        self.matrix, self.rate, self.size = matrix, rate, matrix.shape[0]
        self._stalled = False

    def solve(self, source: np.ndarray, transpose: bool = False) -> np.ndarray:
        """The solution for `source` [S] or [S, N]."""
        many_dense = source.ndim == 2 and not sparse.issparse(self.matrix)
        if many_dense or self._stalled or self._factors_are_cheap:
            return self._factored(source, transpose)
        if source.ndim == 2:
            return np.stack([self.solve(column, transpose) for column in source.T], axis=1)
        solution = self._iterate(self.matrix.T if transpose else self.matrix, source)
        self._stalled = solution is None
        return self._factored(source, transpose) if solution is None else solution

    @cached_property
    def _factors_are_cheap(self) -> bool:
        if self.size <= _SMALL or not sparse.issparse(self.matrix):
            return self.size <= _SMALL
        graph = sparse.csr_array(self.matrix + self.matrix.T + sparse.eye_array(self.size))
        place = np.argsort(csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True))
        width = place - np.minimum.reduceat(place[graph.indices], graph.indptr[:-1])
        return bool(np.mean(np.square(width, dtype=float)) <= _NARROW**2)

    @cached_property
    def _factored(self) -> Callable[[np.ndarray, bool], np.ndarray]:
        if sparse.issparse(self.matrix):
            system = sparse.csc_array(sparse.eye_array(self.size) - self.rate * self.matrix)
            try:
                # The system is diagonally dominant, and pivoting would only add fill.
                lu = splu(system, diag_pivot_thresh=0.0)
            except RuntimeError:
                raise InputError(TOO_RARE) from None
            return lambda source, transpose: lu.solve(source, "T" if transpose else "N")
        system = -self.rate * self.matrix
        system[np.diag_indices(self.size)] += 1
        *factors, singular = linalg.lapack.dgetrf(system.T, overwrite_a=True)
        if singular:
            raise InputError(TOO_RARE)
        return lambda source, transpose: linalg.lu_solve(
            factors, source, trans=int(not transpose), check_finite=False
        )

    def _iterate(self, matrix: Any, source: np.ndarray) -> np.ndarray | None:
        def apply(x: np.ndarray) -> np.ndarray:
            return x - self.rate * (matrix @ x)

        system = LinearOperator(matrix.shape, apply, dtype=np.float64)
        solution, residual = np.zeros(self.size), source
        # Dense factors cost only some 30 iterations, so there a slow start is not worth pursuing.
        iterations, progress = (150, 1.0) if sparse.issparse(matrix) else (15, 1e-6)
        for _ in range(5):
            # Rescaled, because the method's tests for breakdown are absolute.
            scale = np.abs(residual).max() or 1.0
            target = _RESIDUAL * np.abs(solution).max()
            with np.errstate(all="ignore"):
                change, _ = bicgstab(
                    system,
                    residual / scale,
                    rtol=_RESIDUAL,
                    atol=target / scale,
                    maxiter=iterations,
                )
                trial = solution + scale * change
                left = source - apply(trial)
            if not np.abs(left).max() < max(progress * scale, target):
                break
            solution, residual = trial, left
            if np.abs(residual).max() <= _RESIDUAL * np.abs(solution).max():
                return solution
        if not sparse.issparse(matrix) or self.rate > math.exp(math.log(_RESIDUAL) / _MAX_SWEEPS):
            return None
        # Long cycles defeat Krylov methods. Summing the series is slow, but sure, and needs no memory.
        for _ in range(_MAX_SWEEPS):
            solution = solution + residual
            residual = self.rate * (matrix @ residual)
            if np.abs(residual).max() <= _RESIDUAL * np.abs(solution).max():
                return solution
        return None
