"""Find the teacher's block that each block of a distilled language model was copied from.

The text is the Python language reference, which installs with Python. UKP has default arguments.
"""

import dataclasses
import importlib.util
import re
import warnings
from collections.abc import Callable
from functools import cache, partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import ukpjax
from experiments import Count, Output
from experiments.shared.datasets import MissingData
from ukpjax import measures, plot
from ukpjax._inference.measuring import DISTANCES

_TEXT = " ".join(" ".join(topics.values()).split())


@dataclasses.dataclass(frozen=True)
class Pair:
    student: str
    teacher: str
    layers: str


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    download: bool
    copied: tuple[int, ...]
    contexts: Count
    length: Count
    sentences: Count
    measures: tuple[str, ...]
    pairs: tuple[Pair, ...]


def run(config: Config, out: Output) -> dict[str, Any]:
    if importlib.util.find_spec("transformers") is None:
        raise MissingData('language models need PyTorch: pip install ".[torch]"')
    # The other measures warn of the first tokens. What those do to them is the finding.
    warnings.filterwarnings("ignore", ".*nearly all its variance")
    results: dict[str, Any] = {}
    for pair in config.pairs:
        models = [name.rpartition("/")[2] for name in (pair.student, pair.teacher)]
        print(*models, sep=" against ")
        uses, found = ["seed", "download", "copied", "contexts", "length", "sentences"], {}
        for name, (compute, sign) in _comparisons(pair, config).items():
            matrix = out.cached(f"{pair} {name}", compute, uses=uses)
            blocks = (sign * matrix).argmin(axis=1)
            right = int((blocks == config.copied).sum())
            found[name] = {"matrix": matrix, "blocks": blocks, "right": right}
            print(f"  {name:52} {right} of {len(blocks)}: {blocks}", flush=True)
        exact, estimate = (
            found[f"tokens, UKP{how}"]["matrix"] for how in ("", " from fingerprints")
        )
        found["fingerprint error"] = np.abs(estimate / exact - 1).max()
        results[pair.student] = found
        matrix = found["tokens, relative UKP"]["matrix"]
        ax = plot.layers(matrix, models=[f"blocks of {m}" for m in models], relative=True)
        out.figure(models[0], ax.figure)
    return results


def _comparisons(pair: Pair, config: Config) -> dict[str, tuple[Callable[[], Any], int]]:
    """How to get each matrix, and 1 if it holds distances or -1 if similarities."""
    from ukpjax.torch import activations, stream

    loaded = cache(partial(_loaded, pair, config))

    @cache
    def rows(pool: str = "robust", first: bool = True) -> list[Any]:
        models, contexts, sentences = loaded()
        loader, mask = contexts if pool == "tokens" else sentences, None if first else _later
        return [activations(m, loader, layers=pair.layers, pool=pool, mask=mask) for m in models]

    def streamed() -> Any:
        models, contexts, _ = loaded()
        streams = (stream(m, contexts, layers=pair.layers, pool="tokens") for m in models)
        return ukpjax.pairwise(*map(ukpjax.fingerprint, streams))

    def of(measure: str, *source: Any, **options: Any) -> tuple[Callable[[], Any], int]:
        pairwise = (
            ukpjax.pairwise if measure == "ukp" else partial(measures.pairwise, measure=measure)
        )
        return lambda: pairwise(*rows(*source), **options), 1 if measure in DISTANCES else -1

    later = np.arange(config.contexts * config.length) % config.length > 0
    found = {
        "tokens, UKP": of("ukp", "tokens"),
        "tokens, UKP from fingerprints": (streamed, 1),
        "tokens, relative UKP": of("ukp", "tokens", relative=True),
        "tokens, UKP with normalize=True": of("ukp", "tokens", normalize=True),
        "tokens, UKP, first masked": of("ukp", "tokens", mask=later),
    }
    for name in config.measures:
        found[f"tokens, {name}"] = of(name, "tokens")
        found[f"tokens, {name}, first masked"] = of(name, "tokens", mask=later)
    pools = {"": (), " by the mean": ("mean",), " by the mean, first masked": ("mean", False)}
    for how, source in pools.items():
        found |= {f"sentences{how}, {name}": of(name, *source) for name in ("ukp", "cka")}
    return found


def _later(batch: Any) -> Any:
    return batch["attention_mask"] * (batch["attention_mask"].cumsum(1) > 1)


def _loaded(pair: Pair, config: Config) -> tuple[list[Any], list[Any], list[Any]]:
    """The student and the teacher, batches of full contexts, and batches of padded sentences."""
    import torch
    import transformers

    sentences = sorted(set(re.findall(r"[A-Z][a-z]+(?: [a-z,]+){5,25}\.", _TEXT)))
    sentences = np.random.default_rng(config.seed).permutation(sentences)[: config.sentences]
    texts, size = sorted(map(str, sentences), key=len), config.length
    if config.download:
        models = [
            transformers.AutoModel.from_pretrained(name) for name in (pair.student, pair.teacher)
        ]
        tokenize = transformers.AutoTokenizer.from_pretrained(pair.teacher)
        cut = tokenize(_TEXT, max_length=size, truncation=True, return_overflowing_tokens=True)
        contexts, ids = cut.input_ids, tokenize(texts).input_ids
    else:
        torch.manual_seed(config.seed)
        models = _random_models(config.copied)
        contexts = [list(_TEXT.encode()[i * size :][:size]) for i in range(config.contexts)]
        ids = [list(text.encode()) for text in texts]

    def batches(lists: list[list[int]], count: int) -> list[Any]:
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_value=-1)
        padded = (
            pad(list(map(torch.tensor, lists[i : i + count]))) for i in range(0, len(lists), count)
        )
        return [{"input_ids": x.clamp(min=0), "attention_mask": (x >= 0).long()} for x in padded]

    return models, batches(contexts[: config.contexts], 4), batches(ids, 25)


def _random_models(copied: tuple[int, ...]) -> list[Any]:
    """A student made of a random teacher's blocks, both with a first token of huge norm."""
    from transformers import GPT2Config, GPT2Model

    sizes = {"vocab_size": 256, "n_embd": 32, "n_head": 2, "initializer_range": 0.05}
    depths = len(copied), max(copied) + 2
    student, teacher = (
        GPT2Model(GPT2Config(**sizes, n_layer=n, bos_token_id=0, eos_token_id=0)) for n in depths
    )
    teacher.wpe.weight.data[0] *= 300
    student.wte, student.wpe = teacher.wte, teacher.wpe
    for skipped in set(range(depths[1])) - set(copied):  # These are to matter less.
        for weight in teacher.h[skipped].parameters():
            weight.data *= 0.6
    for ours, theirs in enumerate(copied):
        weights = teacher.h[theirs].state_dict()
        student.h[ours].load_state_dict({name: 1.02 * x for name, x in weights.items()})
    return [student, teacher]
