"""Representations of the same inputs made ready for comparison. Any may be factored already."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from ukpjax._compare import settings
from ukpjax._compare.fingerprints.fingerprint import Fingerprint
from ukpjax._compare.representations import common_dtype, for_device, row_weights
from ukpjax._compare.resolution import Health, check_factored
from ukpjax._compare.routes import Embedded, Route
from ukpjax._door import AnyArray, Named, aligned, checked_rows, is_concrete
from ukpjax._door.alignment import check_same_order, label_sums
from ukpjax._linalg.batching import side_by_side, stacked
from ukpjax._linalg.devices import check_memory, device_of
from ukpjax._linalg.programs import Effort, compiled, compiling, constant
from ukpjax._pytrees import Stored
from ukpjax.kernels import Kernel
from ukpjax.solvers import Eigh, Nystrom, Task, cheapest

_MATRICES = 8  # Matrices of the solver's size that one comparison holds at its peak.
# Entries of all the smoothers. Up to the first, optimising saves only a few ms a call.
_SMALL, _LARGE = 2**19, 2**25


class Reference(Stored):
    """A frozen representation that is factored already. Made by `reference`."""

    _rows: AnyArray
    _mask: AnyArray | None
    _route: Route
    _embedded: Embedded
    _grid: bool = eqx.field(static=True)
    _labels: AnyArray | None = None  # The `label_sums` of a frame.

    def _settings(self) -> dict[str, Any]:
        """The arguments of `reference` that make this one again."""
        route, solver = self._route, self._route.solver
        low_rank = isinstance(solver, Nystrom)
        return {
            "kernel": route.kernel,
            "lam": route.lam if self._grid else route.lam[0],
            "normalize": route.normalize,
            "method": "auto" if low_rank else solver.name,
            "mask": self._mask,
            "filter": getattr(solver, "filter", "tikhonov"),
            "rank": solver.rank if isinstance(solver, Nystrom) else None,
        }

    def _written(self) -> dict[str, Any]:
        if self._rows.ndim != 2:
            raise TypeError("`obj` holds a stack of references. Save them in a list instead.")
        # A solver's own arrays would tie the file format to it.
        return {"rep": self._rows, "_labels": self._labels} | self._settings()

    def __getstate__(self) -> dict[str, Any]:
        return self._written() if self._is_single(self._rows, 2) else dict(vars(self))

    @classmethod
    def _upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "method" in (old := vars(fields.get("_route", cls))):  # A pickle of release 0.1.
            lam, method = old["lam"], "auto" if old["rank"] else old["method"]
            changes = {"lam": lam if fields["_grid"] else lam[0], "method": method}
            fields = old | changes | {"rep": fields["_rows"], "mask": fields["_mask"]}
        elif "_route" in fields and fields["_rows"].ndim == 2:  # One of release 0.2.
            fields = {"rep": fields["_rows"]} | cls._settings(SimpleNamespace(**fields))  # type: ignore[arg-type]
        labels = {"_labels": fields.pop("_labels", None)}
        return (vars(reference(**fields)) if "rep" in fields else fields) | labels

    def __repr__(self) -> str:
        if not self._is_single(self._rows, 2):
            return super().__repr__()
        shown = {"shape": self._rows.shape} | self._settings() | {"mask": None}
        parts = [f"{name}={value}" for name, value in shown.items() if value is not None]
        return f"Reference({', '.join(parts)})"


class Comparison(NamedTuple):
    """Checked rows, their route, and for each representation its smoothers, if they are known."""

    route: Route
    rows: Sequence[AnyArray]
    mask: AnyArray | None
    known: Sequence[Embedded | None]
    grid: bool
    relative: bool = False

    @property
    def dtype(self) -> Any:
        return common_dtype(*self.rows)

    @property
    def sizes(self) -> tuple[int, int]:
        """How many representations, and how many λ."""
        return len(self.rows), len(self.route.lam)

    @property
    def kept(self) -> int:
        return len(self.rows[0]) if self.mask is None else int(np.sum(jax.device_get(self.mask)))

    def memory(self) -> int:
        """Bytes needed at the peak, for two representations."""
        n = len(self.rows[0])
        each = _MATRICES + 2 * isinstance(self.route.solver, Eigh)  # Two sets of eigenvectors.
        matrices = each * self.route.together(n, device_of(self.rows))
        return matrices * n * self.route.solver.columns(n) * self.dtype.itemsize

    def checked_size(self, remedy: str, limit: float | None = None, kept: int = 0) -> "Comparison":
        """Itself, unless it cannot fit in memory beside `kept` smoothers."""
        n = len(self.rows[0])
        needed = self.memory() + kept * n * self.route.solver.columns(n) * self.dtype.itemsize
        check_memory(needed, f"Comparing {n:,} rows", remedy, device_of(self.rows), limit)
        return self

    def task(self, m: int | None) -> Task:
        """Its sizes, for the first `m` representations against the rest, or all pairs."""
        (count, ridges), n = self.sizes, len(self.rows[0])
        width = max(x.shape[1] for x in self.rows)
        return Task(self.route.kernel, n, width, ridges, count, pair_count(count, m))

    def routed(self, **changes: Any) -> "Comparison":
        return self._replace(route=dataclasses.replace(self.route, **changes))

    def at(self, index: Any, m: int | None) -> "Comparison":
        """At some of its λ, by the exact solver that is cheapest for those."""
        part = self.routed(lam=self.route.lam[index])
        return part.routed(solver=cheapest(part.task(m)))

    def effort(self) -> AbstractContextManager[None]:
        """The scope to run it in, so that its programs get the effort that they repay."""
        (count, ridges), n = self.sizes, len(self.rows[0])
        entries = count * n * (ridges * n + max(x.shape[1] for x in self.rows) // 2)
        if entries <= _SMALL and is_concrete(self):
            return compiling(Effort.PLAIN)
        return compiling(Effort.TUNED if entries >= _LARGE else Effort.HURRIED)

    def weights(self) -> Array:
        return row_weights(self.mask, len(self.rows[0]), self.dtype)

    def among(self, members: Any) -> "Comparison":
        rows, known = ([items[i] for i in members] for items in (self.rows, self.known))
        return self._replace(rows=rows, known=known)

    def padded(self, thin: bool = False) -> "Comparison":
        """With masked rows added up to one of a few sizes, where that costs less than compiling.

        `thin` says that no n × n matrix is formed. Under a transformation, the caller sets shapes.
        """
        n = len(self.rows[0])
        columns = max(512, *(x.shape[1] for x in self.rows)) if thin else n
        if n * min(columns, n) ** 2 > 2048**3 or any(self.known) or not is_concrete(self):
            return self
        extra = padded_size(n) - n
        mask = np.ones(n, bool) if self.mask is None else self.mask
        return self._replace(rows=[_padded(x, extra) for x in self.rows], mask=_padded(mask, extra))

    def over_grid(self, function: Callable[..., Any], weights: Array) -> tuple[Any, Health]:
        """`function(*smoothers)` at each λ, and their health, with shape (representations, L)."""
        over = partial(Comparison._over_grid, function=function)
        return self.route.solver.running(over, self, weights)

    def _over_grid(self, weights: Array, function: Callable[..., Any]) -> tuple[Any, Health]:
        route = self.route
        fresh = [x for x, known in zip(self.rows, self.known, strict=True) if not known]
        shared = side_by_side(route.decompose, [route.prepare(x, weights) for x in fresh])

        def at(lam: Array, known: list[Any]) -> tuple[Any, Health]:
            made = iter(side_by_side(lambda one: route.at(one, lam), shared))
            smoothers, health = zip(*(ready or next(made) for ready in known), strict=True)
            if self.relative:
                pairs = zip(smoothers, health, strict=True)
                health = tuple(h.with_moments(s, weights) for s, h in pairs)
            return function(*smoothers), stacked(health)

        out, health = route.over_grid(at, weights, self.known)
        return out, jax.tree.map(jnp.transpose, health)


def pair_count(count: int, m: int | None) -> int:
    return count * (count - 1) // 2 if m is None else m * (count - m)


def padded_size(n: int) -> int:
    """The least of a few numbers of rows that holds `n`: 15 up to 2,048, then eight an octave."""
    step, most = 32, 64
    while most < n:
        step, most = 2 * step, most * (4 if most < 4096 else 2)
    return -(-n // step) * step


def _padded(x: AnyArray, extra: int) -> AnyArray:
    widths = ((0, extra), *[(0, 0)] * (x.ndim - 1))
    on_host = isinstance(x, np.ndarray) or (device_of(x).platform == "cpu" and not x.committed)
    return (np.pad if on_host else _pad)(x, widths) if extra else x  # NumPy compiles nothing.


_pad = compiled(jnp.pad)


def comparison(
    named: Named,
    *,
    lam: Any = None,
    mask: Any = None,
    order: float = 2,
    integrate: bool = False,
    pairs: int = 1,
    tol: float | None = None,
    relative: bool = False,
    **options: Any,
) -> Comparison:
    """Check representations and settings. A `Reference` among them brings its own settings."""
    if relative and order != 2:
        raise ValueError(
            "`relative=True` needs the Frobenius norm, the only one in which the distance between "
            "unrelated representations has a closed form. Drop `norm`."
        )
    if tol is not None:
        settings.check_tolerance(tol, options["method"], options["rank"])
        options["rank"] = None  # The route is the exact one, until a cheaper one is found.
    for name, rep in named.items():
        if isinstance(rep, Fingerprint):
            raise TypeError(f"`{name}` is a fingerprint, which keeps no rows. Pass the array.")
    frozen = {name: constant(rep) for name, rep in named.items() if isinstance(rep, Reference)}
    arrays = {name: frozen[name]._rows if name in frozen else rep for name, rep in named.items()}
    first = next(iter(frozen.values()), None)
    rows, keep = checked_rows(arrays, mask if first is None else first._mask)
    shapes = [x.shape for x in rows.values()]
    known = [frozen[name]._embedded if name in frozen else None for name in named]
    if first is None:
        values = settings.lam_grid(lam, integrate)
        route = settings.choose_route(shapes, lam=values, order=order, pairs=pairs, **options)
        grid = values.ndim > 0
    else:
        frames = dict(zip(named, aligned(arrays), strict=True))
        sums = {f"`{name}`": label_sums(getattr(x, "index", None)) for name, x in frames.items()}
        check_same_order(sums | {f"`{name}`": rep._labels for name, rep in frozen.items()})
        held, given = [r._settings() for r in frozen.values()], options | {"lam": lam, "mask": mask}
        both_ways = (pair for s in held[1:] for pair in [(held[0], s), (s, held[0])])
        for ours, theirs in [(held[0], given), *both_ways]:
            settings.check_same("reference", ours, theirs)
        route, grid = first._route, first._grid
        settings.lam_grid(route.lam, integrate)
        settings.check_norm(route, order)
        if tol is not None and isinstance(route.solver, Nystrom):
            raise ValueError("A reference made with `rank` cannot meet a `tol`. Pass the array.")
        route, known = settings.widened(route, shapes, known)
    ready = [for_device(x, keep, route.kernel, route.normalize) for x in rows.values()]
    return Comparison(route, ready, keep, known, grid, bool(relative))


def reference(
    rep: ArrayLike,
    *,
    kernel: Kernel | None = None,
    lam: ArrayLike | None = None,
    normalize: bool | str | None = None,
    method: str = "auto",
    mask: ArrayLike | None = None,
    filter: str | None = None,
    rank: int | None = None,
) -> Reference:
    """Factor a frozen representation once, with the settings of `distance`.

    The result stands in for its array in later comparisons, and brings those settings. It is a
    pytree that no gradient reaches. `save` stores its rows, and `load` factors them again.
    """
    one = comparison(
        {"rep": rep}, kernel=kernel, lam=lam, normalize=normalize, method=method, mask=mask,
        filter=filter, rank=rank,
    )  # fmt: skip
    one.checked_size(settings.SMALLER, kept=len(one.route.lam))
    # JAX may share a NumPy array's memory, and the caller may write to that later.
    one = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, one)
    with one.effort():
        smoothers, health = _embed(one)
    if is_concrete(health):
        check_factored(jax.device_get(health.dimension), jax.device_get(health), ["rep"])
    embedded = smoothers, jax.tree.map(lambda x: x[0], health)
    labels = label_sums(getattr(rep, "index", None))
    return constant(Reference(one.rows[0].copy(), one.mask, one.route, embedded, one.grid, labels))


@partial(compiled, hurried=True)
def _embed(one: Comparison) -> Embedded:
    return one.over_grid(lambda smoother: smoother, one.weights())
