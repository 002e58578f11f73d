"""The base of our objects that hold arrays and can be handed to `jax.jit` as functions."""

import equinox as eqx


class Pytree(eqx.Module):
    """A Module that is hashable, as `jax.jit(kernel)` and `jax.jit(model.predict)` need."""

    def __hash__(self) -> int:
        try:
            return super().__hash__()
        except TypeError:  # Arrays have no hash.
            return id(self)
