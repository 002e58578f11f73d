"""Summarise a representation in about 1 MB.

The file is read twice, a batch at a time, so it may be larger than memory.
`ukpjax compare` takes fingerprints made with the same options from the same inputs.

example:
  ukpjax fingerprint resnet.npy --label imagenet-val
"""

import argparse
import dataclasses
from pathlib import Path

import ukpjax
from ukpjax import storage
from ukpjax._door.alignment import label_sums
from ukpjax.cli import _files, _options


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help=_files.FORMATS)
    add("--array", action="append", metavar="NAME", help="which array, if the file has several")
    add("-o", "--output", type=Path, metavar="PATH", help="default: FILE, ending in .fingerprint")
    add("--label", help="a name for the inputs; fingerprints whose labels differ never compare")
    _options.add_progress(parser)
    add = _options.add_probe(parser).add_argument
    add("--size", type=_options.count, help="the sketch holds SIZE² numbers (default: 512)")
    add("--rank", type=_options.count, help="number of landmarks (default: 1024)")
    add("--seed", type=_options.seed, default=0, help="of the sketch (default: 0)")
    _options.add_table(parser)


def run(args: argparse.Namespace) -> None:
    _files.check_paths([args.file], [args.output])
    if storage.is_saved(args.file):
        raise ValueError(f"{args.file} was saved by ukpjax and holds no representation.")
    array, *others = _files.stored_in(args.file, args)
    if others:
        keys = [found.key for found in (array, *others)]
        raise ValueError(f"{args.file} holds {keys[:20]}. Choose one with --array.")
    key = array.key if args.array else None  # Each array of a file gets a name of its own.
    output = args.output or _files.beside(args.file, key, "fingerprint")
    _files.check_paths([args.file], [output])

    settings = _options.probe_settings(args) | _options.given(args, "size", "rank")
    with _files.blamed(array):
        result = ukpjax.fingerprint(
            array.batches, **settings, key=args.seed, label=args.label, progress=args.progress
        )
    if array.ids:
        import pandas as pd

        result = dataclasses.replace(result, _labels=label_sums(pd.Index(array.ids())))
    storage.save(output, result)
    print(f"Saved the fingerprint of {result.rows} rows to {output}")
