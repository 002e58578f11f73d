"""Pair the rows of pandas objects whose indexes hold the same labels in different orders."""

from typing import Any

import numpy as np

from ukpjax._door.notices import warn


def aligned(named: dict[str, Any]) -> list[Any]:
    """The values of `named`, with the rows of each in the order of the first that has an index.

    Rows are paired by position unless the labels are the same: those of a lagged target differ.
    """
    indexed = [name for name, x in named.items() if hasattr(x, "iloc")]
    result = dict(named)
    for name in indexed[1:]:
        ours, theirs = named[indexed[0]].index, named[name].index
        if len(ours) != len(theirs) or ours.equals(theirs) or set(ours) != set(theirs):
            continue
        # 0, 1, 2… may be labels, or only what pandas gave to rows that were already in order.
        counted = any(np.array_equal(index, np.arange(len(ours))) for index in (ours, theirs))
        if ours.is_unique and not counted:
            result[name] = named[name].iloc[theirs.get_indexer(ours)]
        elif ours.tolist() != theirs.tolist():
            warn(
                f"The indexes of `{indexed[0]}` and `{name}` hold the same labels in different "
                f"orders, but {'one only counts the rows' if counted else 'labels repeat'}, so "
                "rows are paired by position. To pair them by label, call `.sort_index()` on both; "
                "to confirm the positions, call `.reset_index(drop=True)` on both.",
                UserWarning,
            )
    return list(result.values())
