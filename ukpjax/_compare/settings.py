"""Check the settings of a comparison, and choose its route."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ukpjax import solvers
from ukpjax._compare.routes import Route
from ukpjax._door.arrays import AnyArray, as_floats, is_concrete
from ukpjax._door.options import check_choice, check_count, check_fraction, check_positive
from ukpjax._linalg.products import with_columns
from ukpjax.kernels import Gaussian
from ukpjax.kernels._base import as_kernel
from ukpjax.kernels._parameters import thawed
from ukpjax.solvers.smoothers import Thin

SMALLER = "Use fewer rows, `rank=`, or `ukpjax.fingerprint`, which streams."
MOST_ROWS = 200_000  # Unasked, no more are deflated: two CPU cores take ten minutes for a pair.
_SCALES = ("median", "robust")


def remedy(tol: float | None) -> str:
    """What to do when the exact route does not fit in memory."""
    if tol is None:
        return (
            f"{SMALLER} Or pass `tol=1e-3`, which needs no n × n array. method='auto' takes that "
            f"route unasked only for distances in float32 on up to {MOST_ROWS:,} rows, outside "
            "`jit` and `grad`."
        )
    return (
        "`tol` avoids that only for the default `norm` and `filter`, without a `Reference`, and "
        "with memory for its `rank`. Change these, or use fewer rows."
    )


def lam_grid(lam: Any, integrate: bool = False) -> AnyArray:
    """`lam` as a vector, or a scalar as it came."""
    values = as_floats(1e-2 if lam is None else lam, "lam")
    if values.ndim > 1 or values.size == 0:
        raise ValueError(f"`lam` must be a scalar or a vector, but has shape {values.shape}.")
    check_positive(values, "lam")
    if integrate and (values.size < 2 or (is_concrete(values) and np.ptp(np.asarray(values)) == 0)):
        raise ValueError(
            "`integrate=True` needs a range of `lam`, such as `numpy.logspace(-3, 0, 7)`."
        )
    return values


def normalization(normalize: Any) -> bool | str:
    """`normalize` as True, False or the name of a scale."""
    if not isinstance(normalize, str):
        return "robust" if normalize is None else bool(normalize)
    if normalize not in _SCALES:
        scales = " or ".join(map(repr, _SCALES))
        raise ValueError(f"`normalize` must be True, False, {scales}, not {normalize!r}.")
    return normalize


def choose_route(
    shapes: list[tuple[int, ...]],
    *,
    lam: AnyArray,
    kernel: Any = None,
    normalize: bool | str | None = None,
    method: str | None = None,
    filter: str | None = None,
    rank: int | None = None,
    order: float = 2,
    pairs: int = 1,
) -> Route:
    """The route for `pairs` comparisons among representations of these shapes."""
    kernel = Gaussian(1.0) if kernel is None else as_kernel(kernel)
    method = "auto" if method is None else method
    width = max(shape[1] for shape in shapes)
    task = solvers.Task(kernel, shapes[0][0], width, lam.size, len(shapes), pairs)
    solver = solvers.named(method, task, thin=order == 2)
    if rank is not None:
        check_count(rank, "rank")
        if method != "auto":
            raise ValueError(f"`rank` has a route of its own. Drop it, or drop method={method!r}.")
        solver = solvers.Nystrom(int(rank))
    if filter is not None:
        check_choice(filter, "filter", ("tikhonov", "showalter"))
    if filter == "showalter":
        if rank is not None or method not in ("auto", "eigh"):
            raise ValueError("filter='showalter' needs method='eigh' or 'auto', without `rank`.")
        solver = solvers.Eigh(filter)
    route = Route(kernel, lam.reshape(-1), solver, normalization(normalize))
    check_norm(route, order)
    return route


def is_open(method: str | None, order: float, rank: int | None, tol: float | None) -> bool:
    """Whether these settings allow deflation."""
    return method in (None, "auto") and order == 2 and (rank is None or tol is not None)


def check_tolerance(tol: Any, method: str, rank: int | None) -> None:
    check_fraction(tol, "tol")
    if rank is not None:
        check_count(rank, "rank")
    if method != "auto":
        raise ValueError(f"`tol` chooses its own route. Drop it, or drop method={method!r}.")


def widened(route: Route, shapes: list[tuple[int, ...]], known: list[Any]) -> tuple[Route, Any]:
    """A reference's route and the known smoothers, with room for the widest representation."""
    if not isinstance(route.solver, solvers.Covariance):
        return route, known
    width = max(shape[1] for shape in shapes)
    known = [item and (Thin(with_columns(item[0].factor, width)), item[1]) for item in known]
    return dataclasses.replace(route, solver=solvers.Covariance(width)), known


def check_norm(route: Route, order: float) -> None:
    if route.solver.thin and order != 2:
        raise ValueError(
            "`rank` and method='covariance' give the Frobenius norm only. "
            "For another `norm`, use method='cholesky' without `rank`."
        )


def check_same(owner: str, held: dict[str, Any], given: dict[str, Any]) -> None:
    """Refuse settings that are not provably those that a stored object was made with."""
    for name, value in given.items():
        unset = value is None or (name == "method" and value == "auto")
        if not unset and not same_setting(held.get(name), value):
            fault = "differs here" if is_concrete(held, value) else "cannot be checked under `jit`"
            raise ValueError(
                f"`{name}` was fixed when the {owner} was made, and {fault}. Leave `{name}` out "
                f"of this call, or make the {owner} again."
            )


def same_setting(a: Any, b: Any) -> bool:
    """Whether two settings are provably equal, up to float32 rounding and freezing."""
    if a is b:
        return True
    if a is None or b is None or not is_concrete(a, b):
        return False
    if callable(a) or callable(b):
        flat: Any = [jax.tree.flatten(thawed(as_kernel(kernel))) for kernel in (a, b)]
        (ours, structure), (theirs, other) = flat
        return structure == other and all(
            same_setting(u, v) if eqx.is_array(u) else u == v
            for u, v in zip(ours, theirs, strict=True)
        )
    if isinstance(a, str | int) or isinstance(b, str):
        return bool(a == b)
    a, b = np.ravel(a), np.ravel(b)
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-6, atol=0)
