"""Rows are the inputs, in order and without padding, however the model and the loader hold them."""

import copy

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.utils import rnn  # noqa: E402
from torch.utils import data  # noqa: E402

from ukpjax.torch import activations, stream  # noqa: E402

LENGTHS = [4, 2, 3, 1]
REAL = torch.arange(4) < torch.tensor(LENGTHS)[:, None]
IDS = torch.arange(1, 17).reshape(4, 4) * REAL


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def swap(a=0, b=1):
    return Apply(lambda x: x.transpose(a, b).contiguous())


def assert_rows(found, expected):
    np.testing.assert_allclose(found, expected.detach(), atol=1e-5)


SEQUENCE_FIRST = {
    "lstm": lambda: nn.LSTM(4, 4),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0),
}


@pytest.mark.parametrize("kind", SEQUENCE_FIRST)
@pytest.mark.parametrize(("n", "tokens"), [(4, 4), (5, 3), (1, 3), (2, 2)])
def test_sequence_first_layers_and_inputs(kind, n, tokens):
    layer, x = SEQUENCE_FIRST[kind](), torch.randn(n, tokens, 4)
    output = layer(x.transpose(0, 1))
    output = output[0] if kind == "lstm" else output
    model = nn.Sequential(swap(), layer)
    assert_rows(activations(model, [x], layers="1")["1"], output.mean(0))
    assert_rows(activations(model, [x], layers="1", feature_axis=-1)["1"], output.mean(0))
    assert_rows(activations(model, [x], layers="1", pool=lambda h, _: h[:, -1])["1"], output[-1])
    assert_rows(activations(layer, [x.transpose(0, 1)], layers="")[""], output.mean(0))
    with pytest.raises(ValueError, match="takes that axis for time"):
        activations(layer, data.DataLoader(x, batch_size=n), layers="")
    with pytest.raises(ValueError, match="inputs on axis 1"):
        activations(model, [x], layers="1", feature_axis=1)


def test_a_sequence_first_input_with_its_mask():
    model = nn.Sequential(nn.Embedding(17, 3), nn.GRU(3, 3))
    alone = torch.cat([model(ids[ids > 0, None])[0].mean(0) for ids in IDS])
    for mask in (lambda ids: ids > 0, lambda ids: ids.T > 0):
        assert_rows(activations(model, [IDS.T], layers="1", mask=mask)["1"], alone)
    assert_rows(activations(model, [(IDS.T, REAL.T)], layers="1")["1"], alone)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_two_sequence_first_inputs():
    model = nn.Transformer(4, 2, 1, 1, 8, dropout=0)
    batch = {"src": torch.randn(4, 4, 4), "tgt": torch.randn(3, 4, 4)}
    assert_rows(activations(model, [batch], layers="")[""], model(**batch).mean(0))


def test_a_mask_over_the_last_axis_of_a_1d_convolution():
    layer, x = nn.Conv1d(2, 3, 1), torch.randn(4, 2, 4) * REAL[:, None]
    assert_rows(activations(layer, [(x, REAL)], layers="", pool="tokens")[""], layer(x).mT[REAL])


def test_a_sparse_input():
    model, x = nn.Sequential(Apply(torch.Tensor.to_dense), nn.Linear(4, 2)), torch.randn(5, 3, 4)
    assert_rows(activations(model, [x.to_sparse()], layers="")[""], model(x).mean(1))


def test_an_axis_that_only_happens_to_be_as_long_as_the_batch_is_refused():
    positions = nn.Sequential(Apply(lambda ids: torch.arange(ids.shape[1])), nn.Embedding(4, 3))
    with pytest.raises(ValueError, match="no axis is known to hold the batch"):
        activations(positions, [IDS], layers="1")


def test_a_model_that_takes_one_batch_size():
    model = nn.Sequential(Apply(lambda x: x.view(5, -1, 4) + torch.ones(5, 1, 1)), nn.Linear(4, 5))
    for x in (torch.randn(5, 3, 4), torch.randn(5, 10, 4)):
        assert_rows(activations(model, [x], layers="1")["1"], model(x).mean(1))
    with pytest.raises(ValueError, match="several axes could be the 5 inputs"):
        activations(model, [torch.randn(5, 5, 4)], layers="1")


def head(width):
    return nn.Flatten(), nn.Linear(width, 2)


class TokenMixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv1d(4, 4, 1)

    def forward(self, x):
        return self.mix(x) + x


def projection():
    weight = torch.randn(4, 4)
    return Apply(lambda x: torch.einsum("ntd,de->net", x, weight))


# Every axis has the length 4, so that shapes tell nothing. The layer to record is number 1.
LAYOUTS = {
    "conv1d": (3, 1, lambda: (nn.Identity(), nn.Conv1d(4, 4, 1))),
    "after conv1d": (3, 1, lambda: (nn.Conv1d(4, 4, 1), nn.ReLU(), *head(16))),
    "before conv1d": (
        3,
        1,
        lambda: (nn.Tanh(), nn.ReLU(), nn.Tanh(), nn.Conv1d(4, 4, 1), *head(16)),
    ),
    "conv1d turned": (3, 2, lambda: (nn.Conv1d(4, 4, 1), swap(1, 2), *head(16))),
    "linear turned": (3, 1, lambda: (nn.Linear(4, 4), Apply(lambda x: x.mT.relu()))),
    "channels last": (4, 3, lambda: (nn.Conv2d(4, 4, 1), Apply(lambda x: x.movedim(1, 3) + 1))),
    "linear on a map": (4, 3, lambda: (nn.Linear(4, 4), nn.GELU(), *head(64))),
    "patches": (4, 2, lambda: (nn.Conv2d(4, 4, 2, 2), Apply(lambda x: x.flatten(2).mT), *head(16))),
    "decoder": (2, 1, lambda: (nn.Linear(4, 64), nn.Unflatten(1, (4, 4, 4)), nn.Conv2d(4, 4, 1))),
    "token mixing": (3, 2, lambda: (nn.Linear(4, 4), TokenMixer())),
    "einsum": (3, 1, lambda: (nn.Identity(), projection())),
    "raw tokens": (3, 2, lambda: (nn.Identity(), nn.Tanh())),
    "raw image": (4, 1, lambda: (nn.Identity(), nn.Tanh())),
    "raw image turned": (4, 3, lambda: (nn.Identity(), Apply(lambda x: x.permute(0, 2, 3, 1)))),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_feature_axis_is_found(layout):
    ndim, axis, layers = LAYOUTS[layout]
    model, x = nn.Sequential(*layers()), torch.randn((4,) * ndim)
    expected = model[:2](x).movedim(axis, 1).flatten(2).mean(2)
    assert_rows(activations(model, [x], layers="1")["1"], expected)


def test_an_axis_that_cannot_be_found_is_not_taken_in_silence():
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Unflatten(1, (2, 3))), torch.randn(5, 4)
    with pytest.raises(ValueError, match=r"Layer '1'.*`feature_axis`"):
        activations(model, [x], layers="1")
    assert_rows(activations(model, [x], layers="1", feature_axis=1)["1"], model(x).mean(2))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(17, 4), nn.Embedding(4, 4)
        layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, ids, attention_mask=None):
        hidden = ids == 0 if attention_mask is None else attention_mask == 0
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        return self.encoder(x, src_key_padding_mask=hidden)


LEFT = torch.stack([ids.roll(4 - length) for ids, length in zip(IDS, LENGTHS, strict=True)])
BATCHES = {
    "mapping": lambda ids: {"ids": ids, "attention_mask": ids > 0},
    "tuple": lambda ids: (ids, (ids > 0).long()),
    "tuple with labels": lambda ids: [ids, torch.ones(4), (ids > 0).float()],
    "tuple that marks the padding": lambda ids: (ids, ids == 0),
}


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("ids", [IDS, LEFT], ids=["right", "left"])
@pytest.mark.parametrize("pool", ["mean", "last", "tokens"])
def test_a_padded_batch_through_a_transformer_encoder(batch, ids, pool):
    model, layers = Encoder(), ["words", "encoder.layers.*", "encoder.layers.0.linear1", ""]
    alone = activations(model, [row[row > 0][None] for row in IDS], layers=layers, pool=pool)
    found = activations(model, [BATCHES[batch](ids)], layers=layers, pool=pool)
    torch.testing.assert_close(found, alone)


def test_pytorchs_own_name_for_the_mask():
    encoder, x = Encoder().encoder, torch.randn(4, 4, 4)
    alone = torch.stack([encoder(row[keep]).mean(0) for row, keep in zip(x, REAL, strict=True)])
    batch = {"src": x, "src_key_padding_mask": ~REAL}
    assert_rows(activations(encoder, [batch], layers="")[""], alone)
    assert_rows(activations(encoder, [(x * REAL[..., None], REAL)], layers="")[""], alone)


def test_padding_that_only_the_model_knows_of():
    model = Encoder()
    alone = activations(model, [row[row > 0][None] for row in IDS], layers="encoder.layers.1")
    torch.testing.assert_close(activations(model, [IDS], layers="encoder.layers.1"), alone)
    with pytest.raises(ValueError, match=r"masks padding.*`mask=`"):
        activations(model, [IDS], layers="encoder")
    first = {"layers": "encoder", "pool": "first"}  # Padding on the right cannot reach it.
    alone = activations(model, [row[row > 0][None] for row in IDS], **first)
    torch.testing.assert_close(activations(model, [IDS], **first), alone)


def test_packed_sequences():
    pack = Apply(lambda x: rnn.pack_padded_sequence(x, x.any(2).sum(1), True, enforce_sorted=False))
    model, x = nn.Sequential(pack, nn.GRU(3, 2)), torch.randn(4, 4, 3) * REAL[..., None]
    alone = torch.stack([model[1](row[keep])[0][-1] for row, keep in zip(x, REAL, strict=True)])
    assert_rows(activations(model, [x], layers="1", pool="last")["1"], alone)


def test_left_padding_in_models_that_take_no_mask():
    words = nn.Embedding(17, 3)
    recurrent = nn.Sequential(words, nn.GRU(3, 3, batch_first=True), Apply(lambda h: h[0][:, -1]))
    alone = activations(recurrent, [row[row > 0][None] for row in IDS], layers=["1", "2"])
    torch.testing.assert_close(activations(recurrent, [(LEFT, LEFT > 0)], layers=["1", "2"]), alone)
    one_length = nn.Sequential(words, *head(12))
    assert_rows(activations(one_length, [(LEFT, LEFT > 0)], layers="")[""], one_length(LEFT))


@pytest.mark.parametrize("ids", [IDS, LEFT], ids=["right", "left"])
@pytest.mark.parametrize("pad", [0, 16])
def test_an_embedding_tells_which_id_is_padding(ids, pad):
    model = nn.Sequential(nn.Embedding(18, 3, padding_idx=pad), nn.GRU(3, 3, batch_first=True))
    alone = activations(model, [row[row > 0][None] for row in IDS], layers=["0", "1"])
    batches = [IDS[:1], torch.where(ids > 0, ids, pad)[1:]]  # The first shows no padding.
    torch.testing.assert_close(activations(model, batches, layers=["0", "1"]), alone)


class Frames(nn.Module):
    def __init__(self, length=None):
        super().__init__()
        self.frames, self.length = nn.Conv1d(2, 3, 2, stride=2), length

    def forward(self, features, attention_mask):
        assert self.length in (None, features.shape[-1])
        return self.frames(features)


@pytest.mark.parametrize("length", [None, 12], ids=["any length", "one length"])
def test_frames_that_are_fewer_than_the_samples(length):
    model, x, ends = Frames(length), torch.randn(3, 2, 12), [12, 4, 6]
    batch = {"features": x, "attention_mask": torch.arange(12) < torch.tensor(ends)[:, None]}
    alone = torch.stack([model.frames(x[i, :, :end]).mean(1) for i, end in enumerate(ends)])
    assert_rows(activations(model, [batch], layers="")[""], alone)


class Random(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, x):
        return x[:, self.draw(4)[:2]]


def test_a_random_model_is_seeded_or_refused():
    x, state = torch.randn(6, 4, 3), torch.get_rng_state()
    first = activations(Random(torch.randperm), x.split(2), layers="", feature_axis=-1)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    again = stream(Random(torch.randperm), x.split(2), layer="", feature_axis=-1)
    np.testing.assert_array_equal(np.concatenate(list(again())), first[""])
    with pytest.raises(ValueError, match="random in eval mode"):
        activations(Random(np.random.default_rng(0).permutation), [x], layers="")


def test_targets_are_not_taken_for_a_mask():
    words, ids = nn.Embedding(17, 3), torch.arange(1, 17).reshape(4, 4)
    assert_rows(activations(words, [(ids, ids % 2)], layers="")[""], words(ids).mean(1))
    with pytest.raises(ValueError, match="may be a padding mask, or targets"):
        activations(words, [(ids, REAL)], layers="")
    found = activations(words, [(ids, REAL)], layers="", pool="tokens", mask=lambda b: b[1])
    assert_rows(found[""], words(ids)[REAL])


class Noisy(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.noise = 1.0

    def forward(self, x):
        return super().forward(x) + self.noise


class OwnTrain(Noisy):
    def train(self, mode=True):
        self.noise = float(mode)
        return super().train(mode)


class OwnEval(Noisy):
    def eval(self):
        self.noise = 0.0
        return super().eval()


@pytest.mark.parametrize("make", [OwnTrain, OwnEval, lambda: nn.Sequential(OwnTrain())])
def test_a_models_own_switches_are_thrown_and_thrown_back(make):
    model, x = make(), torch.randn(5, 4)
    before = model(x)
    assert_rows(activations(model, [x], layers="")[""], before - 1)
    assert_rows(next(stream(model, [x], layer="")()), before - 1)
    assert model.training
    torch.testing.assert_close(model(x), before)


def test_trial_runs_leave_no_trace():
    class Carrying(nn.GRU):
        state = None

        def forward(self, x):
            output, self.state = super().forward(x.relu_(), self.state)
            return output

    model, batches = Carrying(4, 3, batch_first=True), list(torch.randn(2, 5, 3, 4))
    twin = copy.deepcopy(model)
    found = activations(model, batches, layers="")[""]
    assert_rows(found, torch.cat([twin(x).mean(1) for x in batches]))
    lazy = nn.LazyLinear(2)
    assert_rows(activations(lazy, batches, layers="")[""], lazy(torch.cat(batches)).mean(1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_model_that_has_already_run():
    model, x = nn.Sequential(nn.Conv1d(2, 3, 1), nn.ReLU()).eval(), torch.randn(5, 2, 4)
    graphs = []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        compiled(x)
        for name in ("0", "_orig_mod.0"):
            assert_rows(activations(compiled, [x], layers=name)[name], model[0](x).mean(2))
        compiled(x)
    assert len(graphs) == 1


class OwnBatches:
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return iter(self.order(20).reshape(4, 5).tolist())


ROWS = torch.arange(20.0)[:, None]


def loaders(shuffle):
    sampler = (data.RandomSampler if shuffle else data.SequentialSampler)(ROWS)
    batches = data.BatchSampler(sampler, 5, drop_last=False)
    return [
        data.DataLoader(ROWS, 5, sampler=data.DistributedSampler(ROWS, 1, 0, shuffle=shuffle)),
        data.DataLoader(ROWS.split(5), batch_size=None, shuffle=shuffle),
        data.DataLoader(ROWS, batch_size=None, sampler=batches),
        data.DataLoader(ROWS, batch_sampler=batches),
        data.DataLoader(
            ROWS, batch_sampler=OwnBatches(torch.randperm if shuffle else torch.arange)
        ),
    ]


def test_every_way_to_shuffle_is_refused():
    for loader in loaders(shuffle=True):
        with pytest.raises(ValueError, match="shuffles"):
            activations(nn.Identity(), loader, layers="")
    for loader in [*loaders(shuffle=False), data.DataLoader(ROWS, 5, sampler=iter(range(20)))]:
        assert_rows(activations(nn.Identity(), loader, layers="")[""], ROWS)
