"""Fitted objects under JAX's transformations, and what they compile and move."""

import contextlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import ukpjax
from ukpjax import kernels
from ukpjax._linalg import batching, programs
from ukpjax._linalg.programs import recording

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X, QUERIES = RNG.uniform(-2, 2, (2, 60, 2))
NOISE = 0.05 * RNG.normal(size=60)
TERMS = kernels.Dictionary([kernels.Columns(kernels.Gaussian(), j) for j in range(2)])


@contextlib.contextmanager
def compilations():
    names = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def uploads(calls):
    """The size of each host array that was handed to a compiled program."""
    leaves = jax.tree.leaves([call[1:3] for call in calls])
    return [leaf.size for leaf in leaves if isinstance(leaf, np.ndarray)]


def fitted(column, x=X):
    return ukpjax.fit(x, np.sin(2 * X[:, column]) + NOISE, TERMS, key=KEY)


@pytest.fixture(scope="module")
def first():
    programs._hurry(programs.Effort.HURRIED)  # Once in a process, it compiles an empty program.
    with compilations() as names, jax.transfer_guard("disallow"):
        model = fitted(0)
        model.predict(QUERIES, return_std=True)
    return model, names


def test_a_fit_compiles_a_few_programs_and_one_with_other_survivors_none(first):
    model, names = first
    assert len(names) <= 6, names
    with compilations() as names:
        other = fitted(1)
        other.predict(QUERIES[:50], return_std=True)
    assert names == []
    assert [np.flatnonzero(m.kernel.theta).tolist() for m in (model, other)] == [[0], [1]]


def test_jit_and_vmap_over_stacked_models(first):
    models = first[0], fitted(1)
    expected = [model.predict(QUERIES, return_std=True) for model in models]
    np.testing.assert_allclose(jax.jit(models[0].predict)(QUERIES), expected[0][0], atol=1e-3)
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
    found = jax.jit(jax.vmap(lambda model: model.predict(QUERIES, return_std=True)))(stack)
    np.testing.assert_allclose(np.swapaxes(found, 0, 1), expected, atol=1e-3)
    assert "Model(" in repr(stack)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(models))


def test_data_on_the_device_stay_there(first, monkeypatch):
    x, queries = jax.device_put((X, RNG.uniform(-2, 2, (10_000, 2))))
    fetched, fetch = [], jax.device_get

    def spy(tree):
        fetched.extend(a.shape for a in jax.tree.leaves(tree) if isinstance(a, jax.Array))
        return fetch(tree)

    with monkeypatch.context() as patch, recording() as calls, jax.transfer_guard("disallow"):
        patch.setattr(jax, "device_get", spy)
        model = fitted(0, x)
        mean, _ = model.predict(queries, return_std=True)
    assert isinstance(model.ridge.whitener, jax.Array)
    assert not {(60, 2), (60, 60), (10_000, 2)} & set(fetched)
    assert max(uploads(calls)) <= 1024  # The order of the rows.
    np.testing.assert_allclose(mean, first[0].predict(np.asarray(queries)), atol=0.01)


def test_an_accelerators_batched_search_finds_the_same_model(first, monkeypatch):
    def as_on_a_gpu(*operands, cpu, default):
        together = "batch_map" in getattr(cpu.args[0], "__qualname__", "")
        return (default if together else cpu)(*operands)  # Factorisations still loop.

    monkeypatch.setattr(batching, "by_platform", as_on_a_gpu)
    again = kernels.Dictionary([kernels.Columns(kernels.Gaussian(), j - 2) for j in range(2)])
    model = ukpjax.fit(X, np.sin(2 * X[:, 0]) + NOISE, again, key=KEY)
    np.testing.assert_allclose(model.predict(QUERIES), first[0].predict(QUERIES), atol=0.01)


def test_ridge_and_training_under_a_transfer_guard():
    def run(y):
        learned = ukpjax.learn_kernel(TERMS, X, y, key=KEY, l1=0.1, steps=4)
        ridge = ukpjax.kernel_ridge(learned.kernel, X, y)
        return ridge, ridge.predict(QUERIES, return_std=True)[0]

    with compilations() as names, jax.transfer_guard("disallow"):
        ridge, mean = run(X[:, 0])
        count = len(names)
        run(X[:, 1])
    assert len(names) == count <= 5
    np.testing.assert_allclose(jax.jit(ridge.predict)(QUERIES), mean, atol=1e-3)
    assert repr(ridge).endswith("on 60 × 2, nugget=0.01)")


def test_forecasters_share_programs_and_stack():
    clock = np.arange(62.0)[:, None]
    series = [np.hstack([np.sin(clock * rate), np.cos(clock * rate)]) for rate in (0.7, 1.1)]

    def run(rows):
        forecaster = ukpjax.fit_forecaster(rows[:60], key=KEY, kernel=TERMS, delay=1, steps=20)
        return forecaster, forecaster.forecast(rows[:60], steps=2)

    with compilations() as names, jax.transfer_guard("disallow"):
        one, ahead = run(series[0])
        count = len(names)
        other, later = run(series[1])
    assert len(names) == count <= 7
    np.testing.assert_allclose([ahead, later], np.array(series)[:, 60:], atol=1e-3)
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), one, other)
    roll = eqx.filter_jit(jax.vmap(lambda f, history: f.forecast(history, steps=2)))
    np.testing.assert_allclose(roll(stack, np.array(series)[:, :60]), [ahead, later], atol=1e-3)


def test_columns_are_matched_by_name(first, tmp_path):
    frame, new = (pd.DataFrame(rows, columns=["a", "b"]) for rows in (X, QUERIES))
    y = np.sin(2 * X[:, 0])
    flow = ukpjax.flow_points(frame, y, key=KEY, kernel=kernels.Gaussian(), steps=2)
    ukpjax.save(tmp_path / "all", [fitted(0, frame), ukpjax.kernel_ridge(TERMS, frame, y), flow])
    model, ridge, flow = ukpjax.load(tmp_path / "all")
    assert "on a, b" in repr(model)
    for use in (model.predict, ridge.predict, flow.transform):
        np.testing.assert_array_equal(use(new[["b", "a"]]), use(QUERIES))
        with pytest.raises(ValueError, match="lacks the column"):
            use(new[["a"]])


def test_rows_that_overflow_are_refused(first):
    ridge = ukpjax.kernel_ridge(kernels.Matern32(), X, X[:, 0])
    with pytest.raises(ValueError, match="not finite"):
        ridge.predict(1e30 * QUERIES)
    with pytest.raises(ValueError, match="not finite"):
        first[0].predict(1e300 * QUERIES)


def test_trees_of_shapes_still_print(first):
    for tree in (first[0], first[0].ridge):
        assert "whitener=" in repr(jax.tree.map(np.shape, tree))
        assert "whitener=" in repr(jax.eval_shape(lambda tree=tree: tree))


def test_fit_takes_a_loss_that_holds_arrays_and_a_dictionary_with_its_own_gram():
    class Scaled(eqx.Module):
        scale: jax.Array

        def __call__(self, kernel, x, y, *, nugget):
            return self.scale * ukpjax.rho(kernel, x, y, nugget=nugget)

    class WithTrend(kernels.Dictionary):
        def gram(self, x, y):
            return super().gram(x, y) + x @ y.T

    kernel = WithTrend([kernels.Constant()])
    model = ukpjax.fit(X, X[:, 0] + NOISE, kernel, key=KEY, loss=Scaled(np.float32(2)), steps=4)
    np.testing.assert_allclose(model.predict(QUERIES), QUERIES[:, 0], atol=0.1)
