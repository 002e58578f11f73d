"""Whether a ranking of representations depends on λ and the lengthscale."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Bool, Float

from ukpjax._door import as_floats, check_positive, enumerated
from ukpjax._inference.measuring import ukp
from ukpjax.kernels import Gaussian, Kernel

_TIED = 1e-3  # Distances are computed to this share of themselves.
_SHOWN = 10


@dataclasses.dataclass(frozen=True, eq=False)
class Ranking:
    """What `ranking` returns.

    Attributes:
        order: the keys or positions of `reps`, nearest first, by mean rank over resolved settings.
        swaps: for each pair `(nearer, further)`, any resolved `(lengthscale, lam)` that reverse it.
        distances: (lengthscales, λ, M), with `reps` in their given order.
        resolved, problems: False where `distance` would warn, which does not count; and why.
    """

    order: tuple[Any, ...]
    swaps: dict[tuple[Any, Any], list[tuple[float, float]]]
    distances: Float[np.ndarray, "S L M"]
    resolved: Bool[np.ndarray, "S L"]
    problems: tuple[str, ...]

    @property
    def stable(self) -> bool:
        """Whether at least two settings are resolved, and all that are give the same order."""
        return bool(self.resolved.sum() > 1 and not self.swaps)

    def __str__(self) -> str:
        count, against = self.resolved.sum(), len(set(itertools.chain(*self.swaps.values())))
        lines = [
            f"nearest first: {', '.join(map(str, self.order))}",
            f"holds at {count - against} of {count} resolved settings: "
            + ("stable" if self.stable else "not stable"),
        ]
        for (nearer, further), settings in itertools.islice(self.swaps.items(), _SHOWN):
            lines.append(
                f"- {further} is nearer than {nearer} at {len(settings)}, such as "
                f"lengthscale={settings[0][0]:g}, lam={settings[0][1]:g}"
            )
        if len(self.swaps) > _SHOWN:
            lines.append(f"- and {len(self.swaps) - _SHOWN} more pairs swap")
        return "\n".join([*lines, *(f"- {problem}" for problem in self.problems)])


def ranking(
    target: ArrayLike,
    reps: Iterable[ArrayLike],
    *,
    lam: ArrayLike | Iterable[float] = (1e-3, 1e-2, 1e-1, 1.0),
    lengthscale: ArrayLike | Iterable[float] = (0.5, 1.0, 2.0),
    kernel: Callable[[float], Kernel] = Gaussian,
    **options: Any,
) -> Ranking:
    """Rank `reps` by their distance to `target` at each `lam` with each `kernel(lengthscale)`.

    It looks at these rows only: `closer` tests a pair against sampling. Distances within 0.1% of
    each other count as tied. `options` are those of `pairwise`.
    """
    named = enumerated(reps, "reps")
    if len(named) < 2:
        raise ValueError("`reps` holds one representation. Pass at least two to rank.")
    if isinstance(kernel, Kernel):
        raise TypeError(
            f"`kernel` is {kernel}, whose lengthscale is fixed. Pass a function of the "
            "lengthscale, such as `kernels.Gaussian`."
        )
    if options.get("integrate"):
        raise ValueError("`ranking` compares the values of `lam`. Drop `integrate`.")
    names = list(reps if isinstance(reps, Mapping) else range(len(named)))
    scales, lams = _grid(lengthscale, "lengthscale"), _grid(lam, "lam")
    found = [
        ukp({"target": target}, named, options | {"kernel": kernel(scale), "lam": lams})
        for scale in scales
    ]
    distances = np.array([one.value[:, 0] for one in found])
    resolved = ~np.array([np.any(one.collapsed, axis=(1, 2)) for one in found])

    counted = distances[resolved] if resolved.any() else distances.reshape(-1, len(names))
    beaten = counted[:, :, None] > (1 + _TIED) * counted[:, None, :]
    order = np.lexsort([counted.mean(axis=0), beaten.sum(axis=(0, 2))])
    settings = list(itertools.compress(itertools.product(scales, lams), resolved.flat))
    swaps = {
        (names[i], names[j]): against
        for i, j in itertools.combinations(order, 2)
        if (against := list(itertools.compress(settings, beaten[:, i, j])))
    }
    problems = [
        f"With lengthscale={scale:g}: {problem}"
        for scale, one in zip(scales, found, strict=True)
        for problem in one.collapses
    ]
    return Ranking(tuple(names[i] for i in order), swaps, distances, resolved, tuple(problems))


def _grid(values: Any, name: str) -> list[float]:
    check_positive(values, name)
    grid = np.ravel(as_floats(values, name)).tolist()
    if not grid:
        raise ValueError(f"`{name}` is empty. Pass at least one value.")
    return grid
