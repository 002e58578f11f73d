"""Record the compiled programs that a call runs here, and build them for another device."""

import dataclasses
import re
import time
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ukpjax._linalg.devices import assuming
from ukpjax._linalg.programs import recording

_PRODUCT = re.compile(r"stablehlo\.(?:dot_general|convolution).*")


@dataclasses.dataclass(frozen=True)
class Program:
    """A call with its arrays' values left out: each leaf is a `ShapeDtypeStruct`, or static."""

    function: Callable[..., Any]
    structure: Any
    leaves: tuple[Any, ...]
    x64: bool

    def lower(self, platform: str, sharding: Any = None) -> jax.stages.Lowered:
        def is_array(leaf: Any) -> bool:
            return isinstance(leaf, jax.ShapeDtypeStruct)

        shapes, static = eqx.partition(self.leaves, is_array)

        def on_arrays(arrays: Any) -> Any:
            args, kwargs = self.structure.unflatten(eqx.combine(arrays, static))
            return eqx.filter(self.function(*args, **kwargs), eqx.is_array)

        placed = {} if sharding is None else {"in_shardings": sharding, "out_shardings": sharding}
        with jax.enable_x64(self.x64), assuming(platform):
            return jax.jit(on_arrays, **placed).trace(shapes).lower(lowering_platforms=(platform,))


def record(call: Callable[[], Any]) -> list[Program]:
    """The distinct programs that `call()` runs, in order."""

    def without_value(leaf: Any) -> Any:
        if not eqx.is_array(leaf):
            return leaf
        kind = jax.typeof(leaf)
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)

    with recording() as calls:
        call()
    if not calls:
        raise RuntimeError("The call ran no function that is marked `compiled`.")
    programs = []
    for function, args, kwargs, x64 in calls:
        leaves, structure = jax.tree.flatten((args, kwargs))
        with jax.enable_x64(x64):
            programs.append(Program(function, structure, tuple(map(without_value, leaves)), x64))
    return list(dict.fromkeys(programs))


def lower(programs: list[Program]) -> None:
    """Lower for TPU and CUDA. Refuse a product that they would round; JAX refuses a callback."""
    for program in programs:
        for platform in ("tpu", "cuda"):
            text, name = program.lower(platform).as_text(), program.function.__name__
            if any("[HIGHEST, HIGHEST]" not in line for line in _PRODUCT.findall(text)):
                raise ValueError(f"`{name}` has a product below full precision on {platform}.")


def compile_for(device: Any, programs: list[Program]) -> tuple[float, int]:
    """The seconds that compiling takes in all, and the most bytes that one program holds."""
    sharding = NamedSharding(Mesh([device], ("device",)), PartitionSpec())
    seconds, peak = 0.0, 0
    for program in programs:
        lowered, start = program.lower(device.platform, sharding), time.perf_counter()
        memory = lowered.compile().memory_analysis()
        seconds += time.perf_counter() - start
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        peak = max(peak, held + memory.temp_size_in_bytes - memory.alias_size_in_bytes)
    return seconds, peak
