"""Representations of the same inputs, the mask over those, and the groups that tokens form."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ukpjax._door.alignment import aligned
from ukpjax._door.arrays import AnyArray, as_floats, as_rows, check_finite, is_concrete
from ukpjax._door.layers import Named, token_rows


class Tokens(np.ndarray):
    """An array whose `groups` follow its rows through indexing, casts and arithmetic."""

    groups: np.ndarray | None

    @classmethod
    def of(cls, rows: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        """A plain array if there are no `groups`."""
        if groups is None:
            return np.asarray(rows)
        made = rows.view(cls)
        made.groups = groups
        return made

    @classmethod
    def joined(cls, parts: list[Any]) -> np.ndarray:
        grouped = isinstance(parts[0], cls)
        groups = np.concatenate([part.groups for part in parts]) if grouped else None
        return cls.of(np.concatenate(parts), groups)

    def __array_finalize__(self, source: Any) -> None:
        same = isinstance(source, Tokens) and source.shape[:1] == self.shape[:1]
        self.groups = source.groups if same else None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        same = array.ndim == 2 and array.shape[:1] == self.shape[:1]
        return array[()] if return_scalar else self.of(array, self.groups if same else None)

    def __getitem__(self, index: Any) -> Any:
        found = np.asarray(self)[index]
        if self.groups is None or np.ndim(found) != 2:
            return found
        groups = self.groups[index[0] if isinstance(index, tuple) and index else index]
        return self.of(found, groups if np.shape(groups) == found.shape[:1] else None)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)  # A pickle must open without ukpjax.


def enumerated(reps: Any, name: str) -> Named:
    """The members of a list or stack of representations."""
    if isinstance(reps, Mapping):
        named = {f"{name}[{key!r}]": rep for key, rep in reps.items()}
    elif not hasattr(reps, "__iter__") or getattr(reps, "ndim", 3) < 3:
        raise ValueError(
            f"`{name}` must be a list of representations or a stack of shape (models, rows, ...), "
            f"not one {type(reps).__name__} of shape {getattr(reps, 'shape', ())}. "
            "Put a single representation in a list."
        )
    else:
        named = {f"{name}[{i}]": rep for i, rep in enumerate(reps)}
    if not named:
        raise ValueError(f"`{name}` is empty. Pass at least one representation.")
    return named


def checked_rows(named: Named, mask: Any) -> tuple[dict[str, AnyArray], AnyArray | None]:
    """Finite float matrices on the same inputs, and the mask as booleans."""
    *reps, mask = aligned(named | {"mask": mask})
    named = dict(zip(named, reps, strict=True))
    keep = None if mask is None else as_mask(mask)
    if keep is not None:
        named = {name: token_rows(rep, keep.shape, name) for name, rep in named.items()}
    rows = {name: as_rows(rep, name, finite=False) for name, rep in named.items()}
    (first, a), *rest = rows.items()
    for name, b in rest:
        if len(a) != len(b):
            fits = a.shape[1] in b.shape or b.shape[1] == len(a)
            raise ValueError(
                f"`{first}` has shape {a.shape} and `{name}` has shape {b.shape}, but both need "
                "one row for each input, in the same order."
                + (" If columns are the inputs, transpose." if fits else "")
            )
    if len(a) < 2:
        raise ValueError(f"`{first}` has {len(a)} rows. Pass at least 2: one for each input.")
    if keep is not None:
        if keep.size != len(a) or not keep.ndim:
            raise ValueError(
                f"`mask` has shape {keep.shape}. Pass one entry per row, ({len(a)},), or per token "
                "of a (batch, tokens, width) array."
            )
        if is_concrete(keep := keep.reshape(len(a))) and keep.sum() < 2:
            raise ValueError(f"`mask` keeps {keep.sum()} rows. Keep at least 2.")
    for name, x in rows.items():
        check_finite(x, name, keep, source=named[name])
    return rows, keep


def checked_labels(labels: Any, named: Named, rows: AnyArray, keep: AnyArray | None) -> AnyArray:
    """Finite numbers for each of `rows`. On the host, each column is scaled to fit float32."""
    labels = aligned(named | {"labels": labels})[-1]
    y = as_floats(labels, "labels")
    if y.shape[:1] != rows.shape[:1]:
        raise ValueError(
            f"`labels` has shape {y.shape}. Pass one row for each of {len(rows)} inputs."
        )
    check_finite(as_rows(y, "labels", finite=False), "labels", keep, source=labels)
    if not (isinstance(y, np.ndarray) and is_concrete(keep)):
        return y
    peak = np.abs(y if keep is None else y[np.asarray(keep)]).max(axis=0)
    return y / np.where(peak > 0, peak, 1)


def group_numbers(groups: Any, named: Named, keep: np.ndarray) -> np.ndarray | None:
    """For each row that is kept, its group, counted in order of appearance; None if none is known.

    Tokens, from `activations` or under a mask of several axes, have their inputs as groups.
    """
    inputs = {x.shape[0] for x in named.values() if len(getattr(x, "shape", ())) > 2} - {len(keep)}
    known = [x.groups for x in named.values() if isinstance(x, Tokens)]
    groups = next((g for g in [groups, *known, *map(range, inputs)] if g is not None), None)
    if groups is None:
        return None
    names = np.asarray(aligned(named | {"groups": groups})[-1])
    if names.ndim and len(names) in inputs and len(keep) % names.size == 0:
        names = np.repeat(names, len(keep) // names.size)
    if names.shape != keep.shape:
        raise ValueError(f"`groups` has shape {names.shape}. Pass one entry per row: {keep.shape}.")
    seen: dict[Any, int] = {}
    return np.array([seen.setdefault(name, len(seen)) for name in names[keep].tolist()])


def as_mask(mask: Any) -> AnyArray:
    """`mask` as booleans, on the host if its values can be read."""
    readable = isinstance(mask, jax.Array) and is_concrete(mask)
    values = as_floats(jax.device_get(mask) if readable else mask, "mask")
    if is_concrete(values) and not np.isin(values, (0, 1)).all():
        raise ValueError("`mask` must hold True or 1 for rows to keep, and False or 0 for others.")
    return values != 0
