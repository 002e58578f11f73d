"""Whether a computed distance means anything: collapse of the estimate, and rounding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ukpjax._door import warn
from ukpjax._linalg.memory import device_memory
from ukpjax._linalg.products import matmul

_SATURATED = 0.8  # Effective dimension over n.
_ISOLATED = 0.01  # Squared similarity of a row to all others, over that to itself.
_FLAT = 1e-5  # How far the mean of K falls below its diagonal.
_NOISY = 0.01  # Rounding adds in quadrature, so this share of a distance moves it by under 1e-3.

UNREFINED = (
    "Float32 rounding may be over 0.1% of this distance, and there is no float64 or too little "
    "memory to check it with. Raise `lam`, use method='cholesky', or use fewer rows."
)


class Health(NamedTuple):
    """What factoring one representation at one λ revealed about it."""

    dimension: Array
    """The effective dimension `tr H`."""
    rounding: Array
    """The likely Frobenius norm of the rounding error in `H`."""
    stiffness: Array
    """`tr S / λ`, a bound on the condition number."""
    overlap: Array
    contrast: Array


def sampled(n: int) -> slice:
    """A few rows of an n × n matrix, which tell enough about its health."""
    return slice(0, n, n // 64 | 1)


def gram_shape(s: Float[Array, "n n"], weights: Array, varies: Array) -> tuple[Array, Array]:
    """`overlap` and `contrast` of `S`: near 0 when K is the identity, and when it is constant."""
    some, roots = sampled(len(s)), jnp.sqrt(weights)
    rows, own = s[some], jnp.diagonal(s)[some]
    overlap = jnp.square(rows).sum() / jnp.square(own).sum() - 1
    contrast = 1 - matmul(roots[some], matmul(rows, roots)) / own.sum()
    return overlap, jnp.where(varies, contrast, 1)


def collapses(health: Health, names: list[str], n: int, lam: np.ndarray) -> list[str]:
    """Why the estimate collapses, if it does. Fields of `health` have shape (len(names), L)."""
    found = []
    if (hits := np.argwhere(health.overlap < _ISOLATED)).size:
        found.append(
            f"The Gram matrix of `{names[hits[0, 0]]}` is nearly the identity, so all such "
            "representations look alike. Use a larger lengthscale, or `normalize=True`."
        )
    elif (hits := np.argwhere(health.dimension > _SATURATED * n)).size:
        i, j = hits[0]
        found.append(
            f"At lam={lam[j]:.3g}, `{names[i]}` has effective dimension "
            f"{health.dimension[i, j]:.1f} on {n} rows: it fits any labels, so the distance is "
            "far too small. Use a larger `lam` or more rows."
        )
    if (hits := np.argwhere(np.abs(health.contrast) < _FLAT)).size:
        found.append(
            f"The Gram matrix of `{names[hits[0, 0]]}` is nearly constant, so all such "
            "representations look alike. Use a smaller lengthscale, or `normalize=True`."
        )
    return found


def doubtful(squares: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """Where rounding may have moved a distance by 1e-3 of itself. Equal inputs give exactly 0."""
    return ~(rounding <= _NOISY * np.sqrt(np.abs(squares))) & (squares != 0)


def can_refine(dtype: np.dtype, needed: int, limit: float | None = None) -> bool:
    """Whether there is float64 to fall back on, and twice the bytes that float32 `needed`."""
    fits = 2 * needed <= (device_memory() if limit is None else limit)
    return fits and dtype == np.float32 and jax.default_backend() in ("cpu", "gpu")


def check_factored(squares: np.ndarray, health: Health, names: list[str]) -> None:
    """Refuse the NaN that a failed factorisation leaves."""
    if not np.isfinite(squares).all():
        broken = np.argwhere(~np.isfinite(health.dimension))
        name = f"`{names[broken[0, 0]]}`" if broken.size else "a representation"
        raise ValueError(
            f"The Gram matrix of {name} cannot be factored: `kernel` overflows on it or is not "
            "positive definite, or `lam` is too small. Check the kernel, use `normalize=True`, "
            "or raise `lam`."
        )


def report(
    squares: np.ndarray, health: Health, names: list[str], n: int, lam: np.ndarray, dtype: np.dtype
) -> None:
    """Refuse a failed factorisation, and warn of an estimate that cannot be trusted."""
    check_factored(squares, health, names)
    for message in collapses(health, names, n, lam):
        warn(message)
    if (health.stiffness * np.finfo(dtype).eps > 1).any():
        warn(
            f"lam={lam.min():.3g} is below what {np.dtype(dtype).name} resolves for this kernel, "
            "so results under `jit` or `grad` will be noise or NaN. Raise `lam`"
            + (", or enable float64." if dtype == np.float32 else ".")
        )
