"""The float64 oracles that `make device-check` uses too, and what only tests need."""

from pathlib import Path

from experiments.shared.oracles import *  # noqa: F403

ACTIVATIONS = Path(__file__).parents[2] / "shared" / "data" / "svcca_activations.npz"
