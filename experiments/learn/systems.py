"""Trajectories of six chaotic systems, in float64.

The flows are integrated by fixed-step Runge–Kutta, several substeps a sample, so that a seed
gives the same trajectory whatever solver is installed.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal

import numpy as np

State = tuple[float, ...]
SystemName = Literal["lorenz", "rossler", "chua", "thomas", "henon", "logistic"]

_SUBSTEPS = 4
_TRANSIENT = 1000


@dataclasses.dataclass(frozen=True)
class System:
    """A vector field sampled every `interval`, or a map if `interval` is None."""

    rule: Callable[..., State]
    start: State
    interval: float | None = None

    def advance(self, state: State) -> State:
        """The state one sample later."""
        if self.interval is None:
            return self.rule(*state)
        h = self.interval / _SUBSTEPS
        for _ in range(_SUBSTEPS):
            a = self.rule(*state)
            b = self.rule(*(s + h / 2 * v for s, v in zip(state, a, strict=True)))
            c = self.rule(*(s + h / 2 * v for s, v in zip(state, b, strict=True)))
            d = self.rule(*(s + h * v for s, v in zip(state, c, strict=True)))
            slopes = zip(state, a, b, c, d, strict=True)
            state = tuple(s + h / 6 * (p + 2 * q + 2 * r + t) for s, p, q, r, t in slopes)
        return state


def _lorenz(x: float, y: float, z: float) -> State:
    return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z


def _rossler(x: float, y: float, z: float) -> State:
    return -y - z, x + 0.2 * y, 0.2 + z * (x - 5.7)


def _chua(x: float, y: float, z: float) -> State:
    diode = -5 / 7 * x - 3 / 14 * (abs(x + 1) - abs(x - 1))
    return 15.6 * (y - x - diode), x - y + z, -28 * y


def _thomas(x: float, y: float, z: float) -> State:
    return math.sin(y) - 0.18 * x, math.sin(z) - 0.18 * y, math.sin(x) - 0.18 * z


# Each interval gives 60 to 100 samples an oscillation.
SYSTEMS = {
    "lorenz": System(_lorenz, (-8.0, 7.0, 27.0), 0.01),
    "rossler": System(_rossler, (6.0, 0.0, 0.1), 0.06),
    "chua": System(_chua, (0.7, 0.0, 0.0), 0.02),
    "thomas": System(_thomas, (1.0, 0.0, -1.0), 0.2),
    "henon": System(lambda x, y: (1 - 1.4 * x * x + y, 0.3 * x), (0.1, 0.1)),
    "logistic": System(lambda x: (3.9 * x * (1 - x),), (0.3,)),
}


def trajectory(name: str, length: int, *, seed: int) -> np.ndarray:
    """`length` samples on the attractor, of shape (length, d). The seed moves the start."""
    system = SYSTEMS[name]
    jitter = np.random.default_rng(seed).uniform(-0.05, 0.05, len(system.start))
    state = tuple((system.start + jitter).tolist())
    states = []
    for _ in range(_TRANSIENT + length):
        state = system.advance(state)
        states.append(state)
    return np.array(states[_TRANSIENT:])


def lyapunov_exponent(name: str, *, length: int = 20_000) -> float:
    """The largest exponent per sample, from the growth of a repeatedly renormalised offset."""
    system, offset, growth = SYSTEMS[name], 1e-8, 0.0
    state = tuple(trajectory(name, 1, seed=0)[0].tolist())
    twin = (state[0] + offset, *state[1:])
    for _ in range(length):
        state, twin = system.advance(state), system.advance(twin)
        ratio = math.dist(state, twin) / offset
        growth += math.log(ratio)
        twin = tuple(s + (t - s) / ratio for s, t in zip(state, twin, strict=True))
    return growth / length
