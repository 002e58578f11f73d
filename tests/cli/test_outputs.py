"""What the commands write is whole, and text in it stays text."""

import contextlib
import csv
import os
from pathlib import Path
from unittest.mock import Mock
from xml.etree import ElementTree

import numpy as np
import pytest

from ukpjax.cli import _files

resource = pytest.importorskip("resource")
A, B = np.random.default_rng(0).normal(size=(2, 96, 3))


@contextlib.contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "line",
    [
        "compare both.npz -o out.csv",
        "compare both.npz --figure out.png",
        "compare both.npz --figure out.svg",
        "compare both.npz --figure out.pdf",
        "fingerprint both.npz --array a --size 64 --rank 32 --lam 0.1 -o out.ukp",
    ],
)
def test_a_full_disk_leaves_the_earlier_file_and_is_named(ukp, line):
    np.savez("both.npz", a=A, b=B)
    ukp(line)
    output = Path(line.split()[-1])
    earlier = output.read_bytes()
    with files_of_at_most(len(earlier) // 2):
        error = ukp(line, status=1).err
    assert f"{output}: File too large" in error
    assert (output.read_bytes(), sorted(os.listdir())) == (earlier, ["both.npz", output.name])


def test_an_interrupted_write_leaves_the_earlier_file(tmp_path):
    def rows():
        yield from [[0.5] * 100] * 100
        raise KeyboardInterrupt

    (path := tmp_path / "out.csv").write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        _files.write_csv(path, rows())
    assert (path.read_text(), list(tmp_path.iterdir())) == ("earlier", [path])


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        _files.write_csv(path, [["a", 0.5]])
        assert (pipe.read(), path.is_fifo()) == (b"a,0.5\n", True)


@pytest.mark.parametrize("split", ["\r", "\n", "\r\n", ",", ";", "\t", '",'])
def test_a_name_is_one_quoted_cell(ukp, split):
    name = f"a{split}=2+2"
    np.savez("s.npz", **{name: A, "b": B})
    ukp("compare s.npz -o m.csv")
    with open("m.csv", newline="") as file:
        assert [row[0] for row in csv.reader(file)] == ["", f"s:{name}", "s:b"]
    assert Path("m.csv").read_bytes().startswith(b',"s:a')


@pytest.mark.parametrize("cell", ["=1", "+a", "-1+1", "@a", " =1", "\t=1", "\r=1", "＝1"])
def test_no_cell_starts_a_formula(tmp_path, cell):
    _files.write_csv(tmp_path / "t.csv", [[cell, "-5", -0.5]])
    with open(tmp_path / "t.csv", newline="", encoding="utf-8") as file:
        assert list(csv.reader(file)) == [[f"'{cell}", "-5", "-0.5"]]


def test_control_characters_reach_neither_terminal_nor_figure(ukp):
    np.savez("s.npz", **{"a\x1b[2J\r<b>": A, "b": B})
    assert r"s:a\x1b[2J\r<b>" in ukp("compare s.npz --figure d.svg").out
    assert ElementTree.parse("d.svg").getroot().tag.endswith("svg")


def test_an_output_has_the_format_of_its_name(ukp):
    np.savez("both.npz", a=A, b=B)
    for name in ("out.xlsx", "out.csv.gz", "out.PARQUET"):
        assert f"cannot write {name} as" in ukp("compare both.npz -o", name, status=1).err
    ukp("compare both.npz -o out.tsv")
    assert Path("out.tsv").read_text().startswith("\tboth:a\tboth:b\n")


@pytest.mark.parametrize(
    ("command", "advice", "said"),
    [
        ("fit", "row 3 (index line 6): pass `robust=False`", "line 6: pass --no-robust"),
        ("fit", "pass `rank=2048`, or `noise=1`", "pass --rank 2048, or `noise=1` in Python"),
        ("compare", "raise `lam`, or `normalize='robust'`", "raise --lam, or --normalize robust"),
    ],
)
def test_advice_is_in_the_commands_own_words(ukp, monkeypatch, command, advice, said):
    monkeypatch.setattr(_files, "check_paths", Mock(side_effect=ValueError(advice)))
    error = ukp(f"{command} t.csv" + " --target y" * (command == "fit"), status=1).err
    assert error == f"ukpjax: error: {said}\n"
