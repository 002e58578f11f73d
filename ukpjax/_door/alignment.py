"""Pair the rows of pandas objects by their labels, or refuse where those leave it in doubt."""

import itertools
import zlib
from typing import Any
from unicodedata import normalize

import numpy as np

from ukpjax._door.arrays import fetched, is_concrete

_NEARLY_ALL = 0.85  # More labels in common with 0, 1, 2… than a usual training split has.
_PRIME = 2**24 - 3  # Float32 holds every remainder, and a pytree of floats can be differentiated.


def aligned(named: dict[str, Any]) -> list[Any]:
    """The values of `named`, with the rows of each in the order of the first that has labels."""
    result, earlier = dict(named), list[str]()
    for name in [name for name, x in named.items() if hasattr(x, "iloc")]:
        for first in earlier:
            ours, theirs = result[first].index, result[name].index
            if len(ours) != len(theirs) or (name == "y" and _lagged(ours, theirs)):
                continue
            try:
                order = label_order(ours, theirs)
            except ValueError as error:
                raise ValueError(
                    f"The rows of `{first}` and `{name}` cannot be paired: {error}. To pair them "
                    "by label, take the same rows of both with `.loc`; by position, call "
                    "`.reset_index(drop=True)` on both."
                ) from None
            result[name] = result[name] if order is None else result[name].iloc[order]
        if all(_counts(named[first].index) for first in earlier):
            earlier = [*earlier[:1], name]
    return list(result.values())


def label_order(ours: Any, theirs: Any) -> np.ndarray | None:
    """Where each label of one pandas index stands in another; None if rows go as they are."""
    if ours.equals(theirs):
        return None
    # 0, 1, 2… may be labels, or only what pandas gave to rows that were already in order.
    counted, unlike = _counts(ours) or _counts(theirs), ours.dtype.kind != theirs.dtype.kind
    a, b = ours.tolist(), theirs.tolist()
    if set(a).isdisjoint(b) or ours.dtype.kind == "O":
        a, b = (a, b) if set(a) == set(b) else (_spelled(ours), _spelled(theirs))
    places = {label: row for row, label in enumerate(b)}
    absent = [row for row, label in enumerate(a) if label not in places]
    shared = 1 - len(absent) / len(a)
    if a == b or (counted and shared < _NEARLY_ALL) or (unlike and not shared):
        return None
    if absent:
        raise ValueError(f"only one has the label {ours.tolist()[absent[0]]!r}")
    if counted or len(set(a)) < len(a):
        why = "one only counts its rows" if counted else "some repeat"
        raise ValueError(f"their labels are in different orders, and {why}")
    return np.array([places[label] for label in a])


def label_sums(index: Any, start: int = 0, before: Any = None) -> np.ndarray | None:
    """What stands for a pandas index: hashes of its labels and of their order, and their type.

    The last is 0 if they only count. The labels go on from `start` rows, whose sums are `before`.
    """
    if not hasattr(index, "nlevels"):
        return None
    labels = [folded(str(label)) for label in index.to_flat_index()]
    rows = [*map(str, range(start, start + len(labels)))]
    counted = labels in (rows, [*map(str, range(len(labels)))])  # Each batch may count anew.
    hashes = [zlib.crc32(label.encode(errors="replace")) for label in (rows if counted else labels)]
    total, order, kind = (0, 0, 0) if before is None else map(int, before)
    order += sum(row * own for row, own in enumerate(hashes, start))
    kind = kind if counted else ord(index.dtype.kind)
    return np.array([(total + sum(hashes)) % _PRIME, order % _PRIME, kind], np.float32)


def check_same_order(named: dict[str, Any]) -> None:
    """Refuse rows that cannot be moved, if their `label_sums` show that they are not in pairs."""
    known = {name: fetched(s) for name, s in named.items() if s is not None and is_concrete(s)}
    distinct = {tuple(sums): name for name, sums in reversed(known.items())}
    for (a, second), (b, first) in itertools.combinations(distinct.items(), 2):
        if a[1] != b[1] and (a[0] == b[0] or a[2] == b[2] != 0):
            raise ValueError(
                f"{first} and {second} come from rows whose labels differ, if only in order. Give "
                "both the same rows in one order, or no labels to pair them by position."
            )


def folded(text: str) -> str:
    """A name without what varies when it is typed again: case, spacing and Unicode forms."""
    return " ".join(normalize("NFKC", text).casefold().replace("_", " ").rstrip(". ").split())


def _spelled(index: Any) -> list[str]:
    return [folded(str(label)) for label in index.to_flat_index().to_series().astype(str)]


def _counts(index: Any) -> bool:
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def _lagged(ours: Any, theirs: Any) -> bool:
    """Whether `theirs` goes on from some row of `ours` in the same order, as later targets do."""
    lag = int(np.argmax(ours.isin(theirs[:1]))) if len(ours) and ours.dtype == theirs.dtype else 0
    return lag > 0 and ours[lag:].equals(theirs[:-lag]) and not theirs[-lag:].isin(ours).any()
