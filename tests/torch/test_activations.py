import copy
import pickle

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.utils.data import DataLoader, TensorDataset  # noqa: E402

from ukpjax.torch import activations, stream  # noqa: E402
from ukpjax.torch._pooling import POOLS, pooled  # noqa: E402


@pytest.fixture
def convnet():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.ReLU(inplace=True), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten()
    )


@pytest.fixture
def images():
    return torch.randn(10, 2, 6, 6, generator=torch.Generator().manual_seed(1))


class Tokens(nn.Module):
    """Each token's features are its id and minus its id, and NaN on padding."""

    def forward(self, input_ids, attention_mask=None):
        ids = input_ids.float().masked_fill(input_ids == 0, torch.nan)
        return None, torch.stack([ids, -ids], dim=-1)


IDS = torch.tensor([[1, 5, 3, 0], [0, 0, 2, 4]])
PADDED = {"input_ids": IDS, "attention_mask": (IDS > 0).long(), "labels": torch.zeros(2)}


@pytest.mark.parametrize(
    ("pool", "reduce"),
    [
        ("mean", lambda x: x.mean((2, 3))),
        ("max", lambda x: x.amax((2, 3))),
        ("flatten", lambda x: x.flatten(1)),
        ("tokens", lambda x: x.permute(0, 2, 3, 1).reshape(-1, 4)),
        (lambda x, mask: x[:, :, 1], lambda x: x[:, :, 1].flatten(1)),
    ],
)
def test_feature_maps_are_recorded_before_an_in_place_layer(convnet, images, pool, reduce):
    loader = DataLoader(TensorDataset(images, torch.arange(10)), batch_size=4)
    found = activations(convnet, loader, layers="0", pool=pool)
    np.testing.assert_allclose(found["0"], reduce(convnet[0](images)).detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        ("mean", [[3, -3], [3, -3]]),
        ("max", [[5, -1], [4, -2]]),
        ("first", [[1, -1], [2, -2]]),
        ("last", [[3, -3], [4, -4]]),
        ("tokens", [[1, -1], [5, -5], [3, -3], [2, -2], [4, -4]]),
    ],
)
def test_padding_on_either_side_is_left_out(pool, expected):
    np.testing.assert_array_equal(
        activations(Tokens(), [PADDED], layers="", pool=pool)[""], expected
    )
    found = activations(Tokens(), [IDS], layers="", pool=pool, mask=lambda ids: ids > 0)
    np.testing.assert_array_equal(found[""], expected)


@pytest.mark.parametrize("fails", [False, True])
def test_model_runs_in_eval_mode_and_is_left_as_it_was(convnet, images, fails):
    convnet[0].eval()
    before = copy.deepcopy(convnet)
    if fails:
        with pytest.raises(RuntimeError):
            activations(convnet, [images[:, :1]], layers="*")
    else:
        found = activations(convnet, [images], layers="*")
        assert list(found) == ["0", "1", "2", "3", "4"]
        np.testing.assert_array_equal(found["4"], copy.deepcopy(before).eval()(images).detach())
    assert [m.training for m in convnet.modules()] == [m.training for m in before.modules()]
    assert not any(m._forward_hooks for m in convnet.modules())
    torch.testing.assert_close(convnet.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_a_layer_that_runs_twice_gives_two_representations():
    shared, x = nn.Linear(3, 3), torch.randn(5, 3)
    found = activations(nn.Sequential(shared, shared), [x], layers="0")
    assert list(found) == ["0", "0#2"]
    np.testing.assert_allclose(found["0#2"], shared(shared(x)).detach())


def test_feature_axis_names_the_channels_of_a_1d_convolution():
    layer, x = nn.Conv1d(2, 3, 2), torch.randn(5, 2, 8)
    found = activations(layer, [x], layers="", feature_axis=1)
    np.testing.assert_allclose(found[""], layer(x).mean(2).detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "expected"), [(torch.bfloat16, np.float32), (torch.float64, np.float64)]
)
def test_rows_are_at_least_float32(dtype, expected):
    found = activations(nn.Linear(3, 2).to(dtype), [torch.ones(4, 3, dtype=dtype)], layers="")
    assert found[""].dtype == expected


def test_mistakes_are_named(convnet, images):
    class Holder(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([nn.Identity()])

        def forward(self, x):
            return self.blocks[0](x.flatten(0, 1))

    ragged = [torch.ones(2, 3, 4), torch.ones(2, 5, 4)]
    empty = {"input_ids": IDS, "attention_mask": 0 * IDS}
    for model, loader, options, message in [
        (convnet, DataLoader(images, shuffle=True), {}, "shuffle=False"),
        (convnet, images, {}, "single batch"),
        (convnet, [], {}, "no batches"),
        (convnet, [images], {"pool": "median"}, "`pool` must be"),
        (Holder(), [images], {"layers": "block.0"}, r"closest names are \['blocks.0'"),
        (Holder(), [images], {"layers": "blocks"}, r"ask for 'blocks\.\*'"),
        (Holder(), [images], {"layers": "blocks.*"}, "'blocks.0'.*batch_first"),
        (nn.Identity(), ragged, {"pool": "flatten"}, "Batch 1 gives"),
        (Tokens(), [PADDED], {"pool": "flatten"}, "features of the padding"),
        (Tokens(), [PADDED], {"mask": lambda _: torch.eye(2, 7)}, "does not fit"),
        (Tokens(), [PADDED], {"per_input": 2}, "'tokens'"),
        (Tokens(), [empty], {}, "no token"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            activations(model, loader, **{"layers": "", **options})


def test_stream_repeats_and_leaves_no_hook_between_batches(convnet, images):
    loader = DataLoader(images, batch_size=4)
    batches = stream(convnet, loader, layer="2")
    paused = batches()
    next(paused)
    assert convnet.training
    assert not convnet[2]._forward_hooks
    whole = activations(convnet, loader, layers="2")["2"]
    for _ in range(2):
        np.testing.assert_array_equal(np.concatenate(list(batches())), whole)
    with pytest.raises(TypeError, match="iterator"):
        stream(convnet, iter(loader), layer="2")
    with pytest.raises(ValueError, match="one output"):
        next(stream(convnet, loader, layer="*")())
    every = next(stream(convnet, loader, layers="*")())
    assert list(every) == list("01234") and np.array_equal(every["2"], whole[:4])
    with pytest.raises(TypeError, match="either"):
        stream(convnet, loader, layer="2", layers="2")


LENGTHS = torch.tensor([9, 2, 3, 6, 1, 9])
REAL = torch.arange(9) < LENGTHS[:, None]


def texts(x, size, **options):
    batches = list(zip(x.split(size), REAL.split(size), strict=True))
    return activations(nn.Identity(), batches, layers="", mask=lambda b: b[1], **options)[""]


@pytest.mark.parametrize("size", [1, 4])
def test_the_default_pool_leaves_out_huge_tokens_and_the_mean_does_not(size):
    x = torch.randn(6, 9, 16, generator=torch.Generator().manual_seed(0))
    x[:, 0] *= 30
    x[5, 4] *= 1000
    ordinary = REAL & ((x.norm(dim=2) < 20) | (LENGTHS == 1)[:, None])
    for options, keep in [({}, ordinary), ({"pool": "mean"}, REAL)]:
        expected = [row[kept].mean(0) for row, kept in zip(x, keep, strict=True)]
        np.testing.assert_allclose(texts(x, size, **options), expected, atol=1e-4)


@pytest.mark.parametrize(("width", "threshold"), [(1, -9), (4, -9), (64, -9), (64, 2), (16, 2)])
def test_the_default_pool_is_the_mean_of_ordinary_and_of_sparse_tokens(width, threshold):
    x = torch.randn(300, 9, width, generator=torch.Generator().manual_seed(0))
    x = x * (x > threshold)
    np.testing.assert_allclose(activations(nn.Identity(), [x], layers="")[""], x.mean(1), atol=1e-6)


def test_the_default_pool_keeps_the_bright_pixels_of_a_map():
    x = torch.ones(2, 16, 3, 3)
    x[:, :, 1, 1] = 100
    np.testing.assert_allclose(activations(nn.Identity(), [x], layers="")[""], 12)


def test_a_few_tokens_of_each_input_and_their_groups():
    x = torch.cartesian_prod(torch.arange(6.0), torch.arange(9.0)).reshape(6, 9, 2)
    rows = texts(x, 4, pool="tokens", per_input=3)
    np.testing.assert_array_equal(rows, texts(x, 1, pool="tokens", per_input=3))
    np.testing.assert_array_equal(np.bincount(rows.groups), LENGTHS.clamp(max=3))
    assert REAL[*np.int64(rows).T].all() and (rows[:3, 1] != rows[-3:, 1]).any()
    for same in (rows[::-2], rows[rows[:, 1] > 0], rows[3:, :1], np.abs(rows).astype(float)):
        np.testing.assert_array_equal(same.groups, same[:, 0])
    assert {type(rows.mean(0)), type(pickle.loads(pickle.dumps(rows)))} == {np.ndarray}


@pytest.mark.parametrize("pool", [pool for pool in POOLS if pool != "flatten"])
def test_pooling_reads_no_value_from_the_device(pool):
    rows = pooled(torch.empty(6, 9, 4, device="meta"), REAL, pool)
    assert rows.shape == (REAL.sum() if pool == "tokens" else 6, 4)


def test_a_pool_function_gets_its_mask_on_the_outputs_device():
    class Away(nn.Module):
        def forward(self, x):
            return x.to("meta")

    def pool(output, mask):
        return torch.full((len(output), 1), output.device == mask.device)

    batch = {"x": torch.zeros(6, 9, 2)}
    assert activations(Away(), [batch], layers="", pool=pool, mask=lambda _: REAL)[""].all()
