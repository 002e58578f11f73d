"""The spread and the bias of any statistic, from its values on halves and quarters of the rows."""

import statistics
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from jaxtyping import Bool, Float, Int

from ukpjax._linalg.hashing import index_hash
from ukpjax._progress import progress_bar

Values = Float[np.ndarray, "..."]
Part = tuple[Int[np.ndarray, " size"], Bool[np.ndarray, " size"]]
"""The indices of some rows, and a mask that is False where they are only padding."""
Statistic = Callable[[list[Part]], Iterable[Values]]

SMALL = 512  # Up to this many rows, compiling and calling cost more than computing does.
_SPLITS_PER_QUARTERING = 4  # Quarters give only a mean, which needs fewer than a spread does.


def subsampled(
    statistic: Statistic,
    rows: Int[np.ndarray, " n"],
    groups: Int[np.ndarray, " n"],
    splits: int,
    power: int,
    progress: bool,
) -> tuple[Float[np.ndarray, "splits ..."], list[Values], list[float]]:
    """`statistic` on random parts of `rows` that split no group.

    It gives contrasts between halves; then the mean of its `power` over halves, and over quarters
    if there are rows enough; and the rows that each mean rests on.
    """
    halves = [rows[part] for part in _parts(groups, 2, splits)]
    quarters = [rows[part] for part in _parts(groups, 4, -(-splits // _SPLITS_PER_QUARTERING))]
    levels = [level for level in (halves, quarters) if level]
    parts = []
    for level in levels:  # Parts that are padded to one length share a program.
        length = max(map(len, halves + quarters if len(rows) <= SMALL else level))
        length += -length % 32
        parts += [(np.resize(part, length), np.arange(length) < len(part)) for part in level]
    values = []
    with progress_bar(len(parts), "subsamples", progress) as bar:
        for value in statistic(parts):
            values.append(np.asarray(value, np.float64))
            bar.update(1)
    found = np.split(np.array(values), [len(halves)])
    # Halves are independent, with twice the whole's variance. So contrasts have the whole's.
    return (
        (found[0][::2] - found[0][1::2]) / 2,
        [np.mean(level**power, axis=0) for level in found[: len(levels)]],
        [statistics.harmonic_mean(list(map(len, level))) for level in levels],
    )


def _parts(groups: np.ndarray, parts: int, count: int) -> Iterator[np.ndarray]:
    """Masks of `count` partitions, if each part gets two groups. They are the same every time."""
    total = groups.max() + 1
    for cut in range(count if total >= 2 * parts else 0):
        places = np.argsort(index_hash(np.arange(total), seed=cut, stream=parts))
        yield from (places[groups] // (total // parts) == part for part in range(parts))


def limits(values: list[Values], sizes: list[float], offset: Values) -> tuple[Values, Values]:
    """Where the line through two values, and the parabola through all, reach infinite size.

    Both are in `1 / (size + offset)`, in which the bias of a smooth statistic is a power series.
    """
    x = [1 / (size + offset) for size in sizes]
    slopes = [(values[i + 1] - values[i]) / (x[i + 1] - x[i]) for i in range(len(x) - 1)]
    line = values[0] - slopes[0] * x[0]
    return line, line + (slopes[-1] - slopes[0]) / (x[-1] - x[0]) * x[0] * x[1]
