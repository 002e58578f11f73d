"""Learn a sparse kernel that predicts a column.

Every column but the target is a feature: numbers, categories or dates, with gaps or
without. Ids are left out, with a note. A target of text gives a classifier. The model
that is saved is the one that was measured. It holds its training rows, so share it
only where you would share the table.

examples:
  ukpjax fit concrete.csv --target strength
  ukpjax fit runs.tsv --target yield,purity --drop batch -o runs.model
  ukpjax fit loans.xlsx --target repaid --categories repaid,postcode
"""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import ukpjax
from ukpjax import storage
from ukpjax._flows.precision import in_float64
from ukpjax._readers.columns import find_columns, with_unit
from ukpjax._readers.kinds import MARKS, UNORDERED
from ukpjax._readers.layout import holds_text
from ukpjax._readers.tables import Table
from ukpjax._regression.classifier import Classifier, fit_classifier
from ukpjax.cli import _files, _options

_CODE = re.compile(r"[A-Z]{2,}\d*")
_REGRESSED = (
    "Held-out RMSE of {}: {rmse:.4g} (its standard deviation is {target_std:.4g}); "
    "95% intervals cover {coverage:.0%}."
)
_CLASSIFIED = (
    "Held-out accuracy of {}: {accuracy:.1%} (its commonest class has {commonest_share:.1%}); "
    "log-loss {log_loss:.3g}."
)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("table", type=Path, metavar="TABLE", help=_files.TABLE_FORMATS)
    add("--target", action="append", required=True, metavar="COLUMN", help="one name, or A,B")
    add("--categories", action="append", default=[], metavar="A,B", help="numbers that are codes")
    add("-o", "--output", type=Path, metavar="PATH", help="default: TABLE, ending in .model")
    add("--json", action="store_true", help="print the report as JSON")
    _options.add_progress(parser)
    add = parser.add_argument_group("training").add_argument
    add("--holdout", type=_options.fraction, default=0.2, help="share to test on (default: 0.2)")
    add("--seed", type=_options.seed, default=0, help="of the split and the batches (default: 0)")
    add("--steps", type=_options.count, help="training steps, as in ukpjax.fit")
    add("--rank", type=_options.count, help="solve with this many landmarks, for many rows")
    add("--no-robust", dest="robust", action="store_false", help="use every row as it is")
    _options.add_table(parser, dates=True)


def run(args: argparse.Namespace) -> None:
    _files.check_paths([args.table], [])
    output = args.output or _files.beside(args.table, None, "model")
    _files.check_paths([args.table], [output])
    table = _options.open_table(args.table, args)
    table.categories = _options.named_columns(table, args.categories)
    targets = _options.named_columns(table, args.target)
    classes = _holds_classes(table, targets)
    if classes:
        table.literal = {targets[0]: _marks_that_are_classes(table, targets[0])}
    x, y = _examples(table, args, targets)
    labels = y.iloc[:, 0].to_numpy(object) if classes else None
    if classes and (count := y.iloc[:, 0].nunique()) > max(20, len(y) / 2):
        raise ValueError(
            f"{table.path}: column {y.columns[0]!r} has {count} classes in {len(y)} rows, so most "
            "have too few examples to learn from. Name another --target."
        )
    test, train = _split(len(x), args, labels)
    values = y.to_numpy() if len(targets) > 1 else y.iloc[:, 0].to_numpy()

    options = _options.given(args, "steps", "rank", "robust", "progress")
    with in_float64(), _files.blamed(args.table):
        learn: Any = fit_classifier if classes else ukpjax.fit
        fitted = learn(x.iloc[train], values[train], key=jax.random.key(args.seed), **options)
        model, scores = fitted.model if classes else fitted, {}
        if len(test):
            scores = (_class_scores if classes else _scores)(fitted, x.iloc[test], y.iloc[test])
        learned = {"kernel": model.formula(), "importances": model.importances}

    columns: dict[str, Any] = {"features": list(x), "targets": list(y)}
    layout = {"columns": list(table.names.values()), "header": table.has_header}
    storage.save(output, fitted, metadata=columns | layout | {"gaps": bool(x.isna().any().any())})
    report = columns | learned | ({"classes": fitted.classes} if classes else {})
    rows = {"train": len(train), "held_out": len(test)}
    report |= {"rows": rows, "held_out": scores, "model": str(output)}
    print(json.dumps(report) if args.json else _as_text(report))


def _holds_classes(table: Table, targets: list[int]) -> bool:
    for column, kind in table.kinds(targets).items():
        label = f"{table.path}: column {table.names[column]!r}"
        if kind not in ("number", "category"):
            raise ValueError(f"{label} holds dates. Predict a number, such as days from a start.")
        if kind == "category":
            if column not in table.categories and (unit := with_unit(table.head[:, column])):
                raise ValueError(
                    f"{label} holds numbers with units, such as {unit!r}. Remove them, or name it "
                    "in --categories if they are classes."
                )
            if len(targets) > 1:
                raise ValueError(f"{label} holds classes, so it must be the only --target.")
            return True
    return False


def _marks_that_are_classes(table: Table, target: int) -> Sequence[str]:
    """NA among codes such as EU and AS; and every mark in text that --categories names."""
    others = {*table.head[:, target]} - {"", *MARKS}
    if target in table.categories and holds_text(table.head[:, target]):
        return MARKS
    codes = [*filter(_CODE.fullmatch, others - {"YES", "NO", "TRUE", "FALSE"})]
    return ["NA"] if 2 * len(codes) >= len(others) else []


def _examples(table: Table, args: argparse.Namespace, targets: list[int]) -> tuple[Any, Any]:
    """Frames of the features and of the targets, in the rows that have a target."""
    features = _options.chosen_features(table, args, targets, text=True)
    if not args.features:
        for column in [j for j, kind in table.kinds(features).items() if kind == "date"]:
            table.note(f"left out column {table.names[column]!r}, which {UNORDERED}")
            features.remove(column)
    frame = table.read(features + targets, gaps=True, lines=True).rename(index="line {}".format)
    if (unlabelled := frame.iloc[:, len(features) :].isna().all(axis=1)).all():
        raise ValueError(f"{table.path}: no row has a value of the target.")
    if unlabelled.any():
        hint = " If that is a class, name the target in --categories." * bool(table.literal)
        table.note(
            f"skipped {unlabelled.sum()} of {len(frame)} rows, which have no target (an empty "
            f"cell, or a mark such as NA), first on {unlabelled.idxmax()}.{hint}"
        )
        frame = frame[~unlabelled].copy()

    kept = []
    for i, column in enumerate(features):
        name, values = table.names[column], frame.iloc[:, i]
        if not args.features and column not in table.categories:
            if fault := _says_nothing(values):
                table.note(f"left out column {name!r}, which {fault}. --features can name it.")
                continue
            if values.dtype == "category" and (cell := _quantity(values.cat.categories)):
                table.note(f"took {name!r} for categories. If {cell!r} is a quantity, drop units.")
            if values.dtype == float and _is_rounding(present := values.dropna().to_numpy()):
                table.note(f"took column {name!r} for constant: only float32's rounding moves it.")
                frame.isetitem(i, values.where(values.isna(), present[0]))
        kept.append(i)
    if not kept:
        raise ValueError(f"{table.path}: no feature column is left. Name some with --features.")
    x = frame.iloc[:, kept]
    find_columns(table, list(x))  # `predict` will need each name to mean one column
    return x, frame.iloc[:, len(features) :]


def _says_nothing(values: Any) -> str | None:
    """Why a column is of no use, if it is not."""
    if not values.count():
        return "is empty"
    if values.dtype != "category":
        return None
    if values.nunique(dropna=False) == 1:
        return "holds one value"
    distinct = values.nunique() > max(1, 0.9 * values.count())
    return "holds text that hardly repeats, as names and ids do" if distinct else None


def _quantity(levels: Any) -> str | None:
    """One of many levels that mostly hold a number, as 6kg and 12:30 do, and 1st and B12 do not."""
    found = [level for level in levels if re.match(r"\d|.*\d[.,]\d", level)]
    return found[0] if len(found) > max(5, len(levels) / 2) else None


def _split(n: int, args: argparse.Namespace, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """The rows to test on and to train on. Each class keeps a row among the second."""
    order = np.random.default_rng(args.seed).permutation(n)
    held = np.arange(n) < round(args.holdout * n)
    if labels is not None:
        held[n - 1 - np.unique(labels[order][::-1], return_index=True)[1]] = False
    return np.sort(order[held]), np.sort(order[~held])


def _is_rounding(values: np.ndarray) -> bool:
    """Whether these are neighbours in float32. Text does not say which type it was written from."""
    if not 0 < np.ptp(values) <= 2**-22 * abs(values[0]) or not (values % 1).any():
        return False
    return len(np.unique(values)) == len(np.unique(values.astype(np.float32)))


def _scores(model: Any, x: Any, y: Any) -> dict[str, dict[str, float]]:
    """For each target: the error, the spread that it should beat, and the intervals' coverage."""
    mean, std = (np.reshape(values, y.shape) for values in model.predict(x, return_std=True))
    errors = (y - mean).abs()  # pandas skips the gaps.
    scores = (errors**2).mean().pow(0.5).to_frame("rmse")
    scores["target_std"] = y.std(ddof=0)
    scores["coverage"] = (errors <= 1.96 * std).sum() / y.count()
    return scores[y.count() > 0].to_dict("index")


def _class_scores(classifier: Classifier, x: Any, y: Any) -> dict[str, dict[str, float]]:
    """The accuracy, the share of the commonest class that it should beat, and the log-loss."""
    truth = np.searchsorted(classifier.classes, y.to_numpy(object)[:, 0])
    logs = classifier.log_probabilities(x)
    scores = {
        "accuracy": np.mean(logs.argmax(axis=1) == truth),
        "commonest_share": np.bincount(truth).max() / len(truth),
        "log_loss": -logs[np.arange(len(truth)), truth].mean(),
    }
    return {y.columns[0]: scores}


def _as_text(report: dict[str, Any]) -> str:
    rows, shares = report["rows"], report["importances"]
    ranked = [name for name in sorted(shares, key=lambda n: -shares[n]) if shares[name] >= 0.005]
    listed = [f"{name} {shares[name]:.0%}" for name in ranked]
    if rest := len(shares) - len(ranked):
        listed.append(f"{rest} more below 0.5%")
    lines = [
        *report["kernel"].split("\n"),
        f"Importances: {', '.join(listed)}.",
        f"Trained on {rows['train']} rows; {rows['held_out']} held out.",
    ]
    summary = _CLASSIFIED if "classes" in report else _REGRESSED
    lines += [summary.format(target, **score) for target, score in report["held_out"].items()]
    lines.append(f"Saved the model to {report['model']}")
    return "\n".join(map(_files.printable, lines))
