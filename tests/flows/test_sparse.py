import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ukpjax import kernels
from ukpjax._flows.sparse import Sparse, training_gram


def dictionary(width):
    scales = np.linspace(1, 2, width) * width**0.5
    terms = [kernels.Linear(), kernels.Gaussian(scales), kernels.Matern32(3.0)]
    terms += [kernels.RationalQuadratic(scales, 0.7), kernels.Matern12(2 * scales)]
    terms += [kernels.Laplace(9.0), lambda x, y: jnp.full((len(x), len(y)), jnp.nan)]
    return kernels.Dictionary(terms, [0.3, 0.0, 0.5, 0.7, 0.4, 0.2, 0.0])


@pytest.mark.parametrize("width", [2, 6, 40])
def test_values_and_gradients_are_those_of_the_surviving_terms(width, x64):
    rng = np.random.default_rng(width)
    x, weights, whole = rng.normal(size=(9, width)), rng.normal(size=(9, 9)), dictionary(width)
    x[1] = x[0]

    @eqx.filter_jit
    def results(whole, kept):
        ours = eqx.filter_value_and_grad(lambda k: jnp.sum(weights * training_gram(k, x)))(whole)
        plain = eqx.filter_value_and_grad(lambda k: jnp.sum(weights * k(x)))(kept)
        return ours, plain, [(k(x, x[:4] + 1), k.diag(x)) for k in (Sparse(whole), kept)]

    (value, slopes), (expected, plain), grams = jax.device_get(results(whole, whole.pruned()))
    kept = np.flatnonzero(whole.theta)
    ours = value, slopes.raw_theta[kept], [slopes.terms[i] for i in kept], grams[0]
    theirs = expected, plain.raw_theta, plain.terms, grams[1]
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-7)
    assert not slopes.terms[1].log_lengthscale.any()
