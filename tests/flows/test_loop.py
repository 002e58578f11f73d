import equinox as eqx
import jax
import numpy as np
import pytest
from scipy.stats import chisquare

import ukpjax
from ukpjax._flows.loop import shuffled_rows
from ukpjax._linalg.programs import recording

DRAW = jax.jit(jax.vmap(lambda seed, n: shuffled_rows(seed, n, 7), (0, None)))
SEEDS = np.arange(5000, dtype=np.uint32)


@pytest.mark.parametrize("n", [7, 10, 1000, 2**31 - 1])
def test_batches_hold_distinct_rows_with_equal_chances(n):
    rows = np.asarray(DRAW(SEEDS, n), np.int64)
    assert 0 <= rows.min() <= rows.max() < n
    assert (np.diff(np.sort(rows)) > 0).all()
    bins = min(n, 10)
    for place in rows.T:
        assert chisquare(np.bincount(place * bins // n, minlength=bins)).pvalue > 1e-4


def test_every_pair_of_rows_is_as_likely_to_open_a_batch():
    rows = np.asarray(DRAW(SEEDS, 7))
    counts = np.bincount(7 * rows[:, 0] + rows[:, 1], minlength=49).reshape(7, 7)
    assert chisquare(counts[~np.eye(7, dtype=bool)]).pvalue > 1e-4


def test_a_step_on_many_rows_makes_no_array_of_their_number():
    x = np.random.default_rng(0).uniform(-3, 3, 123_457)
    with recording() as calls:
        learned = ukpjax.learn_kernel(
            ukpjax.kernels.Gaussian(0.05), x, np.sin(x), key=jax.random.key(0), batch_size=16
        )
    assert learned.kernel.lengthscale > 0.5
    run, arguments, *_ = calls[-1]
    text = str(eqx.filter_make_jaxpr(run)(*arguments)[0])
    made = [line.split("=")[0] for line in text.splitlines() if " = " in line]
    assert "123457" in text
    assert len(made) > 100
    assert not [result for result in made if "123457" in result and "lambda" not in result]
