"""Record the compiled programs that a call runs here, and build them for another device."""

import contextlib
import dataclasses
import re
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import equinox as eqx
import jax
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import ukpjax
from ukpjax._linalg import devices, programs

_PRODUCT = re.compile(r"stablehlo\.(?:dot_general|convolution).*")
_FULL_PRECISION = re.compile(r"(\[HIGHEST, HIGHEST\]|num_primitive_operations = 6)(?!.*f16>)")


@dataclasses.dataclass(frozen=True)
class Program:
    """A call with its arrays' values left out: each leaf is a `ShapeDtypeStruct`, or static."""

    name: str
    function: Callable[..., Any]
    structure: Any
    leaves: tuple[Any, ...]
    x64: bool = False
    times: int = 1
    in_place: bool = False

    @classmethod
    def of(cls, name: str, function: Any, args: Any, kwargs: Any, x64: bool = False) -> "Program":
        def without_value(leaf: Any) -> Any:
            if not eqx.is_array(leaf):
                return leaf
            kind = jax.typeof(leaf)
            return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)

        leaves, structure = jax.tree.flatten((args, kwargs))
        with jax.enable_x64(x64):
            return cls(name, function, structure, tuple(map(without_value, leaves)), x64)

    def lower(self, platform: str, device: Any = None) -> jax.stages.Lowered:
        """Refuse a product that `platform` would round. Arrays with no place go on `device`."""
        shapes, static = eqx.partition(self.leaves, lambda x: isinstance(x, jax.ShapeDtypeStruct))

        def on_arrays(arrays: Any) -> Any:
            args, kwargs = self.structure.unflatten(eqx.combine(arrays, static))
            return eqx.filter(self.function(*args, **kwargs), eqx.is_array)

        placed = {}
        if device is not None and not any(x.sharding for x in jax.tree.leaves(shapes)):
            sharding = NamedSharding(Mesh([device], ("device",)), PartitionSpec())
            placed = {"in_shardings": sharding, "out_shardings": sharding}
        with jax.enable_x64(self.x64), devices.assuming(platform), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers")  # All are offered.
            traced = jax.jit(on_arrays, donate_argnums=(0,) * self.in_place, **placed).trace(shapes)
            lowered = traced.lower(lowering_platforms=(platform.replace("gpu", "cuda"),))
        if not all(map(_FULL_PRECISION.search, _PRODUCT.findall(lowered.as_text()))):
            raise ValueError(f"`{self.name}` has a product below full precision on {platform}.")
        return lowered


class Built(NamedTuple):
    """A compiled program. `added` is the bytes that it holds beyond its arguments."""

    seconds: float
    peak: int
    added: int
    text: str
    times: int = 1


def record(call: Callable[[], Any]) -> list[Program]:
    """The distinct programs that `call()` runs, in order."""
    with programs.recording() as calls:
        call()
    if not calls:
        raise RuntimeError("The call ran no function that is marked `compiled`.")
    counts = Counter(Program.of(call[0].__name__, *call[:4]) for call in calls)
    return [dataclasses.replace(program, times=times) for program, times in counts.items()]


def traced(function: Callable[..., Any], shapes: Any, platform: str) -> list[Program]:
    """The distinct programs that `function` would run on arrays of these shapes."""
    with devices.assuming(platform):
        steps = [step.params for step in jax.make_jaxpr(function)(*shapes).eqns]
    found = []
    for jaxpr, times in Counter(step["jaxpr"] for step in steps if "jaxpr" in step).items():
        step = next(step for step in steps if step.get("jaxpr") is jaxpr)
        program = Program.of(step["name"], jaxpr_as_fun(jaxpr), [*map(_like, jaxpr.in_avals)], {})
        found.append(
            dataclasses.replace(program, times=times, in_place=any(step["donated_invars"]))
        )
    return found


def _like(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)


@contextlib.contextmanager
def planning_for(platform: str, memory: int) -> Iterator[list[int]]:
    """Have the library plan for such a device, and collect the bytes that it says it will need.

    Its programs still run on the CPU.
    """
    device = SimpleNamespace(platform=platform, memory_stats=lambda: {"bytes_limit": memory})
    claims: list[int] = []

    def check_memory(needed: int, *rest: Any, **options: Any) -> None:
        claims.append(needed)
        devices.check_memory(needed, *rest, **options)

    def working_memory(*arguments: Any) -> int:
        claims.append(devices.working_memory(*arguments))
        return claims[-1]

    stand_ins = {f.__name__: f for f in (check_memory, working_memory)}
    stand_ins["device_of"] = lambda *_: device
    for name in ukpjax.__all__:  # Some modules load only when they are first used.
        getattr(ukpjax, name)
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("ukpjax.") and module not in (devices, programs):
                for used in stand_ins.keys() & vars(module).keys():
                    stack.enter_context(mock.patch.object(module, used, stand_ins[used]))
        yield claims


def build(program: Program, device: Any) -> Built:
    lowered, start = program.lower(device.platform, device), time.perf_counter()
    with jax.enable_x64(program.x64):
        compiled = lowered.compile()
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
    added = memory.output_size_in_bytes + memory.temp_size_in_bytes - memory.alias_size_in_bytes
    return Built(
        seconds, memory.argument_size_in_bytes + added, added, compiled.as_text(), program.times
    )
