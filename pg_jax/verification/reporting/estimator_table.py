"""`Comparison`: the table that `compare` returns."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from pg_jax._util import checks
from pg_jax.verification.reporting import formatting
from pg_jax.verification.reporting.case import plain
from pg_jax.verification.reporting.formatting import percent, with_margin
from pg_jax.verification.staleness import Behind

Range = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Row:
    """One estimator's figures. An interval is None where its figure is exact.

    Attributes:
        method: "enumeration", "recursion" or "sampling", for the variance.
        relative_bias: `‖mean - gradient‖ / ‖gradient‖`, or None with no exact gradient.
        variance: The trace of the covariance of one batch's estimate.
        mse: `E ‖estimate - gradient‖²`, or None with no exact gradient.
        seconds: For one batch's estimate, in float64 and among many under `vmap`.
        batches: How many were listed or sampled.
        bias_method: That of the bias: `method`, or "formula" where a built-in's mean is known.
        behind: The bias as the acting policy falls behind.
    """

    estimator: str
    method: str
    relative_bias: float | None
    bias_interval: Range | None
    variance: float
    variance_interval: Range | None
    mse: float | None
    mse_interval: Range | None
    seconds: float
    batches: int
    bias_method: str
    behind: tuple[Behind, ...] = ()

    @property
    def methods(self) -> str:
        """Both methods in words."""
        return (
            self.method if self.bias_method == self.method else f"{self.method}; bias by {self.bias_method}"
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """Estimators side by side at one policy. Iterate over its rows, or take one by its label.

    `gradient_norm` is the length of the exact gradient, or None where there is none. `num_steps` is the
    rows of a segment, and `ratio_range` that of a step's probability ratio where another policy acted.
    """

    env: str
    gamma: float
    batch_size: int
    critic: str
    time_limit: str
    gradient_norm: float | None
    rows: tuple[Row, ...]
    num_steps: int | None = None
    ratio_range: Range | None = None
    group_size: int | None = None
    objective: str = "return"

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, label: str) -> Row:
        by_label = {row.estimator: row for row in self.rows}
        return by_label[label if label in by_label else checks.choice("estimator", label, by_label)]

    def to_dict(self) -> dict[str, Any]:
        """Plain data for strict JSON: the setting, and `rows` as a list."""
        rows = [vars(row) | {"behind": [each._asdict() for each in row.behind]} for row in self.rows]
        return plain(vars(self) | {"rows": rows})

    def to_pandas(self) -> Any:
        """A `DataFrame` indexed by label. An interval is two columns, equal if the figure is exact."""
        import pandas as pd

        def record(row: Row) -> dict[str, Any]:
            fields = dataclasses.asdict(row)
            fields |= {
                f"relative_bias_at_kl_{each.kl:.3g}": each.relative_bias for each in fields.pop("behind")
            }
            for stem, figure in (("bias", "relative_bias"), ("variance", "variance"), ("mse", "mse")):
                ends = fields.pop(f"{stem}_interval") or (fields[figure], fields[figure])
                fields[f"{figure}_low"], fields[f"{figure}_high"] = ends
            return {name: float("nan") if value is None else value for name, value in fields.items()}

        return pd.DataFrame(map(record, self.rows)).set_index("estimator")

    def __repr__(self) -> str:
        return formatting.as_text(*self._parts())

    def _repr_html_(self) -> str:
        return formatting.as_html(*self._parts())

    def _parts(self) -> tuple[str, formatting.Cells, list[str]]:
        kind = f"segments of {self.num_steps} rows, " if self.num_steps else ""
        groups = f" in groups of {self.group_size}" if self.group_size else ""
        heading = (
            f"{self.env}, gamma {self.gamma:g}, {kind}B = {self.batch_size}{groups}, {self.critic} critic, "
            f'time_limit="{self.time_limit}"' + f", for {self.objective}" * (self.objective != "return")
        )
        table = [["estimator", "relative bias", "variance", "mean squared error", "time", "method"]]
        for row in self.rows:
            bias = _cell(row.relative_bias, row.bias_interval, _bias)
            spreads = _cell(row.variance, row.variance_interval), _cell(row.mse, row.mse_interval)
            table.append([row.estimator, bias, *spreads, f"{1e6 * row.seconds:,.1f} us", row.methods])
        if self.gradient_norm is None:
            table = [[cells[0], cells[2], *cells[4:]] for cells in table]
            notes = [
                "There is no exact gradient here, so there is no bias to show: these are sampled variances."
            ]
        else:
            notes = [
                f"The exact gradient has length {self.gradient_norm:.4g}. Figures without brackets are exact."
            ]
        if behind := self.rows[0].behind:
            table[0][2:2] = [f"at KL {each.kl:.3g}" for each in behind]
            for cells, row in zip(table[1:], self.rows):
                cells[2:2] = [with_margin(_settled(b.relative_bias), b.detectable_bias) for b in row.behind]
            notes.append(
                "At a KL: the relative bias where the acting policy is that far behind, in nats a step."
            )
        if self.ratio_range:
            notes.append("Off-policy: a step's ratio runs from {:.3g} to {:.3g}.".format(*self.ratio_range))
        if batches := max(row.batches * (row.method == "sampling") for row in self.rows):
            notes.append(f"Brackets are 95% intervals, from {batches:,} sampled batches that the rows share.")
        return heading, table, notes


def _bias(share: float) -> str:
    return percent(_settled(share))


def _settled(share: float) -> float:
    return 0 if share < 1e-10 else share


def _cell(figure: float | None, interval: Range | None, show: Any = "{:.4g}".format) -> str:
    if figure is None:
        return "unknown"
    if not figure < float("inf"):
        return "not finite"
    return show(figure) + ("" if interval is None else f" [{show(interval[0])}, {show(interval[1])}]")
