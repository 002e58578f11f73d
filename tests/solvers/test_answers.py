"""Every solver's answers, and their slopes, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from tests import oracles
from ukpjax import kernels, solvers
from ukpjax.kernels._gram import Gram
from ukpjax.solvers.features import landmark_rows

X, QUERIES, Y = np.random.default_rng(0).normal(size=(3, 20, 3))
RIDGE = 0.3


def rough(a, b, scale):
    return np.exp(-cdist(a, b) / scale)


def linear(a, b, scale):
    return a @ b.T / scale**2


def nystrom(a, b, scale):
    marks = X[landmark_rows(20, 8)]
    return rough(a, marks, scale) @ np.linalg.solve(
        rough(marks, marks, scale), rough(marks, b, scale)
    )


CASES = {
    "cholesky": (solvers.Cholesky(), kernels.Matern12, rough),
    "eigh": (solvers.Eigh(), kernels.Matern12, rough),
    "covariance": (solvers.Covariance(3), kernels.Linear, linear),
    "nystrom": (solvers.Nystrom(8), kernels.Matern12, nystrom),
}


def expected(gram, scale, ridge):
    k, cross = gram(X, X, scale), gram(X, QUERIES, scale)
    inverse = np.linalg.inv(k + ridge * np.eye(20))
    return {
        "solve": inverse @ Y,
        "whiten": Y.T @ inverse @ Y,
        "logdet": -np.linalg.slogdet(inverse)[1],
        "inverse": inverse,
        "inverse_diagonal": np.diag(inverse),
        "smoother": k @ inverse @ Y,
        "mean": cross.T @ inverse @ Y,
        "explained": cross.T @ inverse @ cross,
    }


@pytest.mark.parametrize("case", CASES)
def test_answers_and_their_slopes(case, x64):
    solver, family, oracle = CASES[case]

    def answers(t):
        gram = Gram(family(2 + t), jnp.asarray(X))
        found = solver(gram, RIDGE + t)
        cross, posterior = gram.kernel(solver.support(gram), QUERIES), found.posterior(Y)
        whitened, seen = found.whiten(Y), posterior.whitener @ cross
        return {
            "solve": found.solve(Y),
            "whiten": whitened.T @ whitened,
            "inverse": found.inverse(),
            "inverse_diagonal": found.inverse_diagonal(),
            "smoother": found.smoother().apply(Y),
            "mean": cross.T @ posterior.weights,
            "explained": seen.T @ seen,
        } | ({"logdet": found.logdet()} if case == "cholesky" else {})

    values, slopes = jax.jit(lambda t: jax.jvp(answers, (t,), (1.0,)))(0.0)
    for name in values:
        value = expected(oracle, 2, RIDGE)[name]
        slope = oracles.slope(lambda t, name=name: expected(oracle, 2 + t, RIDGE + t)[name], 0, 1)
        np.testing.assert_allclose(values[name], value, atol=1e-10, err_msg=name)
        np.testing.assert_allclose(slopes[name], slope, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("kernel", "width", "ridges", "chosen"),
    [
        (kernels.Gaussian(), 10, 1, solvers.Cholesky),
        (kernels.Gaussian(), 10, 30, solvers.Eigh),
        (kernels.Linear(), 10, 30, solvers.Covariance),
        (kernels.Linear(), 2000, 1, solvers.Cholesky),
    ],
)
def test_auto_takes_the_cheapest(kernel, width, ridges, chosen):
    assert type(solvers.named("auto", solvers.Task(kernel, 1000, width, ridges))) is chosen
