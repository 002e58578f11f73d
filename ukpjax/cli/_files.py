"""The representations in the files that a command is given, and the files that it writes."""

import argparse
import contextlib
import dataclasses
import fnmatch
import importlib.util
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ukpjax._door.alignment import label_order
from ukpjax._readers import arrays
from ukpjax._readers.columns import label_column
from ukpjax._readers.layout import kind
from ukpjax.cli import _options
from ukpjax.storage._writing import replacing

FORMATS = ".npy, .npz, .safetensors, .csv, .tsv, .xlsx or .parquet"
TABLE_FORMATS = "CSV or TSV, which may be gzipped; .xlsx; or .parquet"
_TABLES = (".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".gz", ".xlsx", ".parquet")
_PICKLES = (".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".joblib")
_WORKBOOKS = (".xls", ".xlsb", ".xlsm", ".ods")
_NOT_WRITTEN = re.compile(r"\.(xls.?|ods|parquet|feather|json|html|np[yz]|[gx]z|zip|bz2|zst|pkl)")


@dataclasses.dataclass(frozen=True)
class Stored:
    """A representation in a file. Each call of `batches` reads it afresh, a few rows at a time."""

    path: Path
    key: str | None  # None in a format that holds one array
    shape: tuple[int, ...] | None  # from the header; None for a table
    batches: Callable[[], Iterator[np.ndarray]]
    ids: Callable[[], list[str]] | None = None  # the labels of a table's rows
    id_name: str = ""

    def __str__(self) -> str:
        return title(self.path, self.key)


def title(file: object, key: object) -> str:
    return str(file) if key is None else f"{file}:{key}"


def check_paths(inputs: Sequence[Path], outputs: Sequence[Path | None]) -> None:
    """Refuse, before any work, what could not be read or must not be written."""
    for path in inputs:
        if not path.is_file():
            fault = "is not a file" if path.exists() else "does not exist"
            raise ValueError(f"{path} {fault}.")
        if path.suffix.lower() in _PICKLES:
            raise ValueError(
                f"{path} is a pickle, which can run code and is never loaded. Save its arrays with "
                "numpy.save or safetensors."
            )
        if path.suffix.lower() in _WORKBOOKS:
            raise ValueError(f"{path}: {path.suffix} files are not read. Save it as .xlsx or CSV.")
        if path.suffix.lower() == ".parquet" and not importlib.util.find_spec("pyarrow"):
            raise ImportError(f"{path} needs pyarrow: pip install 'ukpjax[parquet]'")
    written = [path for path in outputs if path is not None]
    for path in written:
        if path.exists() and any(map(path.samefile, inputs)):
            raise ValueError(f"{path} is an input and would be overwritten. Name another output.")
        if _NOT_WRITTEN.fullmatch(path.suffix.lower()):
            raise ValueError(
                f"cannot write {path} as {path.suffix}. A table is written as .csv or .tsv, and a "
                "model or fingerprint in ukpjax's own format: give it another ending."
            )
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: name a file in a folder that exists.")
        needed = [path.resolve().parent] if path.is_file() or not path.exists() else []
        if not all(os.access(part, os.W_OK) for part in [path, *needed] if part.exists()):
            raise ValueError(f"cannot write {path}: it or its folder is read-only.")
    if len({path.resolve() for path in written}) < len(written):
        raise ValueError(f"two outputs are both {written[0]}. Give each its own name.")


def stored_in(path: Path, args: argparse.Namespace) -> list[Stored]:
    """The file's arrays, or those of them that --array names."""
    suffix = path.suffix.lower()
    if suffix in _TABLES:
        table = _options.open_table(path, args)
        columns = _options.chosen_features(table, args)
        label = label_column(table, [*columns, *_options.named_columns(table, args.drop)])
        ids = () if label is None else (partial(table.labels, label), table.names[label])
        return [Stored(path, None, None, partial(table.scan, columns), *ids)]
    if suffix == ".npy":
        return [_array(path, None)]
    if suffix not in (".npz", ".safetensors"):
        raise ValueError(f"{path} is not an intact fingerprint, and does not end in {FORMATS}.")
    keys, patterns = arrays.keys(path), args.array or ["*"]
    wanted = {k for p in patterns for k in ([p] if p in keys else fnmatch.filter(keys, p))}
    if not wanted:
        reason = f"none of {keys[:20]} matches --array" if keys else "it holds no arrays"
        raise ValueError(f"{path}: {reason}.")
    return [_array(path, key) for key in keys if key in wanted]


def paired(found: Sequence[Stored], reps: list[np.ndarray]) -> list[np.ndarray]:
    """The rows of each in the order of the first one's ids, where tables have ids."""
    labelled = {i: (stored, stored.ids()) for i, stored in enumerate(found) if stored.ids}
    if len(labelled) < 2:
        return reps
    import pandas as pd

    # Row numbers that pandas wrote give way to real ids.
    first, ours = max(labelled.values(), key=lambda pair: bool(pair[0].id_name))
    for i, (other, theirs) in labelled.items():
        unlike = other.id_name.casefold() != first.id_name.casefold()
        try:
            apart = unlike and {*ours}.isdisjoint(theirs)
            order = None if apart else label_order(pd.Index(ours), pd.Index(theirs))
            if order is not None and (len(labelled) < len(found) or (not other.id_name and unlike)):
                raise ValueError("their orders differ, and not every file has such ids")
        except ValueError as error:
            raise ValueError(
                f"{first} and {other} cannot be paired by column {first.id_name or 1!r}: {error}. "
                "Give both the same rows, or --drop that column to pair them by position."
            ) from None
        reps[i] = reps[i] if order is None else reps[i][order]
    return reps


def _array(path: Path, key: str | None) -> Stored:
    read = partial(arrays.read, path, key)
    return Stored(path, key, next(read()), lambda: itertools.islice(read(), 1, None))


def beside(path: Path, key: str | None, ending: str) -> Path:
    """The default name for what is made from this file, or from its array `key`."""
    array = "" if key is None else "." + re.sub(r"[^\w.-]", "_", key)
    return path.with_name(f"{stem(path)}{array}.{ending}")


def stem(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


@contextlib.contextmanager
def blamed(source: object) -> Iterator[None]:
    """Name the file in the library's complaints, which know it only as an argument."""
    try:
        yield
    except ValueError as error:
        if str(source) in str(error):
            raise
        raise ValueError(f"{source}: {error}") from error


def printable(text: str) -> str:
    """With control characters spelled out, which a terminal would obey and an SVG cannot hold."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def moment_columns(targets: Sequence[str]) -> list[str]:
    """The headings of each target's mean and standard deviation."""
    prefixes = [f"{target}_" for target in targets] if len(targets) > 1 else [""]
    return [prefix + name for prefix in prefixes for name in ("mean", "std")]


def write_csv(path: Path | None, rows: Iterable[Iterable[Any]]) -> None:
    """Write to `path` or standard output. A spreadsheet will take no text for a formula."""

    def inert(cell: Any) -> str:
        if not isinstance(cell, str):
            return str(cell)
        if cell.lstrip().startswith(tuple("=+-@＝＋－＠")) and kind(cell) != "number":
            cell = f"'{cell}"
        # `csv` would leave bare a carriage return, and what other locales split cells at.
        return '"' + cell.replace('"', '""') + '"' if re.search('[",;\t\r\n]', cell) else cell

    text: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
    with replacing(path, "t", **text) if path else contextlib.nullcontext(sys.stdout) as file:
        between = "\t" if path and path.suffix.lower() in (".tsv", ".tab") else ","
        file.writelines(between.join(map(inert, row)) + "\n" for row in rows)


def check_figure(path: Path) -> None:
    """Refuse, before any work, a figure that could not be drawn."""
    importlib.import_module("ukpjax.plot")  # names the extra if matplotlib is missing
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"cannot draw {path}: end its name in .png, .pdf or .svg.")


def write_figure(path: Path, ax: Any) -> None:
    """Save the figure that holds `ax`, and close it."""
    from matplotlib import pyplot

    try:
        with replacing(path) as file:
            ax.figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)
    finally:
        pyplot.close(ax.figure)
