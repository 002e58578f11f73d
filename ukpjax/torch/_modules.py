"""Find a model's layers, run it with hooks on them, and leave it as it was."""

import collections
import contextlib
import difflib
import functools
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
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
def hooked(layers: dict[str, nn.Module], take: Callable[[str, Any], None]) -> Iterator[None]:
    """Call `take(name, returned)` after each layer; its second call is named `name#2`."""
    calls: collections.Counter[str] = collections.Counter()

    def hook(name: str, module: nn.Module, _: Any, returned: Any) -> None:
        calls[name] += 1
        take(name if calls[name] == 1 else f"{name}#{calls[name]}", returned)

    with contextlib.ExitStack() as hooks:
        for name, module in layers.items():
            hooks.enter_context(module.register_forward_hook(functools.partial(hook, name)))
        yield


@contextlib.contextmanager
def masks_seen(model: nn.Module, look: bool) -> Iterator[list[Tensor]]:
    """The padding masks that the model hands to PyTorch's transformer layers, if `look`."""
    masks: list[Tensor] = []

    def hook(module: nn.Module, args: Any, kwargs: Any) -> None:
        masks.extend(tensors_in([args[2:3], kwargs.get("src_key_padding_mask")]))

    with contextlib.ExitStack() as hooks:
        for module in model.modules() if look else ():
            if isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer):
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield masks


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, by the model's own `eval`, and without compiled code."""
    with contextlib.ExitStack() as restore, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
        # Compiled code skips hooks that came after it. Only `torch.compile` loads this module.
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            restore.enter_context(torch.compiler.set_stance("force_eager"))
        before = {module: dict(vars(module)) for module in model.modules()}
        switched: dict[nn.Module, dict[str, Any]] = {}
        restore.callback(_restore_modes, before, switched)
        with contextlib.suppress(NotImplementedError):  # An exported model has one mode.
            model.eval()
        for module, was in before.items():
            if type(module).train is nn.Module.train:  # Else its own `train` undoes the changes.
                switched[module] = {k: v for k, v in was.items() if vars(module).get(k) is not v}
        yield


def _restore_modes(before: dict[nn.Module, Any], switched: dict[nn.Module, Any]) -> None:
    for module, was in before.items():  # Parents come first, and set their children's modes.
        if module.training != was.get("training", module.training):
            module.train(was["training"])
    for module, attributes in switched.items():
        vars(module).update(attributes)


@contextlib.contextmanager
def forgotten(model: nn.Module) -> Iterator[None]:
    """A trial run, after which random numbers and a state kept in attributes are as before."""
    before = [(m, type(m), dict(vars(m)), dict(m._buffers.items())) for m in model.modules()]
    devices = {p.device for p in model.parameters() if p.is_cuda}
    try:
        with torch.random.fork_rng(devices), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for module, kind, attributes, buffers in before:
            if type(module) is kind:  # A lazy module changes its class, once and for all.
                vars(module).clear()
                vars(module).update(attributes)
                for name, buffer in buffers.items():
                    module._buffers[name] = buffer
