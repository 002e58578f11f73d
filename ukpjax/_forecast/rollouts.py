"""Following a rule: through a history, which may be noisy or have gaps, and then ahead.

With `xp=np` this is a loop on the host, which compares rules of many shapes and compiles nothing.
With `xp=jnp` it is one loop on the device.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from ukpjax._forecast.delays import Embedding, Record
from ukpjax._linalg.products import matmul

_ROOM = 3.0  # A forecast stays within this many times the largest swing that has been seen.
_SUSTAINED = 1.2  # Changes that grow by this factor in every quarter of a series go on growing.
_NUDGE = 0.01  # The step of a finite difference, as a share of the noise.


def product(a: Any, b: Any, xp: Any) -> Any:
    """`a @ b` in full precision."""
    return a @ b if xp is np else matmul(a, b)


def limits_of(record: Record, levels: tuple[int, ...]) -> Float[np.ndarray, "4 d"]:
    """The centre and reach of each level, or else change; and the reach's slope and growth rate."""
    runs = record.filled().rows.reshape(-1, record.length, record.rows.shape[1])
    changes, level = np.diff(runs, axis=1), Embedding(1, levels).is_level(runs.shape[2])
    low, high = (np.where(level, f(runs, (0, 1)), f(changes, (0, 1))) for f in (np.min, np.max))
    centre = level * (low / 2 + high / 2)
    slope = growth = np.zeros(len(level))
    if record.length > 8:
        span = 0.75 * record.length
        means = np.array([part.mean(axis=(0, 1)) for part in np.array_split(runs, 4, axis=1)])
        steady = np.abs(np.sign(np.diff(means, axis=0)).sum(axis=0)) == 3
        slope = _ROOM * steady * level * np.abs(means[-1] - means[0]) / span
        sizes = np.array([np.abs(part).max(axis=(0, 1)) for part in np.array_split(changes, 4, 1)])
        grows = (sizes[1:] > _SUSTAINED * sizes[:-1]).all(axis=0) & (sizes[0] > 0)
        ratio = np.divide(sizes[-1], sizes[0], np.ones(len(level)), where=grows)
        growth = 1.5 * np.log(ratio) / span
    return np.stack([centre, _ROOM * np.maximum(high - centre, centre - low), slope, growth])


@dataclasses.dataclass(frozen=True)
class Dynamics:
    """A rule that can be followed. Without `noise`, measurements are taken as exact."""

    embedding: Embedding
    change: Callable[[Any], Any]  # From delay vectors (n, p) to the next changes (n, d).
    limits: Float[Any, "4 d"] | None  # From `limits_of`.
    noise: Any = None  # The σ of a measurement and of the rule's own error, (2, d).
    xp: Any = np

    def ahead(
        self,
        history: Float[Any, "n rows d"],
        known: Float[Any, "n rows+steps e"],
        kicks: Float[Any, "n steps d"] | None = None,
    ) -> tuple[Float[Any, "n 1+steps d"], Bool[Any, " steps"]]:
        """The last row and those after it, each moved by its kick; and the steps at a limit."""
        xp, lags, rows = self.xp, self.embedding.lags, history.shape[1]
        start = history if rows == lags else self._followed(history, known)
        reach = self._reach(start)

        def step(window: Any, i: Any) -> Any:
            row = self._next(window, known[:, rows - lags + i + np.arange(lags + 1)])
            row = row if kicks is None else row + kicks[:, i]
            row, held = self._held(row, window, reach, i + 1)
            return xp.concatenate([window[:, 1:], row[:, None]], axis=1), (row, held.any())

        ahead, held = self._scan(step, start, known.shape[1] - rows)[1]
        return xp.concatenate([start[:, -1:], ahead.swapaxes(0, 1)], axis=1), held

    def slopes(self, windows: Float[Any, "n lags d"], known: Any) -> tuple[Any, Any]:
        """The next rows, and their derivatives in the windows, (n, d, lags·d)."""
        xp, (n, lags, width) = self.xp, windows.shape
        sizes = xp.tile(_NUDGE * self.noise[0], lags)[None]
        nudges = (np.eye(lags * width + 1, lags * width, -1) * sizes).reshape(1, -1, lags, width)
        nudged = (windows[:, None] + nudges).reshape(-1, lags, width)
        rows = self._next(nudged, known.repeat(nudges.shape[1], axis=0)).reshape(n, -1, width)
        return rows[:, 0], (rows[:, 1:] - rows[:, :1]).swapaxes(1, 2) / sizes[None]

    def _next(self, windows: Any, known: Any) -> Any:
        return windows[:, -1] + self.change(self.embedding.vectors(windows, known, self.xp))

    def _followed(self, history: Any, known: Any) -> Float[Any, "n lags d"]:
        """The best guess at the last `lags` rows. With noise, by an extended Kalman filter."""
        xp, lags, (n, rows, width) = self.xp, self.embedding.lags, history.shape
        seen = ~xp.isnan(history)
        counts = seen.cumsum(axis=1)
        first = xp.where(seen & (counts == 1), history, 0).sum(axis=1, keepdims=True)
        # The rule takes over once every variable has had `lags` rows to fill the window.
        begun = (counts > 0).all(axis=2).cumsum(axis=1) > lags
        history = xp.where(seen, history, first)
        reach, eye = self._reach(history), np.eye(lags * width)

        def step(state: Any, i: Any) -> Any:
            window, spread = state
            near = known[:, xp.maximum(i + np.arange(-lags, 1), 0)]
            if self.noise is None:
                guess = self._next(window, near)
            else:
                guess, slopes = self.slopes(window, near)
            live = begun[:, i, None]
            guess = xp.where(live, self._held(guess, window, reach, 0)[0], window[:, -1])
            trusted = seen[:, i] if self.noise is None else seen[:, i] & ~live
            row = xp.where(trusted, history[:, i], guess)
            window = xp.concatenate([window[:, 1:], row[:, None]], axis=1)
            if self.noise is not None:
                spread = xp.where(live[..., None], self._carried(spread, slopes), eye[None])
                window, spread = self._corrected(window, spread, history[:, i], seen[:, i] & live)
            return (window, spread), ()

        spread = None if self.noise is None else xp.asarray(eye)[None].repeat(n, axis=0)
        return self._scan(step, (first.repeat(lags, axis=1), spread), rows)[0][0]

    def _carried(self, spread: Any, slopes: Any) -> Any:
        """The window's covariance one step on. It is kept in units of the measurement noise."""
        xp, (n, width, size), (measured, own) = self.xp, slopes.shape, self.noise
        slopes = slopes * xp.tile(measured, size // width)[None, None] / measured[None, :, None]
        step = xp.concatenate([np.eye(size)[None, width:].repeat(n, axis=0), slopes], axis=1)
        added = xp.diag(xp.concatenate([xp.zeros(size - width), (own / measured) ** 2]))
        return product(product(step, spread, xp), step.swapaxes(1, 2), xp) + added[None]

    def _corrected(self, window: Any, spread: Any, row: Any, seen: Any) -> tuple[Any, Any]:
        """Take in one variable at a time, which needs no solve and skips what is missing."""
        xp, width, units = self.xp, row.shape[1], self.noise[0]
        for i in range(width):
            column = spread[:, :, i - width]
            gain = xp.where(seen[:, i, None], column / (column[:, i - width, None] + 1), 0)
            surprise = (row[:, i] - window[:, -1, i]) / units[i]
            window = window + (gain * surprise[:, None]).reshape(window.shape) * units[None, None]
            spread = spread - gain[:, :, None] * column[:, None]
        return window, (spread + spread.swapaxes(1, 2)) / 2

    def _centre(self, before: Any, limits: Any) -> Any:
        """What a swing is measured from: a level's centre, or else the row before."""
        return self.xp.where(self.embedding.is_level(before.shape[2])[None, None], limits, before)

    def _reach(self, rows: Any) -> Any:
        """The training series' reach, or that of a history that swings further."""
        if self.limits is None:
            return None
        before = self.xp.concatenate([rows[:, :1], rows[:, :-1]], axis=1)
        swings = self.xp.abs(rows - self._centre(before, self.limits[None, :1]))
        return self.xp.maximum(self.limits[1:2], _ROOM * swings.max(axis=1))

    def _held(self, row: Any, window: Any, reach: Any, step: Any) -> tuple[Any, Any]:
        """`row` within its limits, and where it was not."""
        xp = self.xp
        if self.limits is None:
            return row, xp.zeros((), bool)
        room = (reach + self.limits[2:3] * step) * xp.exp(self.limits[3:] * step)
        centre = self._centre(window[:, -1:], self.limits[None, :1])[:, 0]
        outside = xp.abs(row - centre) > room
        return xp.where(outside, centre + xp.sign(row - centre) * room, row), outside & (room > 0)

    def _scan(self, step: Callable[[Any, Any], Any], state: Any, count: int) -> tuple[Any, Any]:
        if self.xp is not np:
            return lax.scan(step, state, self.xp.arange(count))
        results = []
        with np.errstate(all="ignore"):  # A rule that overflows is one that loses.
            for i in range(count):
                state, result = step(state, i)
                results.append(result)
        return state, [np.stack(parts) for parts in zip(*results, strict=True)]
