"""Compile functions of pytrees, and keep a bounded number of the programs."""

import enum
import functools
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer
from jax.sharding import Mesh

from ukpjax._linalg import devices
from ukpjax._linalg.devices import assumed_platform, device_of, holding

Result = TypeVar("Result")

KEPT = 48  # Programs of each function. One holds several MB for as long as it is kept.
# A program for a CPU also holds up to 500 memory maps, and Linux ends a process that has 65,530.
KEPT_IN_ALL = 128


class Effort(enum.Enum):
    """What XLA spends on a program for a CPU. Each step up takes about twice as long to compile."""

    PLAIN = enum.auto()  # LLVM does not optimise it.
    HURRIED = enum.auto()  # By the older emitter, whose loops are not vectorised if run in place.
    TUNED = enum.auto()


_HOST = (np.ndarray, np.generic)
_latest: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
_lock = threading.Lock()
_calls: ContextVar[list[Any] | None] = ContextVar("calls", default=None)
_ahead: ContextVar[bool] = ContextVar("ahead", default=False)
_effort: ContextVar[Effort] = ContextVar("effort", default=Effort.HURRIED)
_begun: weakref.WeakKeyDictionary[Any, Future[None]] = weakref.WeakKeyDictionary()


def compiled(
    function: Callable[..., Result], *, donate: bool = False, hurried: bool = False
) -> Callable[..., Result]:
    """`jax.jit` in which arrays are traced and all other leaves are static.

    Called on concrete arrays, it knows their platform, and traces no other platform's branches.
    With `donate`, the result may overwrite the first argument. `hurried` is for large programs that
    run for about as long as they take to compile: they get the effort that `compiling` sets.
    """

    @functools.lru_cache(KEPT)
    def program(
        structure: Any, static: tuple[Any, ...], platform: str | None, effort: Effort, *_: Any
    ) -> Any:
        def on_arrays(arrays: list[Any]) -> Any:
            leaves = [a if s is None else s[1] for a, s in zip(arrays, static, strict=True)]
            args, kwargs = structure.unflatten(leaves)
            with devices.assuming(platform):
                out, rest = eqx.partition(function(*args, **kwargs), eqx.is_array)
            return out, _Static(*jax.tree.flatten(rest))

        def traced(donated: list[Any], kept: list[Any]) -> Any:
            if any(s is not None and s[0] is Mesh for s in static):  # It lays out its own work.
                return on_arrays(donated + kept)
            return devices.on_automatic_axes(on_arrays, donated + kept)

        traced.__name__ = function.__name__
        options = None if effort is Effort.TUNED else _hurry(effort)
        # An argument that is not read still says which devices the program runs on.
        return jax.jit(traced, donate_argnums=0, keep_unused=True, compiler_options=options)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
        static: Any = tuple(None if eqx.is_array(leaf) else (type(leaf), leaf) for leaf in leaves)
        platform, effort = assumed_platform(), Effort.TUNED
        if concrete := not is_traced(arrays):
            mesh = next((leaf for leaf in leaves if isinstance(leaf, Mesh)), None)
            platform = (device := device_of(arrays, mesh)).platform
            effort = _effort.get() if hurried and platform == "cpu" else effort
            if (calls := _calls.get()) is not None and not _ahead.get():
                calls.append((call, args, kwargs, jax.config.values["jax_enable_x64"], device))
            arrays = [jax.device_put(a) if isinstance(a, _HOST) else a for a in arrays]
        shapes = tuple((a.shape, a.dtype) for a in arrays if a is not None)
        first = len(jax.tree.leaves(args[0])) if donate else 0
        try:
            jitted = program(structure, static, platform, effort, shapes)
        except TypeError as error:
            raise ValueError(
                f"A kernel, loss or optimiser holds something that cannot be compiled ({error}). "
                "Make its class an `equinox.Module`, or a frozen dataclass."
            ) from None
        if concrete:
            _mark_used(jitted)
            if _ahead.get():
                jitted = functools.partial(_begin, jitted)
            elif (begun := _begun.pop(jitted, None)) is not None:
                wait([begun])  # If it failed, the call fails in the same way.
        out, rest = jitted(arrays[:first], arrays[first:])
        return eqx.combine(out, rest.structure.unflatten(rest.leaves)) if rest.leaves else out

    return call


def ahead() -> AbstractContextManager[Any]:
    """In here a compiled call returns zeros, having begun to compile for the same call made later.

    XLA then compiles side by side, while this thread traces the next program or runs the first.
    """
    return holding(_ahead, True)


def compiling(effort: Effort) -> AbstractContextManager[Any]:
    """In here, `hurried` programs get this effort."""
    return holding(_effort, effort)


def effort_for(entries: int) -> AbstractContextManager[Any]:
    """`compiling`, for a program that runs a few times on arrays of this size."""
    return compiling(Effort.PLAIN if entries <= 2**17 else Effort.HURRIED)


def recording() -> AbstractContextManager[list[tuple[Any, ...]]]:
    """Collect `(function, args, kwargs, x64, device)` for each compiled call on concrete arrays."""
    return holding(_calls, [])


def is_plain() -> bool:
    return _effort.get() is Effort.PLAIN


def _begin(jitted: Any, *arguments: Any) -> Any:
    lowered, x64 = jitted.lower(*arguments), jax.config.values["jax_enable_x64"]

    def compile_it() -> None:
        with jax.enable_x64(x64):  # Each thread has its own setting.
            lowered.compile()

    pool = ThreadPoolExecutor(1)
    _begun[jitted] = pool.submit(compile_it)
    pool.shutdown(wait=False)
    return jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), lowered.out_info)


def _mark_used(jitted: Any) -> None:
    """Free the program that has lain unused the longest, if there are too many."""
    with _lock:
        _latest.pop(jitted, None)
        _latest[jitted] = None
        if len(_latest) > KEPT_IN_ALL:
            del _latest[oldest := next(iter(_latest))]
            oldest.clear_cache()


@functools.cache
def _hurry(effort: Effort) -> dict[str, Any] | None:
    """Options that halve the time to compile for a CPU, in the versions of XLA that have them."""
    if effort is Effort.PLAIN:
        return (_hurry(Effort.HURRIED) or {}) | {"xla_backend_optimization_level": 0}
    options: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False}
    nothing = jax.device_put(np.zeros(0, np.float32), devices.host_device())
    try:
        jax.jit(lambda x: x).lower(nothing).compile(options)
    except jax.errors.JaxRuntimeError:
        return None
    return options


def constant(tree: Any) -> Any:
    """`tree`, with no derivative flowing through its traced arrays."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if isinstance(x, Tracer) else x, tree)


def without_derivative(error: type[Exception], message: str) -> Callable[[Any], Any]:
    """An identity that raises `error` when it is differentiated."""
    identity = jax.custom_jvp(lambda x: x)

    @identity.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise error(message)

    return identity


def is_readable(tree: Any) -> bool:
    """Whether results computed from `tree` have values, as they do under `grad` but not `jit`."""
    return not is_traced(constant(tree))


def is_traced(*trees: Any) -> bool:
    """Whether results from `trees` are tracers. Under `jit`, even those of constants are."""
    if any(isinstance(a, Tracer) for a in jax.tree.leaves(trees)):
        return True
    return isinstance(jax.device_put(np.False_), Tracer)


@jax.tree_util.register_static
class _Static:
    """The part of a result that is not arrays."""

    def __init__(self, leaves: list[Any], structure: Any) -> None:
        self.leaves, self.structure = leaves, structure
