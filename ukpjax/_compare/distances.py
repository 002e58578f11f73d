"""The UKP distance between two representations."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float

from ukpjax._compare import norms, settings
from ukpjax._compare.comparisons import Comparison, Reference, comparison
from ukpjax._compare.fingerprints import fingerprint as fingerprints
from ukpjax._compare.fingerprints.fingerprint import Fingerprint
from ukpjax._compare.precision import Table, report
from ukpjax._compare.tolerance.refinement import Tolerance
from ukpjax._door import AnyArray, Named, check_running
from ukpjax._linalg.programs import compiled
from ukpjax.kernels import Kernel
from ukpjax.kernels._profiles import safe_sqrt

Representation = ArrayLike | Reference | Fingerprint

_sqrt = compiled(safe_sqrt)


def distance(
    a: Representation,
    b: Representation,
    *,
    relative: bool = False,
    kernel: Kernel | None = None,
    lam: ArrayLike | None = None,
    normalize: bool | str | None = None,
    method: str = "auto",
    mask: ArrayLike | None = None,
    norm: str | float = "frobenius",
    filter: str | None = None,
    integrate: bool = False,
    rank: int | None = None,
    tol: float | None = None,
    memory_limit: float | None = None,
    mesh: Mesh | None = None,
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
        relative: divide by the root mean square distance over all shuffles of `b`'s rows, so that
            0 is the same and 1 is unrelated, whatever `lam` and n. Frobenius norm only.
        kernel: a kernel, or a function of two matrices. Default `kernels.Gaussian(1.0)`.
        lam: the ridge λ. Default 1e-2. A vector gives one distance per entry.
        normalize: True centres each representation and scales it to mean squared row norm 1.
            "robust", the default, is the same unless some rows are huge: it then measures both on
            the others, and pulls those in. "median" scales to median distance 1.
        method: "cholesky" (fastest and most accurate for a few λ), "eigh" (one decomposition
            serves every λ) and "covariance" (`kernels.Linear` only; linear in n) are exact. "auto"
            takes the cheapest route for each λ, which on thousands of rows is that of `tol=1e-3`.
            It stays exact under `jit`, `vmap` and `grad`, and in float64. Past 200,000 rows it
            refuses what the exact route cannot hold.
        mask: shape (n,), True for rows to keep. Other rows may hold anything. A mask of shape
            (batch, tokens) or (batch, height, width) makes each token or pixel a row.
        norm: "frobenius", "operator" (the worst gap itself), "nuclear" or a Schatten order.
        filter: "tikhonov" (`s/(s + λ)`, the default) or "showalter" (`1 − exp(−s/λ)`), applied to
            the eigenvalues `s` of `K/n`.
        integrate: reduce a vector of `lam` to one number, the root mean square over `log λ`.
        rank: approximate each Gram matrix from this many landmark rows, in time linear in n.
        tol: a relative error that the result may have. It then takes time n² and no n × n array,
            unless the exact route is cheaper. With `tol`, `rank` is only the first rank to try.
            Under `jit` it is needed and is the only one, and a result that misses `tol` is NaN.
        memory_limit: bytes to work in, beyond the inputs. Work that cannot fit is refused.
        mesh: devices to divide the tiles among, on the route of `tol`.

    Returns:
        A scalar, or shape (L,) for `lam` of shape (L,). The slope at distance 0 is 0.
    """
    return between_two(
        {"a": a, "b": b}, True, kernel=kernel, lam=lam, normalize=normalize, method=method,
        mask=mask, norm=norm, filter=filter, integrate=integrate, rank=rank, tol=tol,
        memory_limit=memory_limit, mesh=mesh, relative=relative,
    )  # fmt: skip


def squared_distance(
    a: Representation,
    b: Representation,
    *,
    relative: bool = False,
    kernel: Kernel | None = None,
    lam: ArrayLike | None = None,
    normalize: bool | str | None = None,
    method: str = "auto",
    mask: ArrayLike | None = None,
    norm: str | float = "frobenius",
    filter: str | None = None,
    integrate: bool = False,
    rank: int | None = None,
    tol: float | None = None,
    memory_limit: float | None = None,
    mesh: Mesh | None = None,
) -> Float[Array, "..."]:
    """The square of `distance`, with the same arguments. Smooth at zero: use it as a penalty."""
    return between_two(
        {"a": a, "b": b}, False, kernel=kernel, lam=lam, normalize=normalize, method=method,
        mask=mask, norm=norm, filter=filter, integrate=integrate, rank=rank, tol=tol,
        memory_limit=memory_limit, mesh=mesh, relative=relative,
    )  # fmt: skip


def between_two(
    named: Named, root: bool, *, norm: Any = "frobenius", integrate: bool = False, **options: Any
) -> Array:
    """The distance or its square, with messages that call the representations by these names."""
    limit, mesh = options.pop("memory_limit", None), options.pop("mesh", None)
    (a, b), order, tol = named.values(), norms.schatten_order(norm), options.get("tol")
    check_running(limit, mesh)
    if isinstance(a, Fingerprint) or isinstance(b, Fingerprint):
        return between_fingerprints({"a": a}, {"b": b}, order, integrate, options, root)[..., 0, 0]
    both = comparison(named, order=order, integrate=integrate, **options)

    def exactly(part: Comparison, *_: Any, **__: Any) -> Table:
        part = part.checked_size(settings.remedy(tol), limit)
        return _squares(part if limit else part.padded(), order=order)

    rank = options.get("rank")
    auto = settings.is_open(options.get("method"), order, rank, tol)
    table = Tolerance(tol, exactly, Comparison.memory, auto, rank, limit, mesh=mesh).table(both, 1)
    report(table, both, list(named))
    return finished(table, both.route.lam, both.grid, integrate, root=root, single=True)


@partial(compiled, hurried=True)
def _squares(both: Comparison, order: float) -> Table:
    squares, health = both.over_grid(partial(norms.squared_gap, order=order), both.weights())
    a, b = both.rows
    if a.shape == b.shape:  # Two evaluations of one thing need not round alike.
        equal = ((a == b).all(axis=1) | (both.weights() == 0)).all()
        squares -= jnp.where(equal, lax.stop_gradient(squares), 0)
    return Table(squares[None, None], health)


@compiled
def finished(
    table: Table,
    lam: AnyArray,
    grid: bool,
    integrate: bool,
    *,
    root: bool,
    same: bool = False,
    single: bool = False,
) -> Array:
    """What users get of `table`: λ comes first, or is integrated out."""
    squares = table.squares
    if root:  # Within rounding of 0, the direction in which a distance grows is noise.
        squares = jnp.where(
            squares <= jnp.square(table.rounding()), lax.stop_gradient(squares), squares
        )
    if table.health.moments is not None:
        # Two smoothers that no shuffle can tell apart are the same.
        scale = table.unrelated()
        same_anyhow = scale <= jnp.square(table.rounding())
        squares = squares / jnp.where(same_anyhow, jnp.inf, scale)
    squares = jnp.moveaxis(squares, -1, 0)
    if same:  # Multiplying keeps a NaN.
        squares = squares * (1 - jnp.eye(squares.shape[1], dtype=squares.dtype))[None]
    if integrate:
        squares = norms.integrated(squares, jnp.asarray(lam, squares.dtype))
    elif not grid:
        squares = squares[0]
    squares = squares[..., 0, 0] if single else squares
    return safe_sqrt(squares) if root else squares


def between_fingerprints(
    reps: Named,
    others: Named | None,
    order: float,
    integrate: bool,
    options: dict[str, Any],
    root: bool,
) -> Float[Array, "... m k"]:
    """Distances or their squares, once `options` are shown not to contradict fingerprints."""
    left, right = fingerprints.listed(reps), fingerprints.listed(others) if others else None
    if options["tol"] is not None:
        raise ValueError(
            "Fingerprints take no `tol`. `fingerprint_error` says how close they come."
        )
    relative, first = options.pop("relative"), left[0]
    if order != 2 or options["mask"] is not None or options["method"] != "auto":
        raise ValueError("Fingerprints give the Frobenius norm only, with no `mask` or `method`.")
    held = {name: getattr(first, name) for name in ("kernel", "lam", "normalize", "rank")}
    if all(fp._serves(options["normalize"]) for fp in [*left, *(right or ())]):
        held["normalize"] = options["normalize"]
    settings.check_same("fingerprint", held | {"filter": "tikhonov", "method": "auto"}, options)
    lam = settings.lam_grid(first.lam, integrate)
    squares = fingerprints.squared_distances(left, right)
    squares = squares / fingerprints.unrelated(left, right) if relative else squares
    squares = norms.integrated(squares, jnp.asarray(lam, squares.dtype)) if integrate else squares
    return _sqrt(squares) if root else squares
