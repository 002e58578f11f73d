"""Find a model's layers, run it with hooks on them, and leave it as it was."""

import collections
import contextlib
import difflib
import functools
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def matching(model: nn.Module, pattern: str) -> dict[str, nn.Module]:
    """The layers whose names fit `pattern`, with or without the part that `torch.compile` adds."""
    listed = dict(model.named_modules())
    plain = {".".join(p for p in n.split(".") if p != "_orig_mod"): m for n, m in listed.items()}
    regex = re.compile("[^.]*".join(map(re.escape, pattern.split("*"))))
    for modules in (plain, listed):
        if found := {n: m for n, m in modules.items() if regex.fullmatch(n) and (n or not pattern)}:
            return found
    near = difflib.get_close_matches(pattern, plain, n=5, cutoff=0)
    raise ValueError(f"The model has no layer {pattern!r}. The closest names are {near}.")


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors with at least one axis in nested tuples, lists and mappings."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) and value.ndim else []


def is_dense(tensor: Tensor) -> bool:
    """Whether it is neither sparse nor nested."""
    return tensor.layout == torch.strided and not tensor.is_nested


@contextlib.contextmanager
def hooked(layers: dict[str, nn.Module], take: Any, note: Any, watched: Any) -> Iterator[None]:
    """Call `note(module, args, kwargs)` before each of `watched`, and `take` after each layer."""
    calls: collections.Counter[str] = collections.Counter()

    def hook(name: str, module: nn.Module, _: Any, returned: Any) -> None:
        calls[name] += 1
        take(name if calls[name] == 1 else f"{name}#{calls[name]}", returned)

    with contextlib.ExitStack() as hooks:
        for name, module in layers.items():
            hooks.enter_context(module.register_forward_hook(functools.partial(hook, name)))
        for module in watched:
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        yield


@contextlib.contextmanager
def seeded(model: nn.Module, seed: int) -> Iterator[None]:
    """The same random numbers on every run, and none taken from the caller's generators."""
    cards = {p.device.index for p in model.parameters() if p.is_cuda}
    with torch.random.fork_rng(cards):
        for rng in [torch.default_generator, *(torch.cuda.default_generators[i] for i in cards)]:
            rng.manual_seed(seed)
        yield


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, by the model's own `eval`, and without compiled code."""
    with contextlib.ExitStack() as restore, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
        # Compiled code skips hooks that came after it. Only `torch.compile` loads this module.
        if "torch._dynamo" in sys.modules:
            restore.enter_context(torch.compiler.set_stance("force_eager"))
        saved = {module: dict(vars(module)) for module in model.modules()}
        with contextlib.suppress(NotImplementedError):  # An exported model has one mode.
            model.eval()
        for module, was in saved.items():
            if type(module).train is nn.Module.train:  # Else its own `train` undoes the changes.
                switched = {k: v for k, v in was.items() if vars(module).get(k) is not v}
                restore.callback(vars(module).update, switched)
        # Parents go back first, and set their children.
        for module, was in reversed(saved.items()):
            if (on := was.get("training")) is not None:
                restore.callback(lambda m, on: m.training == on or m.train(on), module, on)
        yield


@contextlib.contextmanager
def forgotten(model: nn.Module) -> Iterator[None]:
    """A trial run, after which random numbers and a state kept in attributes are as before."""
    saved = [(m, type(m), dict(vars(m)), dict(m._buffers.items())) for m in model.modules()]
    try:
        with seeded(model, 0), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for module, kind, attributes, buffers in saved:
            if type(module) is kind:  # A lazy module changes its class, once and for all.
                vars(module).clear()
                vars(module).update(attributes)
                for name, buffer in buffers.items():
                    module._buffers[name] = buffer
