import equinox as eqx
import jax
import numpy as np
import optax
import pytest

from ukpjax import kernels
from ukpjax._flows.training import learn_kernel
from ukpjax.storage import _checkpoints, learn_with_checkpoints, load, save

X = np.random.default_rng(0).normal(size=(60, 2)).astype(np.float32)
OPTIMIZER = optax.adam(optax.cosine_decay_schedule(0.1, 30))


def squares(x, y):
    return (x @ y.T) ** 2


def call(**changes):
    kernel = kernels.Dictionary([kernels.Gaussian(), squares])
    data = {"kernel": kernel, "x": X, "y": np.sin(X[:, 0]), "key": jax.random.key(0)}
    return data | {"steps": 30, "batch_size": 16, "l1": 0.1, "optimizer": OPTIMIZER} | changes


def test_an_interrupted_run_ends_with_the_same_result(tmp_path, monkeypatch):
    def save_and_die(*arguments, **options):
        save(*arguments, **options)
        raise KeyboardInterrupt

    path, taken = tmp_path / "run.ukp", []
    with monkeypatch.context() as patch:
        patch.setattr(_checkpoints, "save", save_and_die)
        for every in (3, 11):
            with pytest.raises(KeyboardInterrupt):
                learn_with_checkpoints(**call(), path=path, every=every)
            taken.append(len(load(path, template=squares).history))
    assert taken == [3, 14]
    unbroken = learn_kernel(**call())
    assert eqx.tree_equal(learn_with_checkpoints(**call(), path=path, every=7), unbroken)
    assert eqx.tree_equal(learn_with_checkpoints(**call(), path=path), unbroken)  # Already done.


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kernel", kernels.Gaussian()),
        ("x", X[::-1]),
        ("y", X[:, 1]),
        ("key", jax.random.key(1)),
        ("steps", 31),
        ("l1", 0.2),
        ("optimizer", optax.adam(optax.cosine_decay_schedule(0.1, 30), b2=0.99)),
        ("optimizer", optax.adam(lambda i: optax.cosine_decay_schedule(0.1, 30)(i) * (i < 25))),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(tmp_path, name, value):
    path = tmp_path / "run.ukp"
    learn_with_checkpoints(**call(), path=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"run.ukp comes from a run with another `{name}`"):
        learn_with_checkpoints(**call(**{name: value}), path=path)
    assert path.read_bytes() == before


def test_another_saved_file_is_not_overwritten(tmp_path):
    save(tmp_path / "kernel.ukp", kernels.Linear())
    with pytest.raises(ValueError, match="is no checkpoint"):
        learn_with_checkpoints(**call(), path=tmp_path / "kernel.ukp")
