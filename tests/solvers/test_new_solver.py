"""A new solver is one file, such as this one, and both halves gain it."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ukpjax
from tests import oracles
from ukpjax.solvers import Factorisation, Solver

USES = []


class Singular(Factorisation):
    vectors: jax.Array
    values: jax.Array

    def __len__(self):
        return len(self.values)

    def whiten(self, y):
        return self.vectors.T @ y / jnp.sqrt(self.values + self.ridge)[:, None]

    def solve(self, y):
        return self.whitener().T @ self.whiten(y)


class BySVD(Solver):
    name: ClassVar[str] = "singular values"

    def decompose(self, read):
        USES.append(read.shape)
        return jnp.linalg.svd(read)[:2]

    def factor(self, shared, ridge):
        return Singular(ridge, *shared)


A, B = oracles.layer(32, 4, 0), oracles.layer(32, 4, 1)


def test_distance_and_pairwise_use_it():
    USES.clear()
    expected = oracles.distance(A, B)
    assert ukpjax.distance(A, B, method=BySVD.name) == pytest.approx(expected, rel=1e-4)
    assert ukpjax.pairwise([A, B], method=BySVD.name)[0, 1] == pytest.approx(expected, rel=1e-4)
    assert USES


def test_kernel_ridge_uses_it():
    USES.clear()
    gram = oracles.gaussian(np.float64(A))
    ridge = ukpjax.kernel_ridge(ukpjax.kernels.Gaussian(), A, B, nugget=0.1, method=BySVD.name)
    expected = gram @ np.linalg.solve(gram + 0.1 * np.eye(32), B)
    np.testing.assert_allclose(ridge.predict(A), expected, atol=1e-3)
    assert USES
