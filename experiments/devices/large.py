"""Jobs that a CPU could not run, compiled from their shapes alone.

Each takes the devices, and gives its size and, for each route, a function that finds its programs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import ukpjax
from experiments.devices.replay import Program, traced
from ukpjax import kernels

Routes = tuple[str, dict[str, Callable[[], list[Program]]]]
_GRID = np.geomspace(1e-3, 1, 30)


def _routes(routes: dict[str, Any], shapes: list[tuple[int, ...]], devices: list[Any]) -> Any:
    data = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    return {name: partial(traced, f, data, devices[0].platform) for name, f in routes.items()}


def all_pairs(devices: list[Any], count: int, rows: int, width: int) -> Routes:
    """Shapes have no values to choose a rank by, so deflation is given the one that is usual."""
    routes = {
        "exact": {},
        "cholesky": {"method": "cholesky"},
        "deflated, rank=256": {"tol": 1e-3, "rank": 256},
        "exact, in 16 matrices' memory": {"memory_limit": 64 * rows**2},
    }
    functions = {name: partial(_of_all, **options) for name, options in routes.items()}
    return f"{count} × {rows:,} × {width:,}", _routes(functions, [(rows, width)] * count, devices)


def _of_all(*reps: jax.Array, **options: Any) -> jax.Array:
    return ukpjax.pairwise(reps, **options)


def one_pair(devices: list[Any], rows: int = 5000, width: int = 256) -> Routes:
    """Here a memory check's claim is large enough to be tested."""

    def predict(x: jax.Array, queries: jax.Array) -> Any:
        return ukpjax.kernel_ridge(kernels.Gaussian(), x, x[:, 0]).predict(queries, return_std=True)

    routes = {
        "cholesky": partial(ukpjax.distance, method="cholesky"),
        "eigh": partial(ukpjax.distance, method="eigh"),
        "30 λ, cholesky": partial(ukpjax.distance, lam=_GRID, method="cholesky"),
        "30 λ, eigh": partial(ukpjax.distance, lam=_GRID, method="eigh"),
        "rank=2048": partial(ukpjax.distance, rank=2048),
        "Laplace": partial(ukpjax.distance, kernel=kernels.Laplace(16.0)),
        "kernel_ridge": predict,
    }
    return f"{rows:,} × {width}", _routes(routes, [(rows, width)] * 2, devices)


def sharded(devices: list[Any]) -> Routes:
    mesh = jax.sharding.Mesh(devices, ("batch",), axis_types=(jax.sharding.AxisType.Explicit,))

    def array(*shape: int, axes: tuple[str, ...] = ()) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            shape, np.float32, sharding=jax.NamedSharding(mesh, jax.P(*axes))
        )

    def penalty(weights: jax.Array, x: jax.Array, teacher: jax.Array) -> jax.Array:
        student = jax.numpy.matmul(x, weights, precision="highest")
        return ukpjax.alignment_loss(student, teacher, max_tokens=1024)

    batch = array(64, 512, 1024, axes=("batch",))
    routes = {
        "training step, 64 × 512 × 1,024": (jax.grad(penalty), [array(1024, 1024), batch, batch]),
        "pairwise, 48 × 5,000 × 256": (partial(_of_all, mesh=mesh), [array(5000, 256)] * 48),
    }
    return f"{len(devices)} devices", {
        name: lambda name=name, call=call: [Program.of(name, *call, {})]
        for name, call in routes.items()
    }


JOBS: dict[str, Callable[[list[Any]], Routes]] = {
    "large-pair": one_pair,
    "paper": partial(all_pairs, count=50, rows=5000, width=256),
    "language-model": partial(all_pairs, count=32, rows=16_384, width=4096),
    "sharded": sharded,
}
