"""Predict each row of a table, with error bars.

Columns are matched by name, in any order, and others are ignored. The result is CSV
with one row for each data row of TABLE: its mean and std, or its class and each class's
probability. A row that cannot be read gets empty cells and is named, and the exit
status is then 1.

example:
  ukpjax predict concrete.model mixes.csv --keep id -o predictions.csv
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ukpjax import storage
from ukpjax._flows.precision import in_float64
from ukpjax._progress import progress_bar
from ukpjax._readers.columns import find_columns
from ukpjax._readers.tables import Table
from ukpjax._regression.classifier import Classifier
from ukpjax.cli import _files, _options


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="saved by `ukpjax fit`")
    add("table", type=Path, metavar="TABLE", help=_files.TABLE_FORMATS)
    add("-o", "--output", type=Path, metavar="CSV", help="default: standard output")
    add("--keep", action="append", default=[], metavar="A,B", help="copy these columns across")
    _options.add_progress(parser)
    _options.add_table(parser, features=False, dates=True)


def run(args: argparse.Namespace) -> None:
    _files.check_paths([args.model, args.table], [args.output])
    trained = storage.read_metadata(args.model)
    if not {"features", "targets"} <= trained.keys():
        raise ValueError(f"{args.model} names no features, so `ukpjax fit` did not save it.")
    table = _options.open_table(args.table, args)
    kept = _options.named_columns(table, args.keep)
    features, targets = _feature_columns(table, trained), trained["targets"]
    with in_float64():
        model = storage.load(args.model)
    classes = np.array(model.classes, object) if isinstance(model, Classifier) else None
    kinds = _kinds(table, features, (model if classes is None else model.model).schema.kinds)
    results = _files.moment_columns(targets) if classes is None else [f"p_{c}" for c in classes]
    total = failed = 0

    def rows() -> Iterator[list[Any]]:
        nonlocal total, failed
        yield [table.names[i] for i in kept] + ["class"] * (classes is not None) + results
        # A model that met no gap has not learned what one means.
        for x, cells, faults in table.frames(kinds, gaps=trained.get("gaps", False)):
            x.columns, answers = trained["features"], np.full((len(x), len(results)), np.nan)
            if len(sound := np.delete(np.arange(len(x)), list(faults))):
                with _files.blamed(args.table):
                    answers[sound] = _answers(model, x.iloc[sound], len(results))
            answered = np.isfinite(answers).all(axis=1, keepdims=True)
            for i in np.flatnonzero(~answered):
                fault = faults.setdefault(i, f"data row {total + i + 1} overflows the model")
                print(f"note: {args.table}: {fault}.", file=sys.stderr)
            found = answers if classes is None else np.c_[classes[answers.argmax(axis=1)], answers]
            written = np.where(answered, found.astype(object), "")
            yield from np.hstack([cells[:, kept], written]).tolist()
            total, failed = total + len(x), failed + len(faults)
            bar.update(len(x))
        if failed == total:  # An earlier output is worth more than an empty one.
            raise ValueError(f"no row of {args.table} could be answered; the notes say why.")

    with in_float64(), progress_bar(None, "predict", args.progress) as bar:
        _files.write_csv(args.output, rows())
    if failed:
        raise ValueError(
            f"{failed} of the {total} rows of {args.table} have no answer; the notes say why. "
            "The others were written."
        )


def _answers(model: Any, x: Any, width: int) -> np.ndarray:
    """Each row's numbers. The model refuses a batch for one row, which halving finds."""
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            if isinstance(model, Classifier):
                return np.exp(model.log_probabilities(x))
            return np.stack(model.predict(x, return_std=True), axis=-1).reshape(len(x), width)
    except ValueError:
        if not (x.select_dtypes("number").abs() >= np.finfo(np.float32).max).any(axis=None):
            raise  # No overflow, so every row would fail.
    if len(x) == 1:
        return np.full((1, width), np.nan)
    halves = x.iloc[: len(x) // 2], x.iloc[len(x) // 2 :]
    return np.vstack([_answers(model, half, width) for half in halves])


def _kinds(table: Table, features: list[int], trained: Sequence[str]) -> dict[int, str]:
    """As in training, whatever these rows hold. Only the order of dates is this file's own."""
    kinds = dict(zip(features, trained, strict=True))
    found = table.kinds([column for column in features if kinds[column] == "date"])
    return kinds | {j: kind if kind in ("mdy", "date") else "dmy" for j, kind in found.items()}


def _feature_columns(table: Table, trained: dict[str, Any]) -> list[int]:
    """By name. Names that are positions hold only if the table is as wide as the training one."""
    features, width = trained["features"], len(table.names)
    if trained.get("header", True) or table.has_header or width == len(trained["columns"]):
        return find_columns(table, features)
    targets = set(trained["targets"])
    without_targets = [name for name in trained["columns"] if name not in targets]
    for layout in (features, without_targets):
        if width == len(layout):
            table.note(f"took its columns for the training table's columns {', '.join(layout)}.")
            places = dict(zip(layout, table.names, strict=True))
            return [places[name] for name in features]
    raise ValueError(
        f"{table.path} has {width} columns and no header. Give it the training table's "
        f"{len(trained['columns'])} columns, or the {len(features)} features alone."
    )
