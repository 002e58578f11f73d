"""The tasks and the inputs on which two representations disagree."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float

from ukpjax._compare.comparisons import Comparison, Reference, comparison
from ukpjax._compare.precision import Table, refined, report
from ukpjax._compare.representations import unit
from ukpjax._compare.tolerance.refinement import within
from ukpjax._door import check_count, checked_labels
from ukpjax._linalg.batching import member
from ukpjax._linalg.programs import compiled
from ukpjax.kernels import Kernel
from ukpjax.kernels._profiles import safe_sqrt
from ukpjax.solvers.interface import column_sizes
from ukpjax.solvers.smoothers import Smoother


class _Fields(NamedTuple):
    tasks: Float[Array, "... k n"]
    gaps: Float[Array, "... k"]
    per_input: Float[Array, "... n"]


@jax.tree_util.register_pytree_with_keys_class
class Explanation(_Fields):
    """What `explain` returns. It unpacks as its first three fields. A grid of `lam` adds an axis.

    Attributes:
        tasks: (k, n) orthonormal label vectors, the largest gap first.
        gaps: `‖H_a y − H_b y‖` for each task `y`. The first is the operator norm.
        per_input: each input's share of the squared distance, which they sum to.
        label_gaps: `‖H_a y − H_b y‖ / ‖y‖` for each column `y` of `labels`, or None.
    """

    label_gaps: Float[Array, "..."] | None = None

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, label_gaps={self.label_gaps!r})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        names = (*self._fields, "label_gaps")
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "Explanation":
        made = cls(*children[:3])
        made.label_gaps = children[3]
        return made


def explain(
    a: ArrayLike | Reference,
    b: ArrayLike | Reference,
    *,
    k: int = 5,
    labels: ArrayLike | None = None,
    kernel: Kernel | None = None,
    lam: ArrayLike | None = None,
    normalize: bool | str | None = None,
    method: str = "auto",
    mask: ArrayLike | None = None,
    filter: str | None = None,
    rank: int | None = None,
    tol: float | None = None,
    memory_limit: float | None = None,
    mesh: Mesh | None = None,
) -> Explanation:
    """Find the `k` tasks on which kernel ridge predictions from `a` and `b` differ most.

    They are the leading eigenvectors of `H_a − H_b`; a lower rank gives fewer. Gaps and shares have
    gradients, but tasks do not. `labels` are tasks of your own, (n,) or (n, tasks), taken as they
    are. Other arguments are those of `distance`.
    """
    check_count(k, "k")
    both = comparison(
        {"a": a, "b": b}, kernel=kernel, lam=lam, normalize=normalize, method=method, mask=mask,
        filter=filter, rank=rank, tol=tol,
    )  # fmt: skip
    if labels is not None:
        labels = checked_labels(labels, {"a": a, "b": b}, both.rows[0], both.mask)
    both = within(both, tol, rank, memory_limit, mesh, least_rank=int(k))

    def explained(part: Comparison, *_: Any) -> Table:
        return _explain(part, labels, int(k))

    with both.effort():
        table = refined(explained(both), both, explained, both.memory(), memory_limit, tol)
    report(table, both, ["a", "b"])
    return table.extra


@partial(compiled, hurried=True)
def _explain(both: Comparison, labels: Array | None, k: int) -> Table:
    weights = both.weights()
    if labels is not None:
        labels = jnp.where(jnp.expand_dims(weights, range(1, labels.ndim)) == 0, 0, labels)
    out, health = both.over_grid(partial(_between, labels=labels, k=k), weights)
    squares = out.per_input.sum(axis=-1)[None, None]
    return Table(squares, health, out if both.grid else member(out, 0))


def _between(a: Smoother, b: Smoother, labels: Array | None, k: int) -> Explanation:
    tasks, images, per_input = a.differences(b, k)
    peaks = jnp.take_along_axis(tasks, jnp.abs(tasks).argmax(axis=0, keepdims=True), axis=0)
    found = Explanation((tasks * jnp.sign(peaks)).T, _lengths(images), per_input)
    if labels is not None:
        y = labels.reshape(len(labels), -1).astype(tasks.dtype)
        y = y / column_sizes(y)
        y = unit(y, jnp.square(y).sum(axis=0, keepdims=True))
        found.label_gaps = _lengths(a.apart(b, y)).reshape(labels.shape[1:])
    return found


def _lengths(columns: Float[Array, "n k"]) -> Float[Array, " k"]:
    return safe_sqrt(jnp.square(columns).sum(axis=0))
