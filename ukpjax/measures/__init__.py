"""Measures that are reported beside UKP, with the same input handling, masks and gradients.

`gulp` and `procrustes` are distances. The others are similarities.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float

from ukpjax._compare import all_pairs, blocks, resolution
from ukpjax._compare.comparisons import Comparison, Reference, comparison, pair_count
from ukpjax._compare.distances import distance
from ukpjax._compare.representations import filled, is_host64, normalized, row_weights
from ukpjax._door import Named, enumerated, is_concrete, warn
from ukpjax._door.options import check_choice, check_count, check_fraction
from ukpjax._linalg.programs import compiled
from ukpjax.kernels import Kernel, Linear
from ukpjax.kernels._profiles import safe_sqrt
from ukpjax.measures import _grams, _orderings, _subspaces

__all__ = [
    "cca",
    "cka",
    "distance_correlation",
    "gulp",
    "mutual_knn",
    "pairwise",
    "procrustes",
    "pwcca",
    "ridge_cca",
    "rsa",
    "svcca",
]


def cka(
    a: ArrayLike,
    b: ArrayLike,
    *,
    kernel: Kernel | None = None,
    unbiased: bool = False,
    normalize: bool | str = True,
    mask: ArrayLike | None = None,
) -> Float[Array, ""]:
    """Centred kernel alignment (Kornblith et al. 2019), linear by default.

    `unbiased` uses the unbiased estimate of HSIC, which can be negative.
    """
    return _one("cka", a, b, mask, kernel=kernel, unbiased=unbiased, normalize=normalize)


def cca(a: ArrayLike, b: ArrayLike, *, mask: ArrayLike | None = None) -> Float[Array, ""]:
    """The mean squared canonical correlation, over as many directions as the lower rank."""
    return _one("cca", a, b, mask)


def ridge_cca(
    a: ArrayLike,
    b: ArrayLike,
    *,
    kernel: Kernel | None = None,
    lam: ArrayLike = 1e-2,
    normalize: bool | str = True,
    center: bool = False,
    cosine: bool = False,
    mask: ArrayLike | None = None,
) -> Float[Array, ""]:
    """Kernel ridge-CCA, `tr(H_a H_b)`, with `kernels.Gaussian(1.0)` by default.

    `center` centres the Gram matrices, and `cosine` divides by `‖H_a‖ ‖H_b‖`.
    """
    options = dict(kernel=kernel, lam=lam, normalize=normalize, center=center, cosine=cosine)
    return _one("ridge_cca", a, b, mask, **options)


def gulp(
    a: ArrayLike,
    b: ArrayLike,
    *,
    lam: ArrayLike = 1e-2,
    normalize: bool | str = True,
    mask: ArrayLike | None = None,
) -> Float[Array, "..."]:
    """GULP (Boix-Adsera et al. 2022): `distance` with the linear kernel."""
    return distance(a, b, kernel=Linear(), lam=lam, normalize=normalize, mask=mask)


def procrustes(a: ArrayLike, b: ArrayLike, *, mask: ArrayLike | None = None) -> Float[Array, ""]:
    """`min ‖A − B Q‖` over orthogonal `Q`, for `A` and `B` centred and of unit Frobenius norm."""
    return _one("procrustes", a, b, mask)


def svcca(
    a: ArrayLike, b: ArrayLike, *, variance: float = 0.99, mask: ArrayLike | None = None
) -> Float[Array, ""]:
    """The mean canonical correlation between leading principal components (Raghu et al. 2017)."""
    return _one("svcca", a, b, mask, variance=variance)


def pwcca(a: ArrayLike, b: ArrayLike, *, mask: ArrayLike | None = None) -> Float[Array, ""]:
    """Canonical correlations, weighted by `Σⱼ |⟨h, aⱼ⟩|` for variate `h` (Morcos et al. 2018)."""
    return _one("pwcca", a, b, mask)


def rsa(
    a: ArrayLike,
    b: ArrayLike,
    *,
    metric: str = "correlation",
    method: str = "spearman",
    mask: ArrayLike | None = None,
) -> Float[Array, ""]:
    """The "spearman" or "pearson" correlation of row distances (Kriegeskorte et al. 2008)."""
    return _one("rsa", a, b, mask, metric=metric, method=method)


def mutual_knn(
    a: ArrayLike,
    b: ArrayLike,
    *,
    k: int = 10,
    metric: str = "cosine",
    mask: ArrayLike | None = None,
) -> Float[Array, ""]:
    """The mean share of a row's `k` nearest neighbours that both agree on (Huh et al. 2024)."""
    return _one("mutual_knn", a, b, mask, k=k, metric=metric)


def distance_correlation(
    a: ArrayLike, b: ArrayLike, *, unbiased: bool = False, mask: ArrayLike | None = None
) -> Float[Array, ""]:
    """Distance correlation (Székely et al. 2007): the root of CKA with the kernel `−‖x − y‖`.

    `unbiased` gives the signed root of the bias-corrected square (Székely and Rizzo 2014).
    """
    return _one("distance_correlation", a, b, mask, unbiased=unbiased)


def pairwise(
    reps: Iterable[ArrayLike],
    others: Iterable[ArrayLike] | None = None,
    *,
    measure: str = "cka",
    mask: ArrayLike | None = None,
    memory_limit: float | None = None,
    progress: bool = False,
    mesh: Mesh | None = None,
    **options: Any,
) -> Float[Array, "m k"]:
    """`ukpjax.pairwise` for the function named by `measure`, whose arguments are `options`."""
    check_choice(measure, "measure", _OPTIONS)
    defaults = _OPTIONS[measure]
    if unknown := sorted(options.keys() - defaults.keys()):
        raise TypeError(f"`{measure}` has no option `{unknown[0]}`: {list(defaults)}.")
    running: dict[str, Any] = dict(memory_limit=memory_limit, progress=progress, mesh=mesh)
    if measure == "gulp":
        options = defaults | options
        return all_pairs.pairwise(reps, others, kernel=Linear(), mask=mask, **running, **options)
    right = None if others is None else enumerated(others, "others")
    return _table(measure, enumerated(reps, "reps"), right, mask, defaults | options, running)


_OPTIONS = {
    name: {key: value for key, value in globals()[name].__kwdefaults__.items() if key != "mask"}
    for name in __all__
    if name != "pairwise"
}


def _one(name: str, a: Any, b: Any, mask: Any, **options: Any) -> Array:
    return _table(name, {"a": a}, {"b": b}, mask, options, {})[0, 0]


def _table(
    name: str,
    left: Named,
    right: Named | None,
    mask: Any,
    options: dict[str, Any],
    running: dict[str, Any],
) -> Array:
    named, m = left | (right or {}), None if right is None else len(left)
    for label, rep in named.items():
        if isinstance(rep, Reference):
            raise TypeError(f"`{label}` is a Reference, which cannot go here. Pass an array.")
    whole = _comparison(name, named, mask, options, pair_count(len(named), m))
    n = whole.kept if is_concrete(whole.mask) else len(whole.rows[0])
    thin = whole.route.solver.thin and "metric" not in options
    whole = whole if running.get("memory_limit") else whole.padded(thin)
    measure = _measure(name, whole, n, options)
    scale = options.get("normalize") or True
    lengths = (options.get("metric"), options.get("method")) == ("euclidean", "pearson")
    swayed = lengths or name not in ("cca", "mutual_knn", "rsa")
    if swayed and scale != "robust" and is_concrete(whole):
        scale = scale if options.get("kernel") else True  # No scale helps the linear kernel.
        huge = jax.device_get([_huge(x, whole.mask, scale) for x in whole.rows])
        for problem in resolution.flattened(resolution.Huge(*np.transpose(huge)), list(named), n):
            warn(problem)
    if right is None and name == "pwcca":  # One triangle does not give the other.
        whole, m = whole.among([*range(len(left))] * 2), len(left)
    remedy = "Use fewer rows, or linear CKA on fewer columns than rows."
    table, ranks = blocks.all_pairs(measure, whole, m, remedy=remedy, **running)
    if is_concrete(table):
        if not np.isfinite(jax.device_get(table)).all():
            raise ValueError(
                f"`{name}` failed: the kernel overflows or is not positive definite, or `lam` is "
                "too small for this precision. Use `normalize=True`, or raise `lam`."
            )
        if ranks is not None and jax.device_get(ranks).max() >= n - 1:
            raise ValueError(
                f"`{list(named)[jax.device_get(ranks).argmax()]}` spans all {n} rows, so its CCA "
                "with anything is 1. Use more rows than columns, or `ridge_cca`."
            )
    return _signed_root(table) if name == "distance_correlation" else table


@compiled
def _huge(x: Array, mask: Array | None, scale: bool | str) -> Any:
    weights = row_weights(mask, len(x), x.dtype)
    return resolution.huge_rows(x, normalized(filled(x, weights), weights), weights, scale)


@compiled
def _signed_root(squares: Array) -> Array:
    return jnp.sign(squares) * safe_sqrt(jnp.abs(squares))


def _comparison(
    name: str, named: Named, mask: Any, options: dict[str, Any], pairs: int
) -> Comparison:
    kernel, metric = options.get("kernel"), options.get("metric", "euclidean")
    check_choice(metric, "metric", _orderings.METRICS)
    if name == "distance_correlation":
        kernel = _grams.NegativeDistance()
    whole = comparison(
        named,
        kernel=Linear() if kernel is None and name != "ridge_cca" else kernel,
        lam=options.get("lam"),
        normalize=options.get("normalize", metric == "euclidean"),
        mask=mask,
        pairs=pairs,
    )
    if metric == "euclidean":
        return whole
    for label, x in zip(named, whole.rows, strict=True):
        if x.shape[1] <= 1 + (metric == "correlation"):
            raise ValueError(
                f"`{label}` has so few columns that the {metric} between its rows keeps only a "
                "sign, or nothing. Use metric='euclidean'."
            )
    with np.errstate(all="ignore"):  # Masked rows may hold anything.
        # Float64 host data may not survive a cast to float32 as it is.
        rows = [_orderings.unit_rows(x, metric, np) if is_host64(x) else x for x in whole.rows]
    return whole._replace(rows=rows)


def _measure(name: str, whole: Comparison, n: int, options: dict[str, Any]) -> blocks.Measure:
    """The measure for `n` real rows, once its options are checked."""

    def needs(rows: int, what: str) -> None:
        if n < rows:
            raise ValueError(f"{what} needs at least {rows} rows, but there are {n}.")

    columns = max(min(x.shape) for x in whole.rows)
    match name:
        case "cka" | "distance_correlation" if options["unbiased"]:
            needs(4, "`unbiased=True`")
            return _grams.UnbiasedCKA(whole.route)
        case "cka" | "distance_correlation":
            return _grams.CKA(whole.route)
        case "ridge_cca":
            if whole.grid:
                raise ValueError("`ridge_cca` takes one `lam`. Call it once for each.")
            return _grams.RidgeCCA(whole.route, bool(options["center"]), bool(options["cosine"]))
        case "rsa":
            check_choice(options["method"], "method", ("spearman", "pearson"))
            needs(3, "`rsa`")
            return _orderings.RSA(options["metric"], options["method"] == "spearman")
        case "mutual_knn":
            check_count(options["k"], "k")
            needs(options["k"] + 1, f"`k={options['k']}`")
            return _orderings.MutualNeighbours(options["metric"], int(options["k"]))
        case "svcca":
            check_fraction(options["variance"], "variance")
            return _subspaces.SVCCA(columns, float(options["variance"]))
        case "pwcca":
            return _subspaces.PWCCA(columns, max(x.shape[1] for x in whole.rows))
    return (_subspaces.CCA if name == "cca" else _subspaces.Procrustes)(columns)
