import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

from ukpjax import kernels
from ukpjax._learn import solvers

N = 40
RNG = np.random.default_rng(0)
X, QUERIES = RNG.normal(size=(2, N, 2))
Y = np.sin(2 * X[:, :1]) + 0.2 * RNG.normal(size=(N, 1))
KERNEL = kernels.Dictionary([kernels.Matern12(2.0), kernels.Linear()], [1.0, 0.0])


def covariance(a, b, rank):
    def gram(a, b):
        return np.exp(-cdist(a, b) / 2)

    marks = X[:rank]
    return gram(a, marks) @ np.linalg.solve(gram(marks, marks), gram(marks, b))


@pytest.fixture(params=[N, 15], ids=["exact", "nystrom"])
def case(request, x64, monkeypatch):
    monkeypatch.setattr(solvers, "_CHUNK", 25)
    rank = request.param
    return rank, solvers.Exact(X, Y) if rank == N else solvers.LowRank(X, Y, rank)


def test_code_length_is_the_gaussian_density_at_its_best_scale(case):
    rank, solver = case
    nats, _, nugget = solver.score(KERNEL, 0.1)
    k = covariance(X, X, rank) + nugget * np.eye(N)
    scale = np.mean(Y * np.linalg.solve(k, Y))
    np.testing.assert_allclose(nats, -multivariate_normal(cov=scale * k).logpdf(Y[:, 0]), 1e-7)


def test_the_solution_matches_refitting_without_each_row(case):
    rank, solver = case
    solution, gram = solver.solve(KERNEL, 10.0), covariance(X, X, rank)

    def left_out(nugget):
        k = gram + nugget * np.eye(N)
        for i, rest in enumerate(~np.eye(N, dtype=bool)):
            weights = np.linalg.solve(k[rest][:, rest], k[rest, i])
            yield Y[i, 0] - weights @ Y[rest, 0], 1 + nugget - weights @ k[rest, i]

    nugget = float(solution.ridge.nugget)
    residuals, variances = np.transpose(list(left_out(nugget)))
    np.testing.assert_allclose(solution.residuals[:, 0], residuals, atol=1e-7)
    np.testing.assert_allclose(solution.variances, variances, atol=1e-7)
    for other in (nugget / 10, nugget * 10):
        assert solution.error < 1.002 * np.mean([r**2 for r, _ in left_out(other)])

    cross = covariance(X, QUERIES, rank)
    weights = np.linalg.solve(gram + nugget * np.eye(N), cross)
    mean, std = solution.ridge.predict(QUERIES, return_std=True)
    np.testing.assert_allclose(mean, weights.T @ Y, atol=1e-7)
    np.testing.assert_allclose(np.square(std)[:, 0], 1 - np.sum(weights * cross, 0), atol=1e-7)
