"""`ukpjax fit`: learn a kernel from a table, measure it on held-out rows and save the model."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import jax
import numpy as np

import ukpjax
from ukpjax import storage
from ukpjax._learn.precision import in_float64
from ukpjax._readers.columns import find_columns
from ukpjax._readers.layout import holds_text
from ukpjax._readers.tables import Table
from ukpjax.cli import _files, _options

_DETAILS = """\
Every numeric column but the target is a feature. Id and text columns are left out,
with a note. The model that is saved is the one that was measured.

examples:
  ukpjax fit concrete.csv --target strength
  ukpjax fit runs.tsv --target yield,purity --drop batch -o runs.model"""


def register(commands: Any) -> None:
    parser = _options.add_command(
        commands,
        "fit TABLE --target COLUMN",
        "learn a sparse kernel that predicts a column",
        _DETAILS,
    )
    add = parser.add_argument
    add("table", type=Path, metavar="TABLE", help=_files.TABLE_FORMATS)
    add("--target", action="append", required=True, metavar="COLUMN", help="one name, or A,B")
    add("-o", "--output", type=Path, metavar="PATH", help="default: TABLE, ending in .model")
    add("--json", action="store_true", help="print the report as JSON")
    _options.add_progress(parser)
    add = parser.add_argument_group("training").add_argument
    add("--holdout", type=_options.fraction, default=0.2, help="share to test on (default: 0.2)")
    add("--seed", type=_options.seed, default=0, help="of the split and the batches (default: 0)")
    add("--steps", type=_options.count, help="training steps, as in ukpjax.fit")
    add("--rank", type=_options.count, help="solve with this many landmarks, for many rows")
    _options.add_table(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    _files.check_paths([args.table], [])
    output = args.output or _files.beside(args.table, None, "model")
    _files.check_paths([args.table], [output])
    table = _options.open_table(args.table, args)
    targets = _options.named_columns(table, args.target)
    _check_numeric(table, targets, "`fit` predicts numbers, and has no classifier")
    features = _options.chosen_features(table, args, targets)
    _check_numeric(table, features, "categories and dates are not encoded")
    names = [table.names[column] for column in features]
    find_columns(table, names)  # `predict` will need each name to mean one column
    frame = table.read(features + targets)
    for i, name in enumerate([] if args.features else names):
        if _is_rounding(frame.iloc[:, i].to_numpy()):
            table.note(f"took column {name!r} for constant: it varies only by float32's rounding.")
            frame.iloc[:, i] = frame.iloc[0, i]
    x, y = frame.iloc[:, : len(features)], frame.iloc[:, len(features) :].to_numpy()
    y = y[:, 0] if len(targets) == 1 else y

    order = np.random.default_rng(args.seed).permutation(len(x))
    test, train = map(np.sort, np.split(order, [round(args.holdout * len(x))]))
    options = _options.given(args, "steps", "rank")
    with in_float64(), _files.blamed(args.table):
        key = jax.random.key(args.seed)
        model = ukpjax.fit(x.iloc[train], y[train], key=key, progress=args.progress, **options)
        scores = _scores(model, x.iloc[test], y[test]) if len(test) else []
        formula = model.formula(names)

    columns = {"features": names, "targets": [table.names[column] for column in targets]}
    layout = {"columns": list(table.names.values()), "header": table.has_header}
    storage.save(output, model, metadata=columns | layout)
    report = columns | {
        "kernel": formula,
        "rows": {"train": len(train), "held_out": len(test)},
        "held_out": dict(zip(columns["targets"], scores, strict=False)),
        "model": str(output),
    }
    print(json.dumps(report) if args.json else _as_text(report))


def _check_numeric(table: Table, columns: list[int], reason: str) -> None:
    for column in columns:
        if holds_text(cells := table.head[:, column]):
            raise ValueError(
                f"{table.path}: column {table.names[column]!r} holds text, such as "
                f"{next(filter(None, cells))[:40]!r}, but {reason}. Name a column of numbers, or "
                "give each class its own column of 0 and 1."
            )


def _is_rounding(values: np.ndarray) -> bool:
    """Whether these are neighbours in float32. Text does not say which type it was written from."""
    if not 0 < np.ptp(values) <= 2**-22 * abs(values[0]) or not (values % 1).any():
        return False
    return len(np.unique(values)) == len(np.unique(values.astype(np.float32)))


def _scores(model: Any, x: Any, y: np.ndarray) -> list[dict[str, float]]:
    """For each target: the error, the spread that it should beat, and the intervals' coverage."""
    mean, std = model.predict(x, return_std=True)
    y, mean, std = (np.reshape(values, (len(x), -1)) for values in (y, mean, std))
    inside = np.abs(y - mean) <= statistics.NormalDist().inv_cdf(0.975) * std
    rmse = np.sqrt(np.mean((y - mean) ** 2, axis=0))
    return [
        {"rmse": float(error), "target_std": float(spread), "coverage": float(share)}
        for error, spread, share in zip(rmse, y.std(axis=0), inside.mean(axis=0), strict=True)
    ]


def _as_text(report: dict[str, Any]) -> str:
    rows = report["rows"]
    lines = [
        *report["kernel"].split("\n"),
        f"Trained on {rows['train']} rows; {rows['held_out']} held out.",
    ]
    lines += [
        f"Held-out RMSE of {target}: {score['rmse']:.4g} (its standard deviation is "
        f"{score['target_std']:.4g}); 95% intervals cover {score['coverage']:.0%}."
        for target, score in report["held_out"].items()
    ]
    lines.append(f"Saved the model to {report['model']}")
    return "\n".join(map(_files.printable, lines))
