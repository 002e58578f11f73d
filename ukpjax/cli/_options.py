"""Options that several commands take, and what they stand for."""

import argparse
import codecs
import contextlib
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ukpjax import kernels
from ukpjax._readers.columns import feature_columns, find_columns
from ukpjax._readers.tables import Table

_KERNELS = ("gaussian", "laplace", "matern12", "matern32", "matern52", "linear")


def add_progress(parser: argparse.ArgumentParser) -> None:
    switch, text = argparse.BooleanOptionalAction, "show progress (default: on a terminal)"
    parser.add_argument("--progress", action=switch, default=sys.stderr.isatty(), help=text)


def add_probe(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("distance")
    group.add_argument("--kernel", choices=_KERNELS, type=str.lower, help="default: gaussian")
    group.add_argument("--lengthscale", type=positive, help="of the kernel (default: 1)")
    group.add_argument("--lam", type=positive, help="the ridge λ (default: 0.01)")
    either = group.add_mutually_exclusive_group()
    text = "scale to mean squared norm 1, without huge rows (default) or with; or by a median"
    either.add_argument("--normalize", choices=["robust", "mean", "median"], help=text)
    raw: dict[str, Any] = {"dest": "normalize", "action": "store_const", "const": False}
    either.add_argument("--no-normalize", **raw, help="neither centre nor scale the rows")
    return group


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of these options that the user gave; the library has the defaults."""
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def probe_settings(args: argparse.Namespace) -> dict[str, Any]:
    settings = given(args, "lam", "normalize")
    if args.normalize == "mean":
        settings["normalize"] = True
    if args.kernel == "linear":
        if args.lengthscale:
            raise ValueError("the linear kernel has no lengthscale. Leave out --lengthscale.")
        settings["kernel"] = kernels.Linear()
    elif args.kernel or args.lengthscale:
        family = getattr(kernels, (args.kernel or "gaussian").capitalize())
        settings["kernel"] = family(args.lengthscale or 1.0)
    return settings


def add_table(
    parser: argparse.ArgumentParser, *, features: bool = True, dates: bool = False
) -> None:
    group = parser.add_argument_group("tables", "The layout is read from the file unless given.")
    if features:
        either = group.add_mutually_exclusive_group()
        names: dict[str, Any] = {"action": "append", "default": [], "metavar": "A,B"}
        either.add_argument("--features", **names, help="use exactly these columns")
        either.add_argument("--drop", **names, help="leave these columns out")
    group.add_argument("--delimiter", type=_delimiter, metavar="CHAR", help="or `tab`, or `space`")
    group.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="`.` or `,`")
    either = group.add_mutually_exclusive_group()
    either.add_argument("--header-line", type=count, metavar="N", help="the line with the names")
    absent: dict[str, Any] = {"dest": "header_line", "action": "store_const", "const": 0}
    either.add_argument("--no-header", **absent, help="every line is data; columns are 1, 2, ...")
    if dates:
        group.add_argument("--date-order", choices=["dmy", "mdy"], help="of dates like 03/04/2024")
    group.add_argument("--encoding", type=_encoding, default="utf-8-sig", help="default: UTF-8")
    group.add_argument("--sheet", metavar="NAME", help="of an .xlsx file (default: the first)")


def open_table(path: Path, args: argparse.Namespace) -> Table:
    layout = args.delimiter, args.decimal, args.header_line, args.encoding, args.sheet
    return Table(path, *layout, getattr(args, "date_order", None))


def named_columns(table: Table, lists: Sequence[str]) -> list[int]:
    """The columns in these comma-separated lists. A name that itself has a comma stands alone."""
    known = set(table.names.values())
    names = [name for text in lists for name in ([text] if text in known else text.split(","))]
    return list(dict.fromkeys(find_columns(table, names)))


def chosen_features(
    table: Table, args: argparse.Namespace, targets: Sequence[int] = (), *, text: bool = False
) -> list[int]:
    if not args.features:
        dropped = named_columns(table, args.drop)
        return feature_columns(table, exclude=[*targets, *dropped], text=text)
    columns = named_columns(table, args.features)
    if set(columns) & set(targets):
        raise ValueError("--features names a target. A model cannot be given its own answer.")
    return columns


def bounded(kind: type, allowed: Callable[[Any], bool], rule: str) -> Callable[[str], Any]:
    """The type of an option that takes only some numbers."""

    def number(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if allowed(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"must be {rule}, not {text}")

    return number


positive = bounded(float, lambda x: 0 < x < math.inf, "a positive number")
fraction = bounded(float, lambda x: 0 <= x < 1, "at least 0 and below 1")
proportion = bounded(float, lambda x: 0 < x < 1, "above 0 and below 1")
count = bounded(int, lambda n: n >= 1, "a whole number of at least 1")
seed = bounded(int, lambda n: 0 <= n < 2**31, "a whole number from 0 to 2^31 - 1")


def _delimiter(text: str) -> str:
    character = {"tab": "\t", r"\t": "\t", "space": " "}.get(text, text)
    return bounded(str, lambda c: len(c) == 1, "one character, `tab` or `space`")(character)


def _encoding(text: str) -> str:
    try:
        "".encode(text)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a text encoding") from None
    return "utf-8-sig" if codecs.lookup(text).name == "utf-8" else text
