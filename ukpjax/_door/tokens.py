"""Rows that know which input each came from."""

from typing import Any

import numpy as np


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
