"""Take UKP or another measure on all the rows and on parts of them, to make an `Estimate`."""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from ukpjax import measures
from ukpjax._compare import resolution
from ukpjax._compare.all_pairs import Plan, planned
from ukpjax._compare.comparisons import Comparison
from ukpjax._compare.medians import MEDIAN_ROWS
from ukpjax._compare.norms import schatten_order
from ukpjax._compare.precision import Table, doubtful
from ukpjax._door import AnyArray, Named, ResolutionWarning, is_concrete
from ukpjax._door.options import check_choice, check_count, check_fraction
from ukpjax._door.representations import checked_rows, group_numbers
from ukpjax._inference.estimates import Estimate
from ukpjax._inference.runs import ROWS, in_runs
from ukpjax._inference.subsamples import SMALL, Part, Statistic, Values, limits, subsampled
from ukpjax._linalg.batching import member, rows_at
from ukpjax._linalg.programs import compiled, is_readable
from ukpjax.kernels import Linear

DISTANCES = ("ukp", "gulp", "procrustes")  # The other measures are similarities.

# How far, in standard errors, the parabola's limit may lie from the line's. The bias of UKP in the
# Frobenius norm is a series in 1/n. For anything else, a small bend is the only evidence of that.
_BEND, _OTHER_BEND = 3.0, 0.5
# A small sample shrinks each row's influence on UKP, as it does UKP itself. So the limit varies
# more than halves show, by about this multiple of the effective dimension over n. In a
# relative distance, the shrinking cancels.
_SHRINKAGE = 3.0
# Independent rows. A similarity near 1 is skewed, and on 128 rows its interval covers about 90%.
_FEWEST, _OTHER_FEWEST = 100, 200
_FEW = 8  # Representations, up to which one program for all the parts is quick to compile.
_SAMPLED_MEDIAN = (
    f"The median is taken on {MEDIAN_ROWS:,} rows, and the error bar misses the noise of that. Use "
    "no more rows than that, or scale each representation yourself and pass `normalize=False`."
)
_RUNS = (
    "The rows of `{}` come in runs of like ones, so they are not independent. Pass each row's text "
    "or source as `groups`; or `groups=range(n)` if they are independent draws that were sorted."
)


class Measured(NamedTuple):
    """A measure on all the rows, and the means to repeat it on some."""

    value: np.ndarray
    statistic: Statistic
    keep: np.ndarray
    rows: Sequence[AnyArray]
    normalize: Any
    collapses: list[str]
    collapsed: np.ndarray | None = None  # By default, any collapse counts against every entry.
    dimensions: np.ndarray = np.zeros((2, 1, 1))  # Of each entry's two representations.


def estimated(
    left: Named,
    right: Named | None,
    measure: str,
    level: float,
    groups: Any,
    splits: int,
    progress: bool = False,
    single: str | None = None,
    **options: Any,
) -> tuple[Estimate, Measured]:
    """`measure` from each of `left` to each of `right`, or within `left`.

    `single` names a caller that takes no grid of λ.
    """
    check_choice(measure, "measure", ["ukp", *(m for m in measures.__all__ if m != "pairwise")])
    check_fraction(level, "level")
    check_count(splits, "splits", 2)
    if measure in ("cca", "svcca", "pwcca"):
        raise ValueError(
            f"`{measure}` has no error bar that covers: it jumps as a sample gains or loses a "
            "direction that few rows span. Use `gulp` or `ridge_cca`, which are CCA with a ridge."
        )
    if measure == "gulp":
        measure, options = "ukp", {"normalize": True} | dict(**options, kernel=Linear())
    found = ukp(left, right, options) if measure == "ukp" else _other(measure, left, right, options)
    if single and found.value.ndim > 2:
        raise ValueError(f"`{single}` takes one `lam`. Call it once for each, or use `intervals`.")

    kept, value = np.flatnonzero(found.keep), np.asarray(found.value, np.float64)
    n, named = len(kept), left | (right or {})
    groups = group_numbers(groups, named, found.keep)
    numbers = np.arange(n) if groups is None else groups
    if (draws := int(numbers.max()) + 1) < 4:
        raise ValueError(
            f"An error bar compares halves of the {'rows' if groups is None else 'groups'}, and "
            f"there are {draws}. Pass at least 4."
        )
    power = 2 if measure in DISTANCES else 1  # A squared distance is smooth at 0.
    contrasts, means, sizes = subsampled(found.statistic, kept, numbers, splits, power, progress)
    dimension = np.broadcast_to(found.dimensions.max(axis=0), value.shape)
    offset = dimension * (not options.get("relative"))
    line, limit = limits([value**power, *means], [n, *sizes], offset)
    if power == 2:
        line, limit = np.sqrt(np.maximum([line, limit], 0))
    if measure == "mutual_knn":  # A neighbourhood of k rows shrinks to a point: there is no limit.
        line = limit = value

    smooth = measure == "ukp" and schatten_order(options.get("norm", 2)) == 2
    eps = float(np.finfo(found.value.dtype).eps)
    collapses = found.collapses
    collapsed = bool(collapses) if found.collapsed is None else found.collapsed
    if found.normalize == "median" and n > MEDIAN_ROWS:
        collapses, collapsed = [*collapses, _SAMPLED_MEDIAN], True
    for name, x in zip(named, found.rows, strict=True) if groups is None else ():
        if in_runs(np.asarray(x)[kept[:ROWS]]):
            collapses, collapsed = [*collapses, _RUNS.format(name)], True
            break
    estimate = Estimate(
        value,
        limit,
        contrasts,
        widening=1 + _SHRINKAGE * offset / draws,
        noise=(options.get("tol") or 100 * eps) * np.abs(value) + 10 * eps,
        bend=(limit - line) / (_BEND if smooth else _OTHER_BEND),
        dimension=dimension,
        collapsed=np.broadcast_to(collapsed, value.shape),
        collapses=collapses,
        rows=n,
        draws=draws,
        fewest=_FEWEST if measure == "ukp" else _OTHER_FEWEST,
        level=level,
    )
    return estimate, found


def ukp(left: Named, right: Named | None, options: dict[str, Any]) -> Measured:
    """`pairwise`, with its warnings as values."""
    progress = options.pop("progress", False)
    whole, plan = planned(left, right, **options)
    _check_readable(whole)
    names, (count, ridges), m = [*left, *(right or ())], whole.sizes, len(left)

    def checked(part: Comparison) -> tuple[np.ndarray, resolution.Health]:
        distances, table = jax.device_get(plan.run(part, progress))
        resolution.check_factored(table.squares, table.health, names)
        return distances, table.health

    def statistic(parts: list[Part]) -> Iterator[Values]:
        fresh = whole._replace(known=[None] * count)
        ready: Any = None
        plain = plan.tol is plan.memory_limit is plan.mesh is None
        if plain and len(whole.rows[0]) <= SMALL and count <= _FEW:
            stack = [np.stack(field) for field in zip(*parts, strict=True)]
            ready = jax.device_get(_at_once(plan, fresh.padded()._replace(mask=None), *stack))
        for i, part in enumerate(parts):
            sure = ready and np.isfinite(ready[0][i]).all()
            if sure and not doubtful(member(ready[1], i), None).any():
                yield ready[0][i]
            else:
                yield checked(_on(fresh, *part))[0]

    def by_entry(each: Any) -> Any:
        """From (representations, L) to the values of each distance's two."""
        both = np.broadcast_arrays(each.T[:, :m, None], each.T[:, None, m % count :])
        return np.stack(both) if value.ndim == 3 else np.max(both, axis=1)

    value, health = checked(whole)
    lam, keep = np.asarray(whole.route.lam), _keep(whole.mask, len(whole.rows[0]))
    found = [
        resolution.collapses(member(health, np.s_[i, j, None, None]), [name], keep.sum(), lam[[j]])
        for i, name in enumerate(names)
        for j in range(ridges)
    ]
    collapsed = by_entry(np.reshape(list(map(bool, found)), whole.sizes)).any(axis=0)
    collapses = resolution.collapses(health, names, keep.sum(), lam)
    dimensions = by_entry(health.dimension)
    rows, normalize = whole.rows, whole.route.normalize
    return Measured(value, statistic, keep, rows, normalize, collapses, collapsed, dimensions)


def _on(whole: Comparison, rows: AnyArray, keep: AnyArray) -> Comparison:
    return whole._replace(rows=[rows_at(x, rows) for x in whole.rows], mask=keep)


@partial(compiled, hurried=True)
def _at_once(plan: Plan, whole: Comparison, rows: Array, keep: Array) -> tuple[Array, Table]:
    """Each part's distances, and just enough of its table to tell if rounding has spoilt them."""

    def one(part: tuple[Array, Array]) -> tuple[Array, Table]:
        distances, table = plan.run(_on(whole, *part))
        unread = jax.tree.map(lambda _: None, table.health)
        return distances, Table(table.squares, unread._replace(rounding=table.health.rounding))

    return jax.lax.map(one, (rows, keep))


def _other(measure: str, left: Named, right: Named | None, options: dict[str, Any]) -> Measured:
    checked, mask = checked_rows(left | (right or {}), options.pop("mask", None))
    _check_readable((checked, mask, options))
    reps, m = list(checked.values()), len(left)
    collapses: list[str] = []

    def measured(reps: list[AnyArray], mask: AnyArray | None, where: str = "") -> np.ndarray:
        with warnings.catch_warnings(record=True, action="always", category=ResolutionWarning) as w:
            values = measures.pairwise(
                reps[:m], reps[m:] or None, measure=measure, mask=mask, **options
            )
        if w and not collapses:
            collapses.append(f"{where}{w[0].message}")
        return jax.device_get(values)

    def statistic(parts: list[Part]) -> Iterator[Values]:
        for rows, keep in parts:
            where = f"An error bar needs `{measure}` on parts of {keep.sum()} rows. "
            try:
                yield measured([rows_at(x, rows) for x in reps], keep, where)
            except ValueError as error:
                raise ValueError(f"{where}{error}") from None

    value, keep = measured(reps, mask), _keep(mask, len(reps[0]))
    return Measured(value, statistic, keep, reps, options.get("normalize"), collapses)


def _keep(mask: AnyArray | None, n: int) -> np.ndarray:
    return np.ones(n, bool) if mask is None else jax.device_get(mask)


def _check_readable(arguments: Any) -> None:
    if not (is_concrete(arguments) and is_readable(arguments)):
        raise TypeError("This function reads values, so call it outside `jit`, `grad` and `vmap`.")
