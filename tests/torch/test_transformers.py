"""Hugging Face's architectures, small and with random weights."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from matplotlib.figure import Figure  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

import ukpjax  # noqa: E402
from ukpjax import plot  # noqa: E402
from ukpjax.torch import activations, stream  # noqa: E402

RNG = np.random.default_rng(0)
SENTENCES = [torch.tensor(RNG.integers(1, 50, size=RNG.integers(2, 12))) for _ in range(64)]
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
LAYERS = {
    "distilbert": ["embeddings", "transformer.layer.*"],
    "bert": ["embeddings", "encoder.layer.*"],
}
MORE = {"gpt2": ["h.*", "h.0.mlp.act"], "roberta": ["encoder.layer.*"], "pooler": ["pooler"]}


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    first = transformers.DistilBertConfig(
        vocab_size=50, dim=8, n_layers=2, n_heads=2, hidden_dim=16
    )
    second = transformers.BertConfig(
        vocab_size=50,
        hidden_size=4,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
    )
    return {
        "distilbert": transformers.DistilBertModel(first),
        "bert": (bert := transformers.BertModel(second)),
        "pooler": bert,
        "gpt2": transformers.GPT2Model(transformers.GPT2Config(vocab_size=50, **SMALL)),
        "roberta": transformers.RobertaModel(
            transformers.RobertaConfig(vocab_size=50, pad_token_id=0, intermediate_size=8, **SMALL)
        ),
    }


def loader(batch_size, padding=0):
    def collate(sentences):
        ids = torch.nn.utils.rnn.pad_sequence(sentences, batch_first=True)
        ids = torch.nn.functional.pad(ids, (0, padding))
        return transformers.BatchEncoding({"input_ids": ids, "attention_mask": (ids > 0).long()})

    return DataLoader(SENTENCES, batch_size=batch_size, collate_fn=collate)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("pool", ["mean", "max", "last", "tokens"])
def test_rows_depend_on_neither_padding_nor_batch_size(models, name, pool):
    alone = activations(models[name], loader(1), layers=LAYERS[name], pool=pool)
    padded = activations(models[name], loader(24, padding=5), layers=LAYERS[name], pool=pool)
    torch.testing.assert_close(padded, alone)


@pytest.mark.parametrize("name", LAYERS | MORE)
@pytest.mark.parametrize("pool", ["mean", "first", "tokens", lambda output, mask: output[:, -1]])
def test_padding_on_the_left_shifts_no_position(models, name, pool):
    options = {"layers": (LAYERS | MORE)[name], "pool": pool}
    alone = activations(models[name], [ids[None] for ids in SENTENCES[:8]], **options)
    ids = torch.stack([torch.nn.functional.pad(ids, (12 - len(ids), 0)) for ids in SENTENCES[:8]])
    mask = (ids > 0).long()
    for batch in ({"input_ids": ids, "attention_mask": mask}, (ids, mask, torch.ones(8))):
        torch.testing.assert_close(activations(models[name], [batch], **options), alone)
    found = activations(models[name], [ids], mask=lambda ids: ids > 0, **options)
    torch.testing.assert_close(found, alone)


def test_a_mask_that_skips_a_prompt_leaves_it_as_context(models):
    ids, model = torch.arange(1, 13).reshape(2, 6), models["gpt2"].eval()
    expected = model(ids).last_hidden_state[:, 2:].mean(1).detach()
    for batch in (ids, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}):
        found = activations(model, [batch], layers="", mask=lambda _: (ids - 1) % 6 >= 2)
        np.testing.assert_allclose(found[""], expected, atol=1e-6)


def padded(rows):
    x = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return x, (torch.arange(x.shape[1]) < torch.tensor(list(map(len, rows)))[:, None]).long()


@pytest.mark.parametrize("lengths", [(2, 6, 3), (3, 1, 4), (1, 3, 2), None], ids=str)
def test_a_decoder_is_pooled_over_its_own_tokens(lengths):
    config = transformers.T5Config(vocab_size=50, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    model, layers = transformers.T5Model(config), ["encoder.block.0", "decoder.block.0"]
    sources = [torch.arange(n) + 1 for n in (6, 2, 4)]
    targets = [torch.arange(n) for n in lengths or (6, 6, 6)]
    each = zip(sources, targets, strict=True)
    singly = [{"input_ids": a[None], "decoder_input_ids": b[None]} for a, b in each]
    names = ["input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask"]
    batch = dict(zip(names[: 4 if lengths else 3], padded(sources) + padded(targets), strict=False))
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    found = activations(model, [batch] * 20, layers=layers)
    assert len(calls) < 30  # The batches were not split.
    alone = activations(model, singly, layers=layers)
    torch.testing.assert_close({name: rows[:3] for name, rows in found.items()}, alone)


@pytest.mark.parametrize("length", [5, 3], ids=["as many as patches", "as many as channels"])
def test_an_image_tower_gets_no_mask_from_the_text(length):
    small = SMALL | {"intermediate_size": 8}
    text = small | {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 0}
    vision = small | {"image_size": 4, "patch_size": 2}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))
    texts, images = [torch.arange(n) + 1 for n in (length, 2)], torch.randn(2, 3, 4, 4)
    ids, mask = padded(texts)
    batch = {"input_ids": ids, "attention_mask": mask, "pixel_values": images}
    singly = [{"input_ids": texts[i][None], "pixel_values": images[i, None]} for i in range(2)]
    found, alone = (activations(model, b, layers="*.encoder.layers.0") for b in ([batch], singly))
    torch.testing.assert_close(found, alone)


def test_padded_audio_is_pooled_over_its_real_frames():
    sizes = {"conv_dim": (4, 4), "conv_kernel": (5, 3), "conv_stride": (3, 2)}
    config = transformers.Wav2Vec2Config(
        **SMALL, **sizes, intermediate_size=8, num_conv_pos_embedding_groups=2
    )
    model, clips = transformers.Wav2Vec2Model(config).eval(), [torch.randn(n) for n in (90, 41, 67)]
    batch = dict(zip(["input_values", "attention_mask"], padded(clips), strict=True))
    found = activations(model, [batch], layers=["feature_extractor", ""])
    alone = torch.cat([model(clip[None]).last_hidden_state.mean(1) for clip in clips])
    np.testing.assert_allclose(found[""], alone.detach(), atol=1e-5)


def test_a_speech_encoder_of_one_length_and_its_decoder_each_get_their_mask():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    config = transformers.WhisperConfig(d_model=8, num_mel_bins=4, max_source_positions=6, **sizes)
    model, sound = transformers.WhisperModel(config).eval(), torch.randn(2, 4, 12)
    ids = torch.tensor([[1, 2, 3], [1, 2, config.pad_token_id]])
    batch = {"input_features": sound, "decoder_input_ids": ids}
    batch["attention_mask"] = torch.arange(12) < torch.tensor([[12], [4]])
    found, whole = activations(model, [batch], layers="*.layer_norm", pool="tokens"), model(**batch)
    frames, words = whole.encoder_last_hidden_state.detach(), whole.last_hidden_state.detach()
    np.testing.assert_allclose(found["encoder.layer_norm"], frames.flatten(0, 1)[:8], atol=1e-5)
    np.testing.assert_allclose(found["decoder.layer_norm"], words.flatten(0, 1)[:5], atol=1e-5)


def test_a_masked_autoencoder_gives_the_same_rows_on_every_run():
    config = transformers.ViTMAEConfig(**SMALL, intermediate_size=8, image_size=8, patch_size=2)
    model, images = transformers.ViTMAEModel(config), torch.randn(4, 3, 8, 8)
    torch.testing.assert_close(*(activations(model, [images], layers="") for _ in range(2)))


def test_tokens_bring_their_texts_to_error_bars(models):
    found = activations(
        models["bert"], loader(16), layers=LAYERS["bert"], pool="tokens", per_input=2
    )
    a, b = found.values()
    by_hand = ukpjax.diagnose(
        np.array(a), np.array(b), lam=0.1, splits=8, groups=np.arange(128) // 2
    )
    assert ukpjax.diagnose(a, b, lam=0.1, splits=8) == by_hand and "64 groups" in str(by_hand)


def test_every_layer_against_every_layer(models):
    a, b = (activations(models[name], loader(16), layers=LAYERS[name]) for name in LAYERS)
    models["distilbert"].eval()
    states = models["distilbert"](SENTENCES[0][None], output_hidden_states=True).hidden_states
    for ours, theirs in zip(a.values(), states, strict=True):
        np.testing.assert_allclose(ours[0], theirs[0].mean(0).detach(), atol=1e-5)

    distances = ukpjax.pairwise(a, b, lam=0.1)
    ax = plot.layers(distances, names=a, other_names=b, ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_xticklabels()] == ["embeddings", "encoder.layer.0"]
    assert ax.images[0].get_array().shape == (3, 2)


def test_a_streamed_layer_has_the_fingerprint_of_its_rows(models):
    options = {"lam": 0.1, "size": 64, "rank": 32}
    model, layer = models["bert"], "encoder.layer.0"
    streamed = ukpjax.fingerprint(stream(model, loader(10), layer=layer), **options)
    whole = ukpjax.fingerprint(activations(model, loader(64), layers=layer)[layer], **options)
    assert ukpjax.distance(streamed, whole) < 1e-3
