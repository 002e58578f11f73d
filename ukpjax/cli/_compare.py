"""Print the UKP distances between representations.

Rows are paired by their ids in tables that have some, and otherwise by position.
A file with several arrays or fingerprints gives one representation each.

examples:
  ukpjax compare teacher.npy student.csv
  ukpjax compare layers.npz --array 'block*' --figure layers.png
  ukpjax compare *.fingerprint --json
"""

import argparse
import itertools
import json
import math
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

import ukpjax
from ukpjax import kernels, storage
from ukpjax._compare.fingerprints.fingerprint import Fingerprint, fingerprint_error
from ukpjax._door import as_rows
from ukpjax.cli import _files, _options

_METHODS = ("auto", "cholesky", "eigh", "covariance")
_DRAWINGS = {"heatmap": "heatmap", "dendrogram": "dendrogram", "map": "model_map"}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help=f"{_files.FORMATS}, or a fingerprint")
    add("--array", action="append", metavar="NAME", help="read only these arrays; * is a wildcard")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("-o", "--output", "--csv", type=Path, metavar="CSV", help="also write the matrix as CSV")
    add("--figure", type=Path, metavar="IMAGE", help="also draw it: .png, .pdf or .svg")
    add("--draw", choices=_DRAWINGS, default="heatmap", help="which figure (default: heatmap)")
    _options.add_progress(parser)
    add = _options.add_probe(parser).add_argument
    add("--method", choices=_METHODS, help="default: auto, within 1e-3; the others are exact")
    add("--rank", type=_options.count, help="approximate with this many landmarks")
    add("--tol", type=_options.proportion, help="for many rows: a relative error, such as 1e-3")
    flag: dict[str, Any] = {"action": "store_true", "default": None}
    add("--relative", **flag, help="scale so that 0 is the same and 1 is unrelated")
    add("--intervals", **flag, help="also give a confidence interval for each distance")
    add("--level", type=_options.proportion, help="of those intervals (default: 0.95)")
    _options.add_table(parser)


def run(args: argparse.Namespace) -> None:
    _files.check_paths(args.files, [args.output, args.figure])
    if args.figure:
        _files.check_figure(args.figure)
    saved = [path for path in args.files if storage.is_saved(path)]
    result = _between_fingerprints(saved, args) if saved else _between_arrays(args)
    names, distances = result["names"], result["distances"]
    if not np.isfinite(distances).all():
        raise ValueError("the distances are not finite. Raise --lam, or let rows be normalised.")

    if args.output:
        rows = ([name, *row] for name, row in zip(names, distances, strict=True))
        _files.write_csv(args.output, [["", *names], *rows])
    if args.figure:
        from ukpjax import plot

        draw, shown = getattr(plot, _DRAWINGS[args.draw]), list(map(_files.printable, names))
        _files.write_figure(args.figure, draw(distances, names=shown, relative=bool(args.relative)))
    print(json.dumps(result) if args.json else _as_text(result))


def _between_arrays(args: argparse.Namespace) -> dict[str, Any]:
    defaults = {"kernel": kernels.Gaussian(1.0), "lam": 1e-2, "normalize": "robust"}
    settings: dict[str, Any] = defaults | _options.probe_settings(args) | {"rank": args.rank}
    settings |= _options.given(args, "method", "tol", "relative")
    found = [array for path in args.files for array in _files.stored_in(path, args)]
    names = _names([(array.path, array.key) for array in found], args.files)
    reps = _files.paired(found, _loaded(found))
    shown = settings | {"rows": len(reps[0])}
    if not (args.intervals or args.level):
        return _result(names, ukpjax.pairwise(reps, **settings, progress=args.progress), shown)
    level = args.level or 0.95
    bars = ukpjax.intervals(reps, level=level, **settings, progress=args.progress)
    fields = {name: getattr(bars, name) for name in ("standard_error", "corrected", "sound")}
    fields |= {"low": bars.interval[0], "high": bars.interval[1]}
    intervals = {name: matrix.tolist() for name, matrix in fields.items()}
    intervals |= {"level": level, "problems": bars.problems}
    return _result(names, bars.value, shown) | {"intervals": intervals}


def _loaded(found: list[_files.Stored]) -> list[Any]:
    """No array is read until every header agrees, with the others and with the tables."""

    def load(array: _files.Stored) -> Any:
        return as_rows(np.concatenate(list(array.batches())), str(array))

    tables = {array: load(array) for array in found if not array.shape}
    shapes = [(array, array.shape or tables[array].shape) for array in found]
    for (first, a), (second, b) in itertools.pairwise(shapes):
        if a[0] != b[0]:
            transposed = a[0] == math.prod(b[1:]) or b[0] == math.prod(a[1:])
            raise ValueError(
                f"{first} has shape {a} but {second} has {b}. Each needs one row per input, for "
                "the same inputs." + (" Is one transposed?" if transposed else "")
            )
    return [load(array) if array.shape else tables[array] for array in found]


def _between_fingerprints(saved: list[Path], args: argparse.Namespace) -> dict[str, Any]:
    if others := [path for path in args.files if path not in saved]:
        _files.stored_in(others[0], args)  # a damaged fingerprint gets its own message
        raise ValueError(
            f"{saved[0]} was saved by ukpjax but {others[0]} holds arrays. Fingerprints compare "
            "only with each other: run `ukpjax fingerprint` on it, with the same options."
        )
    if refused := _options.given(args, "intervals", "level", "method", "tol"):
        raise ValueError(f"fingerprints keep no rows, which --{min(refused)} needs. Give arrays.")
    sources, prints = [], []
    for path in saved:
        held = storage.load(path)
        items = held.items() if isinstance(held, dict) else [(None, held)]
        for key, found in enumerate(held) if isinstance(held, list | tuple) else items:
            if key is not None and not any(fnmatchcase(str(key), p) for p in args.array or "*"):
                continue
            if not isinstance(found, Fingerprint):
                raise ValueError(f"{path} holds a {type(found).__name__}, not a fingerprint.")
            if found.lam.ndim:
                raise ValueError(f"{path} holds a grid of λ. Compare it with `ukpjax.pairwise`.")
            sources.append((path, key))
            prints.append(found)
    names, relative = _names(sources, saved), _options.given(args, "relative")
    try:
        settings = _options.probe_settings(args) | relative
        distances = ukpjax.pairwise(prints, **settings, rank=args.rank)
    except ValueError as error:
        order = ", ".join(f"{i} is {_files.title(*source)}" for i, source in enumerate(sources))
        raise ValueError(f"{error} ({order}.)") from error
    kept = ("kernel", "lam", "normalize", "rank", "rows", "size", "seed", "label")
    result = _result(names, distances, {name: getattr(prints[0], name) for name in kept} | relative)
    return result | {"errors": np.asarray(fingerprint_error(prints, **relative)).tolist()}


def _result(names: list[str], distances: Any, settings: dict[str, Any]) -> dict[str, Any]:
    settings = settings | {"kernel": str(settings["kernel"]), "lam": float(settings["lam"])}
    return {"names": names, "distances": np.asarray(distances).tolist(), "settings": settings}


def _names(sources: list[tuple[Path, Any]], paths: list[Path]) -> list[str]:
    """By file and key. Files lose their endings, unless that would make two alike."""
    short = len({*map(_files.stem, paths)}) == len(paths)
    names = [_files.title(_files.stem(path) if short else path, key) for path, key in sources]
    if len(names) < 2:
        found = f"{names[0]} is the only representation" if names else "no name fits"
        raise ValueError(f"{found}. Give at least two.")
    return names


def _as_text(result: dict[str, Any]) -> str:
    """The matrix with numbered columns, so that long names do not widen it."""
    labels = [f"{i:>2}  {_files.printable(name)}" for i, name in enumerate(result["names"], 1)]
    width = max(map(len, labels))
    lines = [" " * width + "".join(f"{i + 1:>11}" for i in range(len(labels)))]
    for label, row in zip(labels, result["distances"], strict=True):
        lines.append(label.ljust(width) + "".join(f"{value:>11.4g}" for value in row))
    lines += ["", ", ".join(f"{k}={v}" for k, v in result["settings"].items() if v is not None)]
    if "errors" in result:
        lines.append(f"Estimated from fingerprints, to within {np.max(result['errors']):.2g}.")
    if bars := result.get("intervals"):
        lines += ["", f"{100 * bars['level']:g}% intervals for the distances on many more rows:"]
        for i, j in itertools.combinations(range(len(labels)), 2):
            low, high, sound = (bars[field][i][j] for field in ("low", "high", "sound"))
            doubt = "" if sound else "  (not sound)"
            lines.append(f"{i + 1:>2} and {j + 1:<2}{low:>11.4g} to {high:.4g}{doubt}")
        lines += [f"- {problem}" for problem in bars["problems"]]
    return "\n".join(lines)
