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
from ukpjax.kernels._profiles import compiled_sqrt, safe_sqrt

Representation = ArrayLike | Reference | Fingerprint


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

    It is a scalar, or (L,) for L values of `lam`, and is differentiable in `a`, `b`, the kernel
    and `lam` (Mukherjee and Sriperumbudur, arXiv 2502.07369). Outside `jit` and `grad`, bad input
    is refused, a collapsed estimate draws a `ResolutionWarning`, and what float32 cannot give to
    1e-3 is redone in float64. Inside them, a failure is NaN.

    Args:
        a, b: (n, ...), a row for each input; later axes are flattened. Or a `Reference`, or two
            `Fingerprint`s, which bring their settings.
        relative: divide by the root mean square distance over all shuffles of `b`'s rows.
        kernel, lam: `kernels.Gaussian(1.0)` and 1e-2 by default. A function is a kernel too.
        normalize: True centres rows and scales them to mean squared norm 1. "robust", the default,
            is the same unless some are huge: it then measures both on the others, and pulls those
            in. "median" scales to median distance 1.
        method: "cholesky", "eigh" and "covariance" (`kernels.Linear` only) are exact. "auto" takes
            the cheapest route for each λ, which on thousands of rows is that of `tol=1e-3`. It
            stays exact under `jit`, `vmap` and `grad`, and in float64. Past 200,000 rows it
            refuses what the exact route cannot hold.
        mask: True for rows to keep; others may hold anything. With shape (batch, tokens) or
            (batch, height, width), each token or pixel is a row.
        norm: "frobenius", "operator", "nuclear" or a Schatten order.
        filter: "tikhonov" (`s/(s + λ)`) or "showalter" (`1 − exp(−s/λ)`), on the spectrum of `K/n`.
        integrate: reduce a vector of `lam` to the root mean square over `log λ`.
        rank: approximate each Gram matrix from this many landmark rows, in time linear in n.
        tol: a relative error to meet, in time n² and with no n × n array. `rank` is then the first
            to try; under `jit` it is needed and is the only one, and a miss is NaN.
        memory_limit: bytes to work in, beyond the inputs. Work that cannot fit is refused.
        mesh: devices to divide the tiles among, on the route of `tol`.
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
    squares, noise = table.squares, jnp.square(table.rounding())
    if root:  # Within rounding of 0, the direction in which a distance grows is noise.
        squares = jnp.where(squares <= noise, lax.stop_gradient(squares), squares)
    if table.health.moments is not None:
        # Two smoothers that no shuffle can tell apart are the same.
        scale = table.unrelated()
        squares = squares / jnp.where(scale <= noise, jnp.inf, scale)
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
        raise ValueError("Fingerprints take no `tol`. See `fingerprint_error` for their error.")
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
    return compiled_sqrt(squares) if root else squares
