"""Kernels of one's own: a period, a differential equation, gradients as data, and images."""

import dataclasses
import warnings
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import qmc
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, ExpSineSquared, WhiteKernel

import ukpjax
from experiments import Count, Output, Positive
from experiments.shared import datasets
from ukpjax import kernels

_PERIOD = 12.42
# The borehole function's eight inputs (Morris, Mitchell and Ylvisaker, 1993).
_LOW = np.array([0.05, 100, 63070, 990, 63.1, 700, 1120, 9855])
_HIGH = np.array([0.15, 50000, 115600, 1110, 116, 820, 1680, 12045])


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    repeats: Count
    periods: tuple[Positive, ...]  # To start from, as multiples of the true one.
    lengthscales: tuple[Positive, ...]  # To start from.
    poisson_rows: Count
    borehole_points: Count
    digits: Count


def run(config: Config, out: Output) -> dict[str, Any]:
    figure, axes = plt.subplots(1, 4, figsize=(15, 3.4), layout="constrained")
    results = {}
    for part, ax in zip((_tide, _poisson, _borehole, _digits), axes, strict=True):
        name = part.__name__.strip("_")
        results[name] = part(config, ax)
        for label, values in results[name].items():
            print(f"{name:9}{label:34}", *(f"{value:9.3g}" for value in values), flush=True)
    out.figure("physics", figure)
    return results


def _tide(config: Config, ax: Any) -> dict[str, list[float]]:
    """For each start, the worst of the repeats."""

    def tide(t: np.ndarray) -> np.ndarray:
        return np.sin(2 * np.pi * t / _PERIOD) + 0.5 * np.cos(4 * np.pi * t / _PERIOD)

    later, found = np.linspace(200, 260, 300), []
    for seed in range(config.seed, config.seed + config.repeats):
        rng = np.random.default_rng(seed)
        t = rng.uniform(0, 200, 150)
        y = tide(t) + 0.1 * rng.normal(size=150)
        for start in _PERIOD * np.array(config.periods):
            model = ukpjax.fit(t, y, kernels.Periodic(period=start), key=jax.random.key(seed))
            peer = _peer(ExpSineSquared(periodicity=start), t[:, None], y)
            periods = model.kernel.terms[0].period, peer.kernel_.k1.k2.periodicity
            means = model.predict(later), peer.predict(later[:, None])
            found += [abs(period / _PERIOD - 1) for period in periods]
            found += [_rmse(mean, tide(later)) for mean in means]
    ax.plot(t[t > 160], y[t > 160], ".", color="grey", label="data")
    ax.plot(later, tide(later), color="black", lw=3, alpha=0.25, label="truth")
    ax.plot(later, means[0], label="fit")
    ax.plot(later, means[1], "--", label="scikit-learn")
    ax.set(title=f"The tide, from a period {config.periods[-1] - 1:+.0%} off", xlabel="hours")
    ax.legend(ncols=2, loc="upper center", fontsize=8)
    ax.set_ylim(top=1.6)
    worst = np.reshape(found, (config.repeats, -1, 4)).max(axis=0).T.tolist()
    labels = "period's error", "period's error, scikit-learn", "RMSE", "RMSE, scikit-learn"
    return dict(zip(labels, worst, strict=True))


def _value(f: Any, x: jax.Array) -> jax.Array:
    return f(x)


def _laplacian(f: Any, x: jax.Array) -> jax.Array:
    return jnp.trace(jax.hessian(f)(x))


def _slope(axis: int, f: Any, x: jax.Array) -> jax.Array:
    return jax.grad(f)(x)[axis]


def _poisson(config: Config, ax: Any) -> dict[str, list[float]]:
    """Δu is given inside the unit square, and u on its edge, which has a fifth of the rows."""

    def solution(x: np.ndarray) -> np.ndarray:
        return np.sin(np.pi * x[:, 0]) * np.sin(2 * np.pi * x[:, 1]) + np.exp(x.sum(axis=1))

    side = np.linspace(0, 1, config.poisson_rows // 20, endpoint=False)
    edge = np.r_[np.c_[side, 0 * side], np.c_[0 * side + 1, side]]
    edge = np.r_[edge, 1 - edge]
    inside = np.random.default_rng(config.seed).uniform(size=(config.poisson_rows - len(edge), 2))
    source = (2 + 5 * np.pi**2) * np.exp(inside.sum(axis=1)) - 5 * np.pi**2 * solution(inside)
    rows, y = np.r_[_measuring(edge, 0), _measuring(inside, 1)], np.r_[solution(edge), source]
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 50)] * 2), axis=-1).reshape(-1, 2)
    results: dict[str, list[float]] = {"largest error": [], "coverage": []}
    for start in config.lengthscales:
        kernel = kernels.Measured(kernels.Gaussian(start), [_value, _laplacian])
        model = ukpjax.fit(rows, y, kernel, key=jax.random.key(config.seed))
        mean, std = model.predict(_measuring(grid, 0), return_std=True)
        errors = np.abs(np.asarray(mean, float) - solution(grid))
        results["largest error"].append(errors.max())
        results["coverage"].append(np.mean(errors <= 1.96 * np.asarray(std)))
    image = ax.imshow(errors.reshape(50, 50), origin="lower", extent=(0, 1, 0, 1))
    ax.figure.colorbar(image, ax=ax)
    ax.set(title="Poisson's equation: the error")
    return results


def _flow(unit: jax.Array) -> jax.Array:
    well, reach, upper, head, lower, foot, length, conductivity = _LOW + unit * (_HIGH - _LOW)
    ratio = jnp.log(reach / well)
    resistance = 1 + 2 * length * upper / (ratio * well**2 * conductivity) + upper / lower
    return 2 * np.pi * upper * (head - foot) / (ratio * resistance)


def _borehole(config: Config, ax: Any) -> dict[str, list[float]]:
    """RMSE on each Latin hypercube."""
    gaussian = kernels.Gaussian(np.ones(8))
    measured = kernels.Measured(gaussian, [_value, *(partial(_slope, i) for i in range(8))])
    results: dict[str, list[float]] = {}
    for seed in range(config.seed, config.seed + config.repeats):
        x = qmc.LatinHypercube(8, seed=seed).random(config.borehole_points)
        test, key = np.random.default_rng(seed).uniform(size=(1000, 8)), jax.random.key(seed)
        with jax.enable_x64():
            y, slopes = map(np.asarray, jax.vmap(jax.value_and_grad(_flow))(x))
            truth = np.asarray(jax.vmap(_flow)(test))
        rows = np.vstack([_measuring(x, i) for i in range(9)])
        model = ukpjax.fit(rows, np.r_[y, slopes.T.ravel()], measured, key=key)
        means = {
            "with gradients": model.predict(_measuring(test, 0)),
            "values only": ukpjax.fit(x, y, gaussian, key=key).predict(test),
            "scikit-learn": _peer(RBF(np.ones(8)), x, y).predict(test),
        }
        for label, mean in means.items():
            results.setdefault(label, []).append(_rmse(mean, truth))
    for label, errors in results.items():
        ax.semilogy([label] * len(errors), errors, "o")
    ax.set(title=f"Borehole, from {config.borehole_points} points", ylabel="RMSE", xmargin=0.25)
    return results


def _digits(config: Config, ax: Any) -> dict[str, list[float]]:
    """Regression on one-hot labels: the accuracy, and what 95% intervals cover."""
    pixels, labels = datasets.digits()
    images, y, n = pixels.reshape(-1, 1, 8, 8), np.eye(10)[labels], config.digits
    keys = jax.random.split(jax.random.key(config.seed), 3)
    layers = [eqx.nn.Conv2d(1, 8, 3, key=keys[0]), eqx.nn.Lambda(jax.nn.gelu)]
    layers += [eqx.nn.Conv2d(8, 8, 3, key=keys[1])]
    deep = kernels.Warped(kernels.Gaussian(), eqx.nn.Sequential(layers))
    model, peer = ukpjax.fit(images[:n], y[:n], deep, key=keys[2]), _peer(RBF(3), pixels[:n], y[:n])
    moments = {
        "deep kernel": model.predict(images[n:], return_std=True),
        "scikit-learn": peer.predict(pixels[n:], return_std=True),
    }
    results = {}
    ax.plot([0.5, 1], [0.5, 1], color="grey", lw=0.5)
    for label, (mean, std) in moments.items():
        z = np.abs(np.asarray(mean) - y[n:]) / np.asarray(std)
        covered = [np.mean(z <= reach) for reach in (0.674, 1.282, 1.645, 1.96, 2.576)]
        ax.plot([0.5, 0.8, 0.9, 0.95, 0.99], covered, "o-", label=label)
        results[f"accuracy, coverage: {label}"] = [
            np.mean(mean.argmax(1) == labels[n:]),
            covered[3],
        ]
    ax.set(title="Digits as images", xlabel="stated level", ylabel="covered")
    ax.legend()
    return results


def _measuring(points: np.ndarray, operator: int) -> np.ndarray:
    return np.c_[points, np.full(len(points), operator)]


def _peer(kernel: Any, x: np.ndarray, y: np.ndarray) -> Any:
    """scikit-learn's Gaussian process, with a learned amplitude and noise."""
    whole = ConstantKernel() * kernel + WhiteKernel(0.1, (1e-10, 10))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return GaussianProcessRegressor(whole, normalize_y=True).fit(x, y)


def _rmse(mean: Any, truth: np.ndarray) -> float:
    return float(np.sqrt(np.mean((np.asarray(mean) - truth) ** 2)))
