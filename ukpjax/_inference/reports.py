"""Error bars for one distance, for a matrix of them, and for the difference of two."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Bool, Float

from ukpjax._compare.comparisons import Reference
from ukpjax._door import enumerated
from ukpjax._inference.measuring import DISTANCES, estimated

Matrix = Float[np.ndarray, "... m k"]


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """What `diagnose` returns.

    Attributes:
        distance, standard_error: the estimate, and its spread over samples of as many `rows`.
        bias: by how much it is likely to exceed the large-sample distance. Usually negative.
        interval: a confidence interval for the large-sample distance.
        effective_dimension: `tr H` of `a` and of `b`.
        problems: why the interval cannot be trusted, each with what to change.
    """

    distance: float
    standard_error: float
    bias: float
    interval: tuple[float, float]
    effective_dimension: tuple[float, float]
    rows: int
    problems: tuple[str, ...]

    @property
    def sound(self) -> bool:
        """Whether there are no problems."""
        return not self.problems

    @property
    def corrected(self) -> float:
        """The large-sample estimate, on which `interval` is centred."""
        return self.distance - self.bias

    def __str__(self) -> str:
        a, b = self.effective_dimension
        remark = f"effective dimensions {a:.1f} and {b:.1f}"
        return _text(self, f"distance {_with_limit(self, self.distance)}", remark)


def diagnose(
    a: ArrayLike | Reference,
    b: ArrayLike | Reference,
    *,
    level: float = 0.95,
    groups: Any = None,
    splits: int = 20,
    **options: Any,
) -> Diagnosis:
    """The distance with its error bar, and whether n, `lam` and the kernel resolve it.

    Args:
        level: the interval's coverage.
        groups: each row's source, such as its document. Groups must be independent draws.
        splits: how many ways to halve the rows. Fewer are quicker, and give a wider interval.
        options: those of `distance`, with one `lam`.
    """
    found, measured = estimated(
        {"a": a}, {"b": b}, "ukp", level, groups, splits, single="diagnose", **options
    )
    numbers = found.value, found.standard_error, found.value - found.corrected, *found.interval(0)
    value, error, bias, low, high = (x.item() for x in numbers)
    dimensions = measured.dimensions[0].item(), measured.dimensions[1].item()
    return Diagnosis(value, error, bias, (low, high), dimensions, found.rows, found.judged()[1])


@dataclasses.dataclass(frozen=True, eq=False)
class Intervals:
    """What `intervals` returns: the `value`s, and the fields of `Diagnosis` in their shape.

    Each `interval` holds on its own, not all at once. `measure` says in words what was measured.
    """

    value: Matrix
    standard_error: Matrix
    corrected: Matrix
    interval: tuple[Matrix, Matrix]
    sound: Bool[np.ndarray, "... m k"]
    rows: int
    problems: tuple[str, ...]
    measure: str = "UKP distance"

    def __str__(self) -> str:
        cell = np.vectorize(lambda low, high, ok: f"{low:.4g} to {high:.4g}{'' if ok else '?'}")
        cells = cell(*self.interval, self.sound)
        table = np.array2string(cells, 100, separator=", ", formatter={"all": str})
        return _text(self, table, f"{self.sound.size} intervals")


def intervals(
    reps: Iterable[ArrayLike | Reference],
    others: Iterable[ArrayLike | Reference] | None = None,
    *,
    measure: str = "ukp",
    level: float = 0.95,
    groups: Any = None,
    splits: int = 20,
    progress: bool = False,
    **options: Any,
) -> Intervals:
    """`pairwise` or `measures.pairwise`, with the error bars of `diagnose` on every entry.

    `measure` is "ukp", or names one of `ukpjax.measures` but `cca`, `svcca` and `pwcca`. `options`
    are its own, such as `lam`, `relative` or `mask`. It takes no fingerprints.
    """
    left, right = enumerated(reps, "reps"), None if others is None else enumerated(others, "others")
    found, _ = estimated(left, right, measure, level, groups, splits, progress, **options)
    numbers = found.value, found.standard_error, found.corrected
    sound, problems = found.judged()
    interval = found.interval(0 if measure in DISTANCES else -np.inf)
    words = "relative " * bool(options.get("relative")) + measure.replace("ukp", "UKP distance")
    return Intervals(*numbers, interval, sound, found.rows, problems, words)


@dataclasses.dataclass(frozen=True)
class Closeness:
    """What `closer` returns. Other fields are as in `Diagnosis`.

    Attributes:
        difference: `d(target, b) − d(target, a)`, negated for a similarity: above 0, `a` is closer.
        corrected: the large-sample difference. Biases differ, so it may be far from `difference`.
        p_value: two-sided, for a large-sample difference of 0.
    """

    difference: float
    standard_error: float
    corrected: float
    interval: tuple[float, float]
    p_value: float
    rows: int
    problems: tuple[str, ...]

    sound = Diagnosis.sound

    def __str__(self) -> str:
        low, high = self.interval
        nearer = "`a` is" if low > 0 else "`b` is" if high < 0 else "neither is shown to be"
        remark = f"{nearer} closer (p = {self.p_value:.2g})"
        return _text(self, f"difference {_with_limit(self, self.difference)}", remark)


def closer(
    target: ArrayLike | Reference,
    a: ArrayLike | Reference,
    b: ArrayLike | Reference,
    *,
    measure: str = "ukp",
    level: float = 0.95,
    groups: Any = None,
    splits: int = 20,
    progress: bool = False,
    **options: Any,
) -> Closeness:
    """Test whether `a` or `b` is closer to `target`, on the population that the inputs come from.

    Other arguments are those of `intervals`, with one `lam` or with `integrate=True`.
    """
    sides = {"target": target}, {"a": a, "b": b}
    both, _ = estimated(*sides, measure, level, groups, splits, progress, "closer", **options)
    found = both.difference(1, 0) if measure in DISTANCES else both.difference(0, 1)
    numbers = found.value, found.standard_error, found.corrected, *found.interval(), found.p_value()
    value, error, corrected, low, high, p_value = map(float, numbers)
    return Closeness(value, error, corrected, (low, high), p_value, found.rows, found.judged()[1])


def _with_limit(report: Diagnosis | Closeness, value: float) -> str:
    low, high = report.interval
    limit = f"{report.corrected:.4g} in [{low:.4g}, {high:.4g}]"
    return f"{value:.4g} ± {report.standard_error:.2g}, large-sample value {limit}"


def _text(report: Diagnosis | Intervals | Closeness, numbers: str, remark: str) -> str:
    verdict = f"on {report.rows} rows: {'not sound' if report.problems else 'sound'}"
    return "\n- ".join([f"{numbers}\n{remark} {verdict}", *report.problems])
