"""Fingerprints: summaries of about 1 MB from which UKP distances can be estimated later."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float

from ukpjax._compare import resolution
from ukpjax._compare.clipping import Whole, clipped
from ukpjax._compare.fingerprints.sketches import BLOCKS, TAIL_BLOCKS, Summing, sketches
from ukpjax._compare.fingerprints.streams import Chunk, Stream, Survey, head, named, rescaled
from ukpjax._compare.medians import MEDIAN_ROWS, median_distance
from ukpjax._compare.settings import lam_grid, normalization, same_setting
from ukpjax._door import Named, check_count, check_mesh, enumerated, is_concrete, warn
from ukpjax._door.alignment import check_same_order
from ukpjax._linalg.factorisations import whitening
from ukpjax._linalg.programs import compiled
from ukpjax._linalg.separation import squared_separation
from ukpjax._pytrees import Stored
from ukpjax.kernels import Gaussian, Kernel
from ukpjax.kernels._base import as_kernel
from ukpjax.kernels._gram import Gram
from ukpjax.kernels._parameters import thawed

_ROUNDING = 1e-6  # Of float32 sums, relative to them.
_SAMPLED_BULK = 0.02  # By how much of itself a distance may move, if a sample sets the scale.


class Fingerprint(Stored):
    """What `fingerprint` returns: a pytree with its settings, its `rows` and its key's `seed`."""

    kernel: Kernel
    lam: Float[np.ndarray, "*L"]
    normalize: bool | str = eqx.field(static=True)
    size: int = eqx.field(static=True)
    rank: int = eqx.field(static=True)
    seed: int = eqx.field(static=True)
    label: str | None = eqx.field(static=True)
    rows: int = eqx.field(static=True)
    _blocks: Float[np.ndarray, "*L blocks side side"]
    _tail: Float[np.ndarray, "*L tail side side"]  # What the later half of the landmarks added.
    _residuals: Float[np.ndarray, " buckets"]  # A sketch of the diagonal of K − FFᵀ, over n.
    _missed: float  # tr(K − FFᵀ) / n
    _gained: float  # By how much the later half of the landmarks lowered that.
    _pulled: float | None = None  # How far "robust" departs from True on these rows, from 0 to 1.
    _totals: Float[np.ndarray, "*L 3"] | None = None  # tr H, 1ᵀH1 and ‖H‖².
    _labels: Float[np.ndarray, " 3"] | None = None  # The `label_sums` of frames.

    def _serves(self, normalize: bool | str) -> bool:
        """Whether it is what this setting gives. Without huge rows, True and "robust" agree."""
        alike = not is_concrete(self) or self._pulled == 0
        given = {self.normalize, normalize}
        return len(given) == 1 or (alike and given == {True, "robust"})

    def __repr__(self) -> str:
        if not self._is_single(self._residuals, 1):
            return super().__repr__()
        return (
            f"Fingerprint(rows={self.rows}, kernel={self.kernel}, lam={self.lam}, "
            f"normalize={self.normalize}, size={self.size}, rank={self.rank}, seed={self.seed}, "
            f"label={self.label!r})"
        )


def fingerprint(
    rep: Any,
    *,
    kernel: Kernel | None = None,
    lam: ArrayLike | None = None,
    normalize: bool | str | None = None,
    size: int = 512,
    rank: int = 1024,
    key: int | Array = 0,
    label: str | None = None,
    progress: bool = False,
    mesh: Mesh | None = None,
) -> Any:
    """Summarise a representation, in time linear in its rows and in memory that ignores them.

    Fingerprints of the same inputs, with the same settings and `key`, stand in for their
    representations in `distance` and `pairwise`. `rep` is read twice; batching changes nothing.

    Args:
        rep: an array or a memory map, or a function that returns a fresh iterator over the same
            batches each time. Dicts of layers give a dict of fingerprints.
        kernel, lam, normalize: as in `distance`. A median, or the bulk, is measured on a sample.
        size: the sketch holds about `size²` float32 numbers for each `lam`.
        rank: the number of Nyström landmarks. Raise it for a small `lam` or lengthscale.
        key: a JAX key or an integer seed; `jax.random.key(1)` and `1` are the same.
        label: a name for the inputs. Fingerprints whose labels differ are never compared.
        mesh: devices to share the rows among. With several processes, each passes the same `rep`.
    """
    kernel = Gaussian(1.0) if kernel is None else as_kernel(kernel)
    lam, seed = np.array(lam_grid(lam), np.float64), _seed(key)
    normalize = normalization(normalize)
    check_count(size, "size")
    check_count(rank, "rank")
    check_mesh(mesh)
    if not isinstance(label, str | None):
        raise TypeError(f"`label` must be a string or None, but is {label!r}.")

    stream = Stream(rep, devices=1 if mesh is None else mesh.size, progress=progress)
    surveys = stream.survey(rank=max(rank, MEDIAN_ROWS), seed=seed)
    scaled, pulled, shapes, summing = {}, {}, {}, {}
    for layer, survey in surveys.items():
        scaled[layer], pulled[layer] = _scaling(survey, kernel, normalize)
        landmarks = head(scaled[layer](survey.landmarks), rank)
        # Where `lam` allows, float64 takes float32's jitter, so that their fingerprints agree.
        jitter = np.asarray(min(float(np.finfo(np.float32).eps), 1e-3 * lam.min()), landmarks.dtype)
        basis, shapes[layer] = _basis(kernel, landmarks, jitter, normalize)
        summing[layer] = Summing(kernel, landmarks, basis, BLOCKS * -(-size // 8), seed, mesh)
    for layer, chunk in stream.replay(surveys):
        summing[layer].add(scaled[layer](chunk), chunk.length)

    made = {}
    for layer, survey in surveys.items():
        sums, n = summing.pop(layer).total(), survey.rows
        dtype = sums.moments.dtype
        parts, gained = jax.device_get(sketches(sums, (n * lam.reshape(-1)).astype(dtype)))
        blocks, tail, totals = (
            p.reshape(lam.shape + p.shape[1:]).astype(np.float32) for p in parts
        )
        residuals, residual = jax.device_get((sums.residuals, sums.residual))
        if not np.isfinite(blocks).all():
            raise ValueError(
                f"The fingerprint of `{named(layer)}` is not finite in {dtype}: `kernel` overflows "
                "on it or is not positive definite, or `lam` is too small. Check the kernel, use "
                "the default `normalize`, or raise `lam`."
            )
        made[layer] = Fingerprint(
            *(kernel, lam, normalize, int(size), int(rank), seed, label, n, blocks, tail),
            _residuals=residuals.astype(np.float32) / n,
            _missed=max(float(residual) / n, 0.0),
            _gained=float(gained) / n,
            _pulled=pulled[layer],
            _totals=totals,
            _labels=survey.labels,
        )
        shape = jax.device_get(shapes[layer])
        _warn_if_unresolved(made[layer], named(layer), shape, totals[..., 0].reshape(-1))
    return made.get(..., made)


def _scaling(
    survey: Survey, kernel: Kernel, normalize: bool | str
) -> tuple[Callable[[Chunk], Array], float]:
    """What normalises a chunk, and how much of a difference "robust" makes."""
    scale, pulled = survey.spread if normalize and survey.spread else 1.0, 0.0
    if normalize in (True, "robust"):
        shifted = partial(rescaled, centre=0 * survey.offset, scale=scale)
        sample = shifted(survey.landmarks)
        known = survey.offset, survey.spread, survey.radius
        whole = Whole(*(np.asarray(field / scale, sample.dtype) for field in known))
        pulled = float(jax.device_get(_clipped(sample, sample, whole)[1]))
        if pulled and normalize == "robust":
            return lambda chunk: _clipped(shifted(chunk), sample, whole)[0], pulled
    centred = normalize or kernel._shiftable(len(survey.origin))
    centre = np.where(centred, survey.offset, -survey.origin)
    if normalize == "median":
        scale *= jax.device_get(_median(rescaled(survey.landmarks, centre, scale))).item()
    return partial(rescaled, centre=centre, scale=scale), pulled


@compiled
def _clipped(rows: Array, sample: Array, whole: Whole) -> tuple[Array, Array]:
    weights = jnp.pad(jnp.full(len(sample), 1 / len(sample), sample.dtype), (len(rows), 0))
    both, pulled = clipped(jnp.concatenate([rows, sample]), weights, whole)
    return both[: len(rows)], pulled


@compiled
def _median(landmarks: Array) -> Array:
    return median_distance(landmarks, jnp.ones(len(landmarks), landmarks.dtype))


@compiled
def _basis(
    kernel: Kernel, landmarks: Array, jitter: Array, normalize: bool | str
) -> tuple[Array, resolution.Shape]:
    roots = jnp.full(len(landmarks), len(landmarks) ** -0.5, landmarks.dtype)
    shape = resolution.gram_shape(Gram(kernel, landmarks, roots))
    huge = resolution.huge_rows(landmarks, landmarks, roots**2, normalize)
    return whitening(kernel(landmarks), jitter), shape._replace(huge=huge)


def _seed(key: Any) -> int:
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    if eqx.is_array(key) and key.dtype == np.uint32 and key.shape in ((2,), (4,)):
        high, low = map(int, np.asarray(key)[-2:])
        return high << 32 | low
    if not isinstance(key, int | np.integer) or not 0 <= key < 2**64:
        raise TypeError(
            f"`key` must be one JAX key or an integer from 0 to 2**64 − 1, not {key!r}."
        )
    return int(key)


def _warn_if_unresolved(fp: Fingerprint, name: str, shape: Any, dimension: np.ndarray) -> None:
    n, m, lam = fp.rows, min(fp.rank, fp.rows), fp.lam.reshape(-1)
    diagonal, overlap, contrast, huge = shape
    # What the features miss acts like a multiple of the identity, and adds to tr H as one would.
    dimension = dimension + (n - dimension) * fp._missed / (n * lam + fp._missed)
    fields = np.broadcast_arrays(dimension, 0, 0, overlap * n / m, contrast)
    health: Any = resolution.Health(*(field[None] for field in fields))  # type: ignore[arg-type]
    problems = resolution.collapses(health, [name], n, lam)
    if huge and huge.rows:
        problems.append(
            f"`{name}` has nearly all its variance in a few rows, so the others look alike and "
            "barely count. Pass `normalize='robust'`, or leave those rows out."
        )
    if not problems and fp._missed > diagonal / 2:
        problems.append(
            f"`rank` = {fp.rank} leaves out over half of the Gram matrix of `{name}`, so "
            "distances will be rough. Raise `rank` or the lengthscale."
        )
    if lam.min() < 100 * np.finfo(diagonal.dtype).eps * diagonal:
        problems.append(
            f"lam={lam.min():.3g} is below what a fingerprint resolves in {diagonal.dtype}. "
            "Raise `lam`" + (", or enable float64." if diagonal.dtype == np.float32 else ".")
        )
    for problem in problems:
        warn(problem)


def squared_distances(
    fps: Sequence[Fingerprint], others: Sequence[Fingerprint] | None = None
) -> Float[Array, "*L M N"]:
    """Estimated squared UKP distances, within `fps` or from each of them to each of `others`."""
    _check_comparable(fps, others)
    if is_concrete(fps, others):
        squares = sum(_by_block(fps, others, lambda fp: fp._blocks)) / BLOCKS
        return jax.device_put(np.asarray(squares))
    first = fps[0]
    sides = [
        jnp.stack([fp._blocks.reshape(first.lam.size, -1) for fp in side], axis=1)
        for side in ([fps] if others is None else [fps, others])
    ]
    squares = jax.lax.map(lambda parts: squared_separation(*parts), sides) / BLOCKS
    # Settings that are arrays cannot be read here, so a mismatch is NaN.
    everyone = [*fps, *(others or ())]
    held = [jax.tree.leaves(eqx.filter((fp.kernel, fp.lam), eqx.is_array)) for fp in everyone]
    agree = [jnp.allclose(a, b, 1e-6, 0) for s in held for a, b in zip(s, held[0], strict=True)]
    squares = jnp.where(jnp.all(jnp.array(agree)), squares, jnp.nan)
    return squares.reshape(first.lam.shape + squares.shape[1:])


def unrelated(fps: Sequence[Fingerprint], others: Sequence[Fingerprint] | None) -> Any:
    """The mean squared distance over all orders of one side's rows; infinite where that is 0."""
    sides: Any = [[fp._totals for fp in side] for side in (fps, others or fps)]
    if any(totals is None for side in sides for totals in side):
        raise ValueError(
            "A fingerprint from an earlier release lacks the sums that `relative=True` needs. Make "
            "it again, or drop `relative`."
        )
    xp, n = np if is_concrete(sides) else jnp, float(fps[0].rows)
    a, b = (xp.moveaxis(xp.stack(side, axis=-1), -2, 0) for side in sides)
    a, b = a[..., :, None], b[..., None, :]
    overlap = a[0] * b[0] / n + (a[1] - a[0]) / n * (b[1] - b[0]) / (n - 1)
    squares = a[2] + b[2] - 2 * overlap
    return xp.where(squares > _ROUNDING * (a[2] + b[2]), squares, xp.inf)


def fingerprint_error(
    fps: Fingerprint | Sequence[Fingerprint],
    others: Fingerprint | Sequence[Fingerprint] | None = None,
    *,
    relative: bool = False,
) -> Float[Array, "*L M N"]:
    """How far each distance between two fingerprints, or lists of them, may lie from the exact one.

    It is three standard errors of the sketch, plus what the Nyström step misses, extrapolated from
    the later half of the landmarks. It errs on the large side, but is no proven bound, and leaves
    out the sampling of inputs, which `diagnose` measures.
    """
    if isinstance(fps, Fingerprint) and isinstance(others, Fingerprint):
        return fingerprint_error([fps], [others], relative=relative)[..., 0, 0]

    def side(given: Any, name: str) -> list[Fingerprint]:
        return [given] if isinstance(given, Fingerprint) else listed(enumerated(given, name))

    fps, others = side(fps, "fps"), None if others is None else side(others, "others")
    _check_comparable(fps, others)
    if not is_concrete(fps, others):
        raise TypeError("`fingerprint_error` reads values, so call it outside `jit` and `vmap`.")
    total = squares = early = np.zeros(())
    for i, block in enumerate(_by_block(fps, others, lambda fp: fp._blocks)):
        total, squares = total + block, squares + block**2
        early = total if i < TAIL_BLOCKS else early
    squared, distance = total / BLOCKS, np.sqrt(total / BLOCKS)

    def shift(change: Any) -> np.ndarray:
        """By how much the distance moves when its square grows by `change`."""
        return np.sqrt(squared + change) - distance

    sampling = 3 * np.sqrt(np.maximum(squares / BLOCKS - squared**2, 0) / (BLOCKS - 1))

    halved = sum(_by_block(fps, others, lambda fp: fp._blocks[..., :TAIL_BLOCKS, :, :] - fp._tail))
    step = sum(_by_block(fps, others, lambda fp: fp._tail))
    # The distance may not have moved by chance, so the size of the step counts too.
    moved = np.hypot(shift(np.abs(early - halved) / TAIL_BLOCKS), shift(step / TAIL_BLOCKS))
    first, second = (np.array([(fp._missed, fp._gained) for fp in s]) for s in (fps, others or fps))
    missed, gained = np.moveaxis(first[:, None] + second[None, :], -1, 0)
    most = 2 * max(fps[0].rows / fps[0].rank - 1, 0)  # The ratio when K = I.
    steps_left = np.minimum(missed / np.maximum(gained, np.finfo(np.float32).tiny), most)

    # An outlier that is no landmark shows in no step, but in its own residual.
    (outliers,) = _by_block(fps, others, lambda fp: fp._residuals[None, None])
    outliers = outliers / fps[0].lam[..., None, None] ** 2
    error = shift(sampling) + steps_left * moved + shift(outliers)
    ours, theirs = ([fp._pulled or 0 for fp in side] for side in (fps, others or fps))
    pulled = np.maximum.outer(ours, theirs)
    error += _SAMPLED_BULK * pulled * distance * (fps[0].rows > max(fps[0].rank, MEDIAN_ROWS))
    return jnp.asarray(error / np.sqrt(unrelated(fps, others)) if relative else error)


def listed(reps: Named) -> list[Fingerprint]:
    """The values, which must all be fingerprints."""
    for name, fp in reps.items():
        if not isinstance(fp, Fingerprint):
            raise TypeError(
                f"`{name}` is not a fingerprint, and they compare only with each other. Pass it "
                "through `ukpjax.fingerprint` with the same settings."
            )
    return list(reps.values())


def _by_block(
    fps: Sequence[Fingerprint],
    others: Sequence[Fingerprint] | None,
    part: Callable[[Fingerprint], Float[np.ndarray, "*L blocks side side"]],
) -> Iterator[Float[np.ndarray, "*L M N"]]:
    """Squared distances between the sketches' blocks, one block at a time.

    Float32 numbers multiply exactly in float64, so near pairs lose nothing to the expanded square.
    """
    parts = [[part(fp) for fp in side] for side in ([fps] if others is None else [fps, others])]
    *grid, count, _, _ = parts[0][0].shape
    for i in range(count):
        sides = [
            np.stack([p[..., i, :, :].reshape(*grid, -1) for p in side], -2, dtype=np.float64)
            for side in parts
        ]
        x, y = sides[0], sides[-1]
        norms = np.vecdot(x, x)[..., :, None] + np.vecdot(y, y)[..., None, :]
        out = norms - 2 * (x @ y.mT)
        yield np.where(out < 64 * np.finfo(np.float64).eps * norms, 0, out)


def _check_comparable(fps: Sequence[Fingerprint], others: Sequence[Fingerprint] | None) -> None:
    first, everyone = fps[0], [*fps, *(others or ())]
    for i, fp in enumerate(everyone):
        for name in ("rows", "label", "kernel", "lam", "size", "rank", "seed"):
            ours, theirs = getattr(first, name), getattr(fp, name)
            if is_concrete(ours, theirs):
                same = same_setting(ours, theirs)
            else:
                same = len({jax.tree.structure(thawed(side)) for side in (ours, theirs)}) == 1
            if not same or (name == "lam" and ours.shape != theirs.shape):
                raise ValueError(
                    f"Fingerprints 0 and {i} cannot be compared: their `{name}` differs ({ours} "
                    f"against {theirs}). Make both from the same inputs with the same settings."
                )
    check_same_order({f"Fingerprint {i}": fp._labels for i, fp in enumerate(everyone)})
    if not any(all(fp._serves(one.normalize) for fp in everyone) for one in everyone):
        i = next(i for i, fp in enumerate(everyone) if fp.normalize != first.normalize)
        raise ValueError(
            f"Fingerprints 0 and {i} cannot be compared: their `normalize` differs "
            f"({first.normalize} against {everyone[i].normalize}) in a way that matters for these "
            "rows. Make both with the same `normalize`."
        )
