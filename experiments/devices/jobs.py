"""The main jobs, each with its routes, its baseline and its float64 oracle.

An entry of `JOBS` adds a job to `make device-check` and to each target that compiles.
"""

import argparse
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ukpjax
from experiments.bench.gradient import through_eigh
from experiments.devices import baselines
from experiments.shared import oracles
from ukpjax import kernels
from ukpjax._linalg.programs import compiled

ROWS = 1024
_WIDTH, _LAM, _NUGGET = 64, 1e-2, 1e-2
_GRID = np.geomspace(1e-3, 1, 12)
_EXACT = 1e-3  # What the manual promises of float32.
# Each route's arguments, and the relative error that it is allowed.
_ROUTES: dict[str, tuple[dict[str, Any], float]] = {
    "auto": ({}, _EXACT),
    "cholesky": ({"method": "cholesky"}, _EXACT),
    "eigh": ({"method": "eigh"}, _EXACT),
    "covariance": ({"method": "covariance"}, _EXACT),
    "rank=512": ({"rank": 512}, 0.05),
    "tol=0.01": ({"tol": 1e-2}, 1e-2),
    "tol=0.01, rank=256": ({"tol": 1e-2, "rank": 256}, 0.05),  # A slope is less close than a value.
}
_DENSE = ("auto", "cholesky", "eigh")


@dataclasses.dataclass(frozen=True)
class Route:
    """One way to do a job, and the relative error that it is allowed.

    If it `trains`, a GPU must take the steps without waiting for the host.
    """

    call: Callable[[], Any]
    limit: float = _EXACT
    trains: bool = False


@dataclasses.dataclass(frozen=True)
class Job:
    """One computation. Building it does no work: that waits in the calls.

    `read` turns the result of a route or of the baseline into the arrays that `oracle` gives.
    """

    size: str
    routes: dict[str, Route]
    baseline: tuple[str, Callable[[], Any]]
    oracle: Callable[[], Any]
    read: Callable[[Any], Any] = lambda result: result


def _layers(count: int, rows: int) -> np.ndarray:
    return np.stack([oracles.layer(rows, _WIDTH, seed) for seed in range(count)])


def _routes(function: Callable[..., Any], names: tuple[str, ...], *data: Any) -> dict[str, Route]:
    return {
        name: Route(partial(function, *data, **_ROUTES[name][0]), _ROUTES[name][1])
        for name in names
    }


def _exact(reps: Any, lam: Any = _LAM, linear: bool = False) -> np.ndarray:
    """The distance for each λ and pair."""
    gram, table = oracles.linear if linear else oracles.gaussian, []
    for value in np.atleast_1d(lam):
        smoothers = [oracles.smoother(x, value, gram) for x in reps]
        table.append([np.linalg.norm(a - b) for a, b in itertools.combinations(smoothers, 2)])
    return np.array(table)


def distance(
    rows: int, routes: tuple[str, ...], lam: Any = _LAM, linear: bool = False, near: bool = False
) -> Job:
    reps = _layers(2, rows)
    if near:  # Rounded products show here first.
        reps[1] = oracles.nearby(reps[0], 0.01)
    stack = jnp.asarray(reps)
    call = partial(ukpjax.distance, lam=lam, kernel=kernels.Linear() if linear else None)
    return Job(
        f"{rows} × {_WIDTH}",
        _routes(call, routes, *stack),
        ("published", partial(baselines.published, stack, jnp.atleast_1d(lam), linear)),
        partial(_exact, reps, lam, linear),
    )


@compiled
def _mapped_distance(a: jax.Array, b: jax.Array, **options: Any) -> jax.Array:
    return jax.vmap(partial(ukpjax.distance, **options))(a, b)


def batched(rows: int, routes: tuple[str, ...], linear: bool = False) -> Job:
    rows = min(rows, 256)  # The most that a TPU's eigen-solver takes as a batch.
    pairs = _layers(32, rows).reshape(16, 2, rows, _WIDTH)
    stack = jnp.asarray(pairs)
    call = partial(_mapped_distance, kernel=kernels.Linear() if linear else None)
    return Job(
        f"16 pairs, {rows} × {_WIDTH}",
        _routes(call, routes, stack[:, 0], stack[:, 1]),
        ("published", partial(baselines.published_batch, stack, jnp.array([_LAM]), linear)),
        lambda: np.array([_exact(pair, linear=linear) for pair in pairs]),
    )


@compiled
def _distance_gradient(a: jax.Array, b: jax.Array, **options: Any) -> Any:
    return jax.value_and_grad(partial(ukpjax.squared_distance, **options))(a, b)


def gradient(rows: int, routes: tuple[str, ...] = (*_DENSE, "rank=512")) -> Job:
    a, b = _layers(2, rows)
    directions = np.random.default_rng(0).normal(size=(4, *a.shape))
    on_device = jnp.asarray(a), jnp.asarray(b)
    plain = jax.jit(jax.value_and_grad(partial(through_eigh, lam=_LAM)))

    def oracle() -> Any:
        other = oracles.smoother(b)

        def square(x: np.ndarray) -> float:
            return np.square(oracles.smoother(x) - other).sum()

        return square(a), np.array([oracles.slope(square, a, d) for d in directions])

    return Job(
        f"{rows} × {_WIDTH}",
        _routes(_distance_gradient, routes, *on_device),
        ("autodiff through eigh", partial(plain, *on_device)),
        oracle,
        lambda result: (result[0], np.tensordot(directions, np.asarray(result[1]))),
    )


def torch_loss(rows: int) -> Job:
    """`gradient`, through PyTorch: on its last GPU, which need not be JAX's default, if any."""
    a, b = _layers(2, rows)
    twin = gradient(rows)

    def backward(ours: bool) -> Any:
        import torch

        from ukpjax.torch import squared_distance

        count = torch.cuda.device_count()
        x, y = (torch.tensor(x, device=f"cuda:{count - 1}" if count else "cpu") for x in (a, b))
        loss = squared_distance if ours else partial(baselines.in_torch, torch, lam=_LAM)
        (value := loss(x.requires_grad_(), y)).backward()
        return value.item(), x.grad

    return dataclasses.replace(
        twin,
        routes={"defaults": Route(partial(backward, True))},
        baseline=("PyTorch's own operations", partial(backward, False)),
        read=lambda result: twin.read((result[0], result[1].cpu())),
    )


def pairwise(rows: int, routes: tuple[str, ...], count: int, lam: Any = _LAM) -> Job:
    reps = _layers(count, rows)
    stack, (i, j) = jnp.asarray(reps), np.triu_indices(count, 1)

    def above_diagonal(stack: jax.Array, **options: Any) -> np.ndarray:
        return np.asarray(ukpjax.pairwise(stack, lam=lam, **options))[..., i, j]

    return Job(
        f"{count} × {rows} × {_WIDTH}",
        _routes(above_diagonal, routes, stack),
        ("published", partial(baselines.published, stack, jnp.atleast_1d(lam))),
        partial(_exact, reps, lam),
    )


def fingerprint(rows: int) -> Job:
    reps = _layers(2, 3 * rows)
    stack = jnp.asarray(reps)
    return Job(
        f"{3 * rows} × {_WIDTH}",
        {"defaults": Route(lambda: ukpjax.distance(*map(ukpjax.fingerprint, stack)), 0.05)},
        ("exact `distance`", partial(ukpjax.distance, *stack)),
        partial(_exact, reps),
    )


def _table(rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (rows, 4))
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + 0.1 * rng.normal(size=rows)
    return x.astype(np.float32), y.astype(np.float32)


def flow_step(rows: int) -> Job:
    x, y = _table(rows // 2)
    logs = np.log(np.outer([0.5, 1, 2], np.ones(4)))
    optimizer = optax.sgd(1.0)  # Its step is the gradient.
    kernel = kernels.Dictionary([kernels.Gaussian(scale) for scale in np.exp(logs)])
    state, batch = ukpjax.flow_init(kernel, optimizer=optimizer), (jnp.asarray(x), jnp.asarray(y))

    @compiled
    def step(state: Any, x: jax.Array, y: jax.Array) -> Any:
        state, loss = ukpjax.flow_step(state, x, y, optimizer=optimizer, nugget=_NUGGET)
        return loss, jnp.log(jnp.stack([term.lengthscale for term in state.kernel.terms])) - logs

    def rho(logs: np.ndarray) -> float:
        gram = np.mean([oracles.gaussian(x / scale) for scale in np.exp(logs)], axis=0)
        return oracles.rho(gram, y.astype(np.float64), _NUGGET)

    axes = np.eye(logs.size).reshape(-1, *logs.shape)
    return Job(
        f"{len(x)} × 4, 3 kernels",
        {"defaults": Route(partial(step, state, *batch))},
        ("autodiff through two solves", partial(baselines.rho_step, logs, *batch, _NUGGET)),
        lambda: (rho(logs), -np.array([oracles.slope(rho, logs, axis) for axis in axes])),
    )


def predict(rows: int) -> Job:
    data = (*_table(rows), _table(4 * rows, seed=1)[0])
    x, y, queries = map(jnp.asarray, data)

    def solve_and_predict(**options: Any) -> Any:
        ridge = ukpjax.kernel_ridge(kernels.Gaussian(), x, y, nugget=_NUGGET, **options)
        return ridge.predict(queries, return_std=True)

    return Job(
        f"{rows} × 4, {len(queries)} queries",
        {
            "defaults": Route(solve_and_predict),
            "tol=1e-4": Route(partial(solve_and_predict, tol=1e-4), 0.1),
        },
        ("Cholesky", partial(baselines.ridge, x, y, queries, _NUGGET)),
        partial(oracles.ridge, *data, _NUGGET),
    )


def _fitted(x: Any, y: Any, queries: Any, **options: Any) -> Any:
    return ukpjax.fit(x, y, key=jax.random.key(0), **options).predict(queries, return_std=True)


def fit(rows: int) -> Job:
    """The two learn different kernels, so they agree only as far as the data decide."""
    (x, y), queries = _table(rows), _table(256, seed=1)[0]
    ours = partial(_fitted, x, y, queries)

    def process() -> Any:
        return oracles.gaussian_process(x, y)(queries)

    return Job(
        f"{rows} × 4",
        {
            "defaults": Route(ours, 0.1, trains=True),
            "under jit": Route(partial(compiled(_fitted), x, y, queries), 0.1, trains=True),
            "rank=512": Route(partial(ours, rank=512), 0.1),
            "iterative": Route(partial(ours, memory_limit=max(12 * rows**2, 2000 * rows)), 0.1),
        },
        ("Gaussian process, SciPy", process),
        process,
    )


@compiled
def _mapped_fit(x: jax.Array, y: jax.Array, queries: jax.Array) -> Any:
    return jax.vmap(partial(_fitted, queries=queries))(x, y)


def batched_fit(rows: int) -> Job:
    tables, queries = [_table(rows // 2, seed) for seed in range(2, 6)], _table(256, seed=1)[0]
    x, y = map(np.stack, zip(*tables, strict=True))

    def processes() -> Any:
        return tuple(np.stack([oracles.gaussian_process(*table)(queries) for table in tables], 1))

    return Job(
        f"{len(x)} tables, {rows // 2} × 4",
        {"defaults": Route(partial(_mapped_fit, x, y, queries), 0.1, trains=True)},
        ("Gaussian process, SciPy", processes),
        processes,
    )


def forecast(rows: int) -> Job:
    """Fit the Hénon map and forecast it. The oracle is the map itself."""
    steps, series = 8, [0.0, 0.0]
    while len(series) < 100 + rows // 4 + steps:
        series.append(1 - 1.4 * series[-1] ** 2 + 0.3 * series[-2])
    past, future = np.split(np.array(series[100:]), [-steps])

    def ours() -> Any:
        return ukpjax.fit_forecaster(past, key=jax.random.key(0), delay=2).forecast(
            past, steps=steps
        )

    def process() -> Any:
        rule = oracles.gaussian_process(np.stack([past[:-2], past[1:-1]], axis=1), past[2:])
        path = list(past[-2:])
        for _ in range(steps):
            path.append(rule(np.array([path[-2:]]))[0][0])
        return np.array(path[2:])

    return Job(
        f"{len(past)} rows, {steps} steps",
        {"defaults": Route(ours, 0.01)},
        ("Gaussian process, SciPy", process),
        lambda: future,
    )


# Each takes the number of rows that sets its size. A job's first route is the one users get.
JOBS: dict[str, Callable[[int], Job]] = {
    "distance": partial(distance, routes=(*_DENSE, "rank=512")),
    "distance-near": partial(distance, routes=_DENSE, lam=1e-3, near=True),
    "distance-grid": partial(distance, routes=_DENSE, lam=_GRID),
    "distance-linear": partial(distance, routes=(*_DENSE, "covariance"), linear=True),
    "vmap": partial(batched, routes=_DENSE),
    "vmap-linear": partial(batched, routes=(*_DENSE, "covariance"), linear=True),
    "gradient": gradient,
    "torch": torch_loss,
    "pairwise": partial(pairwise, routes=(*_DENSE, "rank=512"), count=8),
    "pairwise-grid": partial(pairwise, routes=_DENSE, count=4, lam=_GRID),
    "tolerance": lambda rows: pairwise(2 * rows, ("tol=0.01", "auto"), count=3),
    "tolerance-gradient": lambda rows: gradient(2 * rows, ("tol=0.01, rank=256", "auto")),
    "fingerprint": fingerprint,
    "flow-step": flow_step,
    "predict": predict,
    "fit": fit,
    "vmap-fit": batched_fit,
    "forecast": forecast,
}


def parse_arguments(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None, names: list[str]
) -> Any:
    """Parse `argv`, with the choice of `jobs` and their `rows` added to the options."""
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(names)} (all)")
    parser.add_argument("--rows", type=int, help=f"the size ({ROWS}; twice that on an accelerator)")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.jobs if name not in names]:
        parser.error(f"no job is named {unknown[0]}; the jobs are {', '.join(names)}")
    if args.rows is not None and args.rows < 64:
        parser.error(f"--rows must be at least 64; got {args.rows}")
    args.jobs = args.jobs or names
    return args
