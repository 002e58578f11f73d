"""UKP as a loss between the layers of two networks."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ukpjax._compare import tokens
from ukpjax._compare.distances import between_two, squared_distance
from ukpjax._door.arrays import AnyArray, as_floats, check_finite, is_concrete
from ukpjax._door.layers import Named, paired_layers
from ukpjax._door.options import check_count, check_key, check_one_lam
from ukpjax._door.representations import as_mask
from ukpjax._linalg.batching import batch_map, stacked
from ukpjax._linalg.programs import compiled
from ukpjax.kernels import Kernel

Layers = ArrayLike | Sequence[ArrayLike] | Mapping[Any, ArrayLike]
Rows = tuple[AnyArray, AnyArray, AnyArray]
"""The student's rows, the teacher's, and the mask over both."""

_chosen, _taken = compiled(tokens.chosen), compiled(tokens.taken)


def alignment_loss(
    student: Layers,
    teacher: Layers,
    *,
    mask: ArrayLike | None = None,
    key: Array | None = None,
    max_tokens: int = 256,
    feature_axis: int | None = None,
    kernel: Kernel | None = None,
    lam: ArrayLike | None = None,
    normalize: bool | str | None = None,
    relative: bool = False,
) -> Float[Array, ""]:
    """The mean over pairs of layers of `squared_distance`, with real tokens as rows.

    Args:
        student, teacher: a layer each, or matching lists or dicts: (batch, width), (batch, tokens,
            width), or a map whose pixels are tokens. Widths may differ. Both get gradients.
        mask: (batch, tokens), (batch, height, width) or (batch,); True or 1 for what is real.
        key: which tokens to take if there are more than `max_tokens`. Pass a new one at each step.
        feature_axis: 1 or -1, for a map's channels, where the shapes do not tell.
        kernel, lam, normalize, relative: as in `distance`, with one `lam`.
    """
    check_count(max_tokens, "max_tokens", minimum=2)
    check_one_lam(lam)
    if key is not None:
        check_key(key)
    keep = None if mask is None else as_mask(mask)
    pairs = paired_layers(student, teacher, keep, _layer, feature_axis)
    random = tokens.draws(np.uint32(0) if key is None else key, max_tokens)
    rows = _rows(pairs, keep, random)
    options: Any = dict(kernel=kernel, lam=lam, normalize=normalize, relative=relative)
    if not is_concrete(rows, options):
        return mean_gap(rows, **options)
    gaps = [
        between_two(dict(zip(pair, sides, strict=True)), False, mask=real, **options)
        for pair, (*sides, real) in zip(pairs, rows, strict=True)
    ]
    return _mean(gaps)


def _layer(x: Any, name: str) -> AnyArray:
    # NumPy reads a CPU's array where it lies, and compiles nothing for a new length.
    on_host = isinstance(x, jax.Array) and is_concrete(x) and jax.default_backend() == "cpu"
    return as_floats(np.asarray(x) if on_host else x, name)


def _rows(pairs: list[Named], mask: AnyArray | None, random: Array) -> list[Rows]:
    @functools.cache
    def choice(*leading: int) -> tuple[Any, Any, AnyArray]:
        shape, given = (*leading, 1), np.ones(leading[0], bool) if mask is None else mask
        size = tokens.room(shape, len(random) - 1)
        if is_concrete(mask, random):
            real = tokens.real_tokens(shape, given, np)
            return real, *tokens.chosen(real, jax.device_get(random), size, np)
        # The caller compiles for each shape anyway, so spare rows would gain nothing.
        size, real = min(size, max(math.prod(leading), 2)), tokens.real_tokens(shape, given, jnp)
        return real, *_chosen(real, random, size, jnp)

    def rows_of(name: str, x: AnyArray) -> AnyArray:
        real, places, _ = choice(*x.shape[:-1])
        if not is_concrete(x, places):
            return _taken(x, places, jnp)
        flat = name if x.ndim == 2 else f"{name}.reshape(-1, {x.shape[-1]})"
        check_finite(x.reshape(real.size, -1), flat, real.ravel())
        return tokens.taken(x, places, np) if isinstance(x, np.ndarray) else _taken(x, places, jnp)

    return [
        (rows_of(first, a), rows_of(second, b), choice(*a.shape[:-1])[2])
        for (first, a), (second, b) in (pair.items() for pair in pairs)
    ]


@compiled
def mean_gap(rows: Sequence[Rows], **options: Any) -> Float[Array, ""]:
    """The mean squared distance. Layers of one shape are one loop, or one batch."""

    def gap(a: Array, b: Array, keep: Array) -> Array:
        return squared_distance(a, b, mask=keep, **options)

    alike: dict[Any, list[Rows]] = {}
    for layer in rows:
        alike.setdefault(tuple(x.shape for x in layer), []).append(layer)
    return jnp.concatenate([batch_map(gap, *stacked(group)) for group in alike.values()]).mean()


@compiled
def _mean(gaps: list[Array]) -> Array:
    return jnp.stack(gaps).mean()
