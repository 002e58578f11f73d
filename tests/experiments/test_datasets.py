import gzip

import numpy as np
import pytest

from experiments.shared import datasets, networks


@pytest.mark.parametrize(("name", "width"), [("digits", 64), ("mnist", 784)])
def test_packaged_images_are_scaled_and_shuffled(name, width):
    x, y = datasets.images(name)
    assert x.shape == (datasets.SIZES[name], width) and x.dtype == np.float32
    assert (x.min(), x.max()) == (0, 1)
    assert set(y[-100:]) == set(range(10))


def test_idx_files_are_read_training_set_first(tmp_path):
    for part, values in {"train": [255, 0], "t10k": [51]}.items():
        pixels = bytes(16) + np.repeat(values, 784).astype(np.uint8).tobytes()
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(pixels))
        labels = bytes(8) + bytes(value % 10 for value in values)
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    x, y = datasets.fashion_mnist(tmp_path)
    np.testing.assert_allclose(x, np.outer([1, 0, 0.2], np.ones(784)), rtol=1e-6)
    assert y.tolist() == [5, 0, 1]
    with pytest.raises(datasets.MissingData, match="dataset-fashion-mnist"):
        datasets.fashion_mnist(tmp_path / "absent")


def test_a_fold_holds_out_its_own_rows(tmp_path):
    (tmp_path / "toy.csv.gz").write_bytes(gzip.compress(b"x0,x1,y,fold\n1,2,3,0\n4,5,6,1\n"))
    split = datasets.regression("toy", 1, tmp_path)
    assert [part.tolist() for part in split] == [[[1, 2]], [3], [[4, 5]], [6]]


def test_batches_make_whole_passes_without_repeating_a_row():
    rows = networks.batches(10, steps=5, batch_size=5, seed=0)
    assert rows.shape == (5, 5)
    assert sorted(rows[:2].ravel()) == sorted(rows[2:4].ravel()) == list(range(10))
