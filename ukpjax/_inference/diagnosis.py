"""How far a distance measured on n inputs can be trusted."""

import dataclasses
from typing import Any

from jax.sharding import Mesh
from jaxtyping import ArrayLike

from ukpjax._compare.comparisons import Reference
from ukpjax._door import check_fraction
from ukpjax._inference.estimates import verdict
from ukpjax._inference.measuring import estimated
from ukpjax.kernels import Kernel


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """What `diagnose` returns. Printing it gives a short report.

    Attributes:
        distance: the estimate, as from `distance`.
        standard_error: its spread over samples of n inputs.
        bias: by how much it is likely to exceed the large-sample distance. Usually negative.
        interval: a confidence interval for the large-sample distance, corrected for the bias.
        effective_dimension: `tr H` of `a` and of `b`, to compare with `rows`.
        rows: the number of inputs.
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
        """The estimate of the large-sample distance, on which `interval` is centred."""
        return self.distance - self.bias

    def __str__(self) -> str:
        (low, high), (a, b) = self.interval, self.effective_dimension
        return (
            f"distance {self.distance:.4g} ± {self.standard_error:.2g}, "
            f"large-sample value {self.corrected:.4g} in [{low:.4g}, {high:.4g}]\n"
            f"effective dimensions {a:.1f} and {b:.1f} {verdict(self.rows, self.problems)}"
        )


def diagnose(
    a: ArrayLike | Reference,
    b: ArrayLike | Reference,
    *,
    level: float = 0.95,
    groups: Any = None,
    splits: int = 20,
    relative: bool = False,
    kernel: Kernel | None = None,
    lam: float | None = None,
    normalize: bool | str | None = None,
    method: str = "auto",
    mask: ArrayLike | None = None,
    filter: str | None = None,
    rank: int | None = None,
    tol: float | None = None,
    memory_limit: float | None = None,
    mesh: Mesh | None = None,
) -> Diagnosis:
    """Measure the distance with its error bar, and say whether n, `lam` and the kernel resolve it.

    The standard error comes from how halves of the rows differ, and the bias from how the estimate
    changes from quarters to halves to all the rows. It does not run under `jit`. Arguments not
    listed here are those of `distance`, with one `lam`.

    Args:
        level: the interval's coverage.
        groups: shape (n,), a name or number for each row, such as its document. Groups must be
            independent draws. Tokens bring their own; other rows that come in runs are not sound.
        splits: how many ways to halve the rows. Each costs a quarter to a half of one distance on
            many rows. Fewer give a wider interval.
    """
    check_fraction(level, "level")
    found, measured = estimated(
        {"a": a}, {"b": b}, measure="ukp", groups=groups, splits=splits, single="diagnose",
        relative=relative, kernel=kernel, lam=lam, normalize=normalize, method=method, mask=mask,
        filter=filter, rank=rank, tol=tol, memory_limit=memory_limit, mesh=mesh,
    )  # fmt: skip
    low, high = found.interval(level, 0)
    return Diagnosis(
        found.value.item(),
        found.standard_error.item(),
        (found.value - found.corrected).item(),
        (low.item(), high.item()),
        (measured.dimensions[0].item(), measured.dimensions[1].item()),
        found.rows,
        found.judged()[1],
    )
