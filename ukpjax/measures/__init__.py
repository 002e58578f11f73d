"""Measures that are reported beside UKP, with the same input handling, masks and gradients.

`cka`, `cca` and `ridge_cca` are similarities. `gulp` and `procrustes` are distances.
"""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float

from ukpjax._compare import all_pairs, blocks
from ukpjax._compare.comparisons import Comparison, Reference, comparison
from ukpjax._compare.distances import distance
from ukpjax._door import Named, check_choice, enumerated, is_concrete, warn
from ukpjax.kernels import Kernel, Linear
from ukpjax.measures import _embeddings as similarity

__all__ = ["cca", "cka", "gulp", "pairwise", "procrustes", "ridge_cca"]

_OPTIONS: dict[str, dict[str, Any]] = {
    "cka": {"kernel": None, "unbiased": False, "normalize": True},
    "cca": {},
    "ridge_cca": {"kernel": None, "lam": 1e-2, "normalize": True, "center": False, "cosine": False},
    "gulp": {"lam": 1e-2, "normalize": True},
    "procrustes": {},
}


def cka(
    a: ArrayLike,
    b: ArrayLike,
    *,
    kernel: Kernel | None = None,
    unbiased: bool = False,
    normalize: bool = True,
    mask: ArrayLike | None = None,
) -> Float[Array, ""]:
    """Centred kernel alignment: the cosine between centred Gram matrices (Kornblith et al. 2019).

    `kernel` defaults to `kernels.Linear()`, which needs no n × n matrix. `unbiased` uses the
    unbiased estimate of HSIC, which needs 4 rows and can be negative.
    """
    return _one("cka", a, b, mask, kernel=kernel, unbiased=unbiased, normalize=normalize)


def cca(a: ArrayLike, b: ArrayLike, *, mask: ArrayLike | None = None) -> Float[Array, ""]:
    """The mean squared canonical correlation, over as many directions as the lower rank.

    Directions that are dependent to within rounding are left out. It needs more rows than columns.
    """
    return _one("cca", a, b, mask)


def ridge_cca(
    a: ArrayLike,
    b: ArrayLike,
    *,
    kernel: Kernel | None = None,
    lam: ArrayLike = 1e-2,
    normalize: bool = True,
    center: bool = False,
    cosine: bool = False,
    mask: ArrayLike | None = None,
) -> Float[Array, ""]:
    """Kernel ridge-CCA, `tr(H_a H_b)`. `kernel` defaults to `kernels.Gaussian(1.0)`.

    `center` centres the Gram matrices, and `cosine` divides by `‖H_a‖ ‖H_b‖`. With both, it tends
    to `cka` as `lam` grows.
    """
    options = dict(kernel=kernel, lam=lam, normalize=normalize, center=center, cosine=cosine)
    return _one("ridge_cca", a, b, mask, **options)


def gulp(
    a: ArrayLike,
    b: ArrayLike,
    *,
    lam: ArrayLike = 1e-2,
    normalize: bool = True,
    mask: ArrayLike | None = None,
) -> Float[Array, "..."]:
    """GULP (Boix-Adsera et al. 2022): `distance` with the linear kernel."""
    return distance(a, b, kernel=Linear(), lam=lam, normalize=normalize, mask=mask)


def procrustes(a: ArrayLike, b: ArrayLike, *, mask: ArrayLike | None = None) -> Float[Array, ""]:
    """`min ‖A − B Q‖` over orthogonal `Q`, for `A` and `B` centred and of unit Frobenius norm.

    This is `√(2 − 2‖AᵀB‖_*)`. It has first derivatives only.
    """
    return _one("procrustes", a, b, mask)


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
    """A measure on all pairs, embedding each representation once.

    `measure` names a function of this module, and `options` are its arguments. The others are
    those of `ukpjax.pairwise`.
    """
    check_choice(measure, "measure", _OPTIONS)
    if unknown := sorted(options.keys() - _OPTIONS[measure].keys()):
        raise TypeError(f"`{measure}` has no option `{unknown[0]}`: {list(_OPTIONS[measure])}.")
    running: dict[str, Any] = dict(memory_limit=memory_limit, progress=progress, mesh=mesh)
    if measure == "gulp":
        return all_pairs.pairwise(reps, others, kernel=Linear(), mask=mask, **running, **options)
    right = None if others is None else enumerated(others, "others")
    return _table(
        measure, enumerated(reps, "reps"), right, mask, _OPTIONS[measure] | options, running
    )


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
    named, m = left | (right or {}), len(left)
    for label, rep in named.items():
        if isinstance(rep, Reference):
            raise TypeError(f"`{label}` is a Reference, which cannot go here. Pass an array.")
    kernel = options.get("kernel")
    whole = comparison(
        named,
        kernel=Linear() if kernel is None and name != "ridge_cca" else kernel,
        lam=options.get("lam"),
        normalize=options.get("normalize"),
        mask=mask,
        pairs=m * (m - 1) // 2 if right is None else m * len(right),
    )
    n = whole.kept if is_concrete(whole.mask) else len(whole.rows[0])
    if whole.grid:
        raise ValueError("`ridge_cca` takes one `lam`. Call it once for each.")
    if options.get("unbiased") and n < 4:
        raise ValueError(f"`unbiased=True` needs at least 4 rows, but there are {n}.")
    remedy = "Use fewer rows, or the linear kernel on fewer columns than rows."
    table, ranks = blocks.all_pairs(
        _measure(name, whole, options),
        whole,
        None if right is None else m,
        remedy=remedy,
        **running,
    )
    if is_concrete(table):
        if not np.isfinite(jax.device_get(table)).all():
            raise ValueError(
                f"`{name}` failed: the kernel overflows or is not positive definite, or `lam` is "
                "too small for this precision. Use `normalize=True`, or raise `lam`."
            )
        if name == "cca" and jax.device_get(ranks).max() >= n - 1:
            warn(
                f"A representation spans all {n} rows, so its CCA with anything is 1. "
                "Use more rows than columns, or `ridge_cca`."
            )
    return table


def _measure(name: str, whole: Comparison, options: dict[str, Any]) -> blocks.Measure:
    if name == "cka":
        return (similarity.UnbiasedCKA if options["unbiased"] else similarity.CKA)(whole.route)
    if name == "ridge_cca":
        return similarity.RidgeCCA(whole.route, bool(options["center"]), bool(options["cosine"]))
    columns = max(min(x.shape) for x in whole.rows)
    return (similarity.CCA if name == "cca" else similarity.Procrustes)(columns)
