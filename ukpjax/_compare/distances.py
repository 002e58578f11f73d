"""The UKP distance between two representations."""

from functools import partial
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ukpjax._compare import fingerprints, norms, settings
from ukpjax._compare.comparisons import Comparison, Reference, checked, comparison
from ukpjax._compare.fingerprints import Fingerprint
from ukpjax._compare.resolution import Health
from ukpjax._compare.routes import squared_gap
from ukpjax._door import Named
from ukpjax.kernels import Kernel
from ukpjax.kernels._profiles import safe_sqrt

Representation = ArrayLike | Reference | Fingerprint

root = eqx.filter_jit(safe_sqrt)


def distance(
    a: Representation,
    b: Representation,
    *,
    kernel: Kernel | None = None,
    lam: ArrayLike | None = None,
    normalize: bool | None = None,
    method: str = "auto",
    mask: ArrayLike | None = None,
    norm: str | float = "frobenius",
    filter: str | None = None,
    integrate: bool = False,
    rank: int | None = None,
) -> Float[Array, "..."]:
    """The UKP distance `‖H_a − H_b‖`, where `H = K (K + nλI)⁻¹` maps labels to predictions.

    It bounds how differently kernel ridge regression predicts from `a` and from `b`, over all
    labels of unit norm (Mukherjee and Sriperumbudur, arXiv 2502.07369). It is differentiable in
    `a`, `b`, the kernel's parameters and `lam`.

    Outside `jit` and `grad`, values are checked: bad input is refused, a collapsed estimate draws
    a `ResolutionWarning`, and a result that float32 cannot give to 1e-3 is computed again in
    float64. Inside them, a failure is NaN.

    Args:
        a: shape (n, ...), one row per input; later axes are flattened. Or a `Reference`, or a
            `Fingerprint` if `b` is one too. These bring the settings that they were made with.
        b: the same inputs in the same order, at any width.
        kernel: a kernel, or a function of two matrices. Default `kernels.Gaussian(1.0)`.
        lam: the ridge λ. Default 1e-2. A vector gives one distance per entry.
        normalize: centre each representation and scale it to mean squared row norm 1.
            Default True.
        method: "cholesky" (fastest and most accurate for a few λ), "eigh" (one decomposition
            serves every λ), "covariance" (`kernels.Linear` only; linear in n) or "auto".
            All are exact.
        mask: shape (n,), True for rows to keep. Other rows may hold anything.
        norm: "frobenius", "operator" (the worst gap itself), "nuclear" or a Schatten order.
        filter: "tikhonov" (`s/(s + λ)`, the default) or "showalter" (`1 − exp(−s/λ)`), applied to
            the eigenvalues `s` of `K/n`.
        integrate: reduce a vector of `lam` to one number, the root mean square over `log λ`.
        rank: approximate each Gram matrix from this many landmark rows, in time linear in n.

    Returns:
        A scalar, or shape (L,) for `lam` of shape (L,). The slope at distance 0 is 0.
    """
    return root(
        squared_distance(
            a, b, kernel=kernel, lam=lam, normalize=normalize, method=method, mask=mask, norm=norm,
            filter=filter, integrate=integrate, rank=rank,
        )
    )  # fmt: skip


def squared_distance(
    a: Representation,
    b: Representation,
    *,
    kernel: Kernel | None = None,
    lam: ArrayLike | None = None,
    normalize: bool | None = None,
    method: str = "auto",
    mask: ArrayLike | None = None,
    norm: str | float = "frobenius",
    filter: str | None = None,
    integrate: bool = False,
    rank: int | None = None,
) -> Float[Array, "..."]:
    """The square of `distance`, with the same arguments. Smooth at zero: use it as a penalty."""
    options = dict(
        kernel=kernel, lam=lam, normalize=normalize, method=method, mask=mask, filter=filter,
        rank=rank,
    )  # fmt: skip
    order = norms.schatten_order(norm)
    if isinstance(a, Fingerprint) or isinstance(b, Fingerprint):
        return between_fingerprints({"a": a}, {"b": b}, order, integrate, options)[..., 0, 0]
    both = comparison({"a": a, "b": b}, order=order, integrate=integrate, **options)
    return checked(partial(_squares, order=order, integrate=integrate), both)


@eqx.filter_jit
def _squares(both: Comparison, order: float, integrate: bool) -> tuple[Array, Array, Health]:
    squares, health = both.over_grid(partial(squared_gap, order=order), both.weights())
    if integrate:
        return norms.integrated(squares, both.route.grid(squares.dtype)), squares, health
    return squares if both.grid else squares[0], squares, health


def between_fingerprints(
    reps: Named, others: Named | None, order: float, integrate: bool, options: dict[str, Any]
) -> Float[Array, "... m k"]:
    """Squared distances between fingerprints, once `options` are shown not to contradict them."""
    for name, rep in (reps | (others or {})).items():
        if not isinstance(rep, Fingerprint):
            raise TypeError(
                f"`{name}` is not a fingerprint, and others are. Pass it through "
                "`ukpjax.fingerprint` with the same settings."
            )
    if order != 2 or options["mask"] is not None or options["method"] != "auto":
        raise ValueError("Fingerprints give the Frobenius norm only, with no `mask` or `method`.")
    first = next(iter(reps.values()))
    held = {name: getattr(first, name) for name in ("kernel", "lam", "normalize", "rank")}
    settings.check_same("fingerprint", held | {"filter": "tikhonov", "method": "auto"}, options)
    lam = settings.lam_grid(first.lam, integrate)
    right = None if others is None else list(others.values())
    squares = fingerprints.squared_distances(list(reps.values()), right)
    return norms.integrated(squares, jnp.asarray(lam, squares.dtype)) if integrate else squares
