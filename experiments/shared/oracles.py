"""The library's results from their definitions, in NumPy float64, sharing no code with it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist


def layer(n: int, width: int, seed: int) -> np.ndarray:
    """A random ReLU layer in float32. Layers of one `n` see the same inputs."""
    inputs = np.random.default_rng(n).normal(size=(n, 16))
    weights = np.random.default_rng([seed, width]).normal(size=(16, width))
    return np.maximum(inputs @ weights, 0).astype(np.float32)


def nearby(x: np.ndarray, noise: float) -> np.ndarray:
    return (x + noise * x.std() * np.random.default_rng(7).normal(size=x.shape)).astype(x.dtype)


def normalized(x: Any) -> np.ndarray:
    x = np.asarray(x, np.float64).reshape(len(x), -1)
    x = x - x.mean(axis=0)
    return x / (np.sqrt((x**2).sum(axis=1).mean()) or 1)


def gaussian(x: np.ndarray, lengthscale: float = 1.0) -> np.ndarray:
    return np.exp(-cdist(x, x, "sqeuclidean") / (2 * lengthscale**2))


def linear(x: np.ndarray) -> np.ndarray:
    return x @ x.T


def smoother(
    x: Any, lam: float = 1e-2, gram: Callable[..., Any] = gaussian, normalize: bool = True
) -> np.ndarray:
    k = gram(normalized(x) if normalize else np.asarray(x, np.float64))
    return np.linalg.solve(k + len(k) * lam * np.eye(len(k)), k)


def distance(a: Any, b: Any, lam: float = 1e-2, norm: Any = "fro", **options: Any) -> float:
    return np.linalg.norm(smoother(a, lam, **options) - smoother(b, lam, **options), norm)


def slope(function: Callable[[Any], Any], x: Any, direction: Any, step: float = 1e-5) -> Any:
    """A central difference."""
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)
