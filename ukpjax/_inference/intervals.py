"""Error bars for a matrix of UKP distances, or of another measure."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Bool, Float

from ukpjax._compare.comparisons import Reference
from ukpjax._door import check_fraction, enumerated
from ukpjax._inference.estimates import verdict
from ukpjax._inference.measuring import DISTANCES, estimated

Matrix = Float[np.ndarray, "... m k"]


@dataclasses.dataclass(frozen=True, eq=False)
class Intervals:
    """What `intervals` returns. Arrays are NumPy's, shaped like the result of `pairwise`.

    Attributes:
        value: the measure on these rows.
        standard_error: its spread over samples of as many inputs.
        corrected: the estimate of its large-sample value.
        interval: the lower and the upper ends of confidence intervals about `corrected`. Each
            holds on its own, not all at once.
        sound: where they can be trusted.
        rows: the number of inputs.
        problems: why some cannot be, each with what to change.
        measure: what was measured, in words.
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
        cell = np.vectorize(
            lambda low, high, sound: f"{low:.4g} to {high:.4g}{'' if sound else '?'}"
        )
        cells = cell(*self.interval, self.sound)
        table = np.array2string(cells, 100, separator=", ", formatter={"all": str})
        return f"{table}\n{self.sound.size} intervals {verdict(self.rows, self.problems)}"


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

    The bias of `mutual_knn` is not corrected: its intervals are for its mean on this many rows.

    Args:
        reps, others: as in `pairwise`, but not fingerprints.
        measure: "ukp", or the name of one of `ukpjax.measures` but `cca`, `svcca` and `pwcca`.
        level, groups, splits: as in `diagnose`.
        progress: show a progress bar.
        options: the measure's own, such as `lam`, `relative`, `mask` or `tol`.
    """
    check_fraction(level, "level")
    left, right = enumerated(reps, "reps"), None if others is None else enumerated(others, "others")
    found, _ = estimated(
        left, right, measure=measure, groups=groups, splits=splits, progress=progress, **options
    )
    sound, problems = found.judged()
    interval = found.interval(level, 0 if measure in DISTANCES else -np.inf)
    words = "relative " * bool(options.get("relative")) + measure.replace("ukp", "UKP distance")
    return Intervals(
        found.value, found.standard_error, found.corrected, interval, sound, found.rows, problems,
        words,
    )  # fmt: skip
