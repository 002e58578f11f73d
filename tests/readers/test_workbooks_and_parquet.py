import datetime
import re
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pytest

from ukpjax._readers.columns import feature_columns
from ukpjax._readers.tables import Table

VALUES = [[0.5, 1200.25, 1], [1.234, 7, 0], [1e-30, 8.5, 1]]
CLEAN = [["a", "b", "c"], *VALUES]


@pytest.fixture
def book(tmp_path):
    def save(**sheets):
        book = openpyxl.Workbook(write_only=True)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "t.xlsx")
        return tmp_path / "t.xlsx"

    return save


def rows(path, **layout):
    table = Table(path, **layout)
    frame = table.read(feature_columns(table))
    return [list(frame), *frame.to_numpy().tolist()]


@pytest.mark.parametrize(
    "sheet",
    [
        CLEAN,
        [[], *([None, *row] for row in CLEAN)],
        [*CLEAN[:2], [], *CLEAN[2:], [None] * 5],
        [list(map(str, row)) for row in CLEAN],
        [[str(cell).replace(".", ",") for cell in row] for row in CLEAN],
        [CLEAN[0], *([a, b, bool(c)] for a, b, c in VALUES)],
    ],
)
def test_ways_of_filling_a_sheet_read_alike(book, sheet):
    assert rows(book(data=sheet)) == CLEAN


@pytest.mark.parametrize(
    ("sheet", "note"),
    [
        ([["Results"], [], *CLEAN], "skipped line 1"),
        ([*CLEAN, [], ["Source: the lab"]], "skipped line 6"),
        ([[*CLEAN[0], "on"], *([*r, datetime.date(2024, 1, 5)] for r in VALUES)], "'on'"),
        ([[*CLEAN[0], "remark"], [*VALUES[0], "redone"], *VALUES[1:]], "'remark'"),
    ],
)
def test_what_a_sheet_holds_besides_is_noted(book, sheet, note):
    with pytest.warns(UserWarning, match=note):
        assert rows(book(data=sheet)) == CLEAN


def test_a_decimal_mark_leaves_true_numbers_alone(book):
    assert rows(book(data=[CLEAN[0], ["0,5", "1.200,25", 1], *VALUES[1:]]), decimal=",") == CLEAN


def test_sheets_are_named_and_chosen(book):
    path = book(notes=[["Read me"], ["first"]], data=CLEAN)
    with pytest.warns(UserWarning, match=r"'notes', 'data'.*--sheet"), pytest.raises(ValueError):
        rows(path)
    assert rows(path, sheet="data") == CLEAN
    with pytest.raises(ValueError, match=r"t\.xlsx.*other does not exist"):
        rows(path, sheet="other")


@pytest.mark.parametrize("cell", [None, "#DIV/0!", "about 7"])
def test_a_bad_cell_is_placed(book, cell):
    with pytest.raises(ValueError, match="line 3, column 'c'"):
        rows(book(data=[*CLEAN[:2], [1, 2, cell], VALUES[2]]))


def test_a_wrong_stated_size_cuts_nothing(tmp_path):
    pd.DataFrame(VALUES, columns=CLEAN[0]).to_excel(tmp_path / "a.xlsx", index=False)
    with zipfile.ZipFile(tmp_path / "a.xlsx") as a, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as b:
        assert b"A1:C4" in a.read("xl/worksheets/sheet1.xml")
        for name in a.namelist():
            b.writestr(name, re.sub(b"A1:C4", b"A1:B2", a.read(name)))
    assert rows(tmp_path / "b.xlsx") == CLEAN


def test_parquet_keeps_every_bit_and_its_header(tmp_path):
    x = np.random.default_rng(0).normal(size=3)
    columns = {"2019": x, "2020": x.astype("f4"), "2021": x > 0, "d": [Decimal("1.25")] * 3}
    frame = pd.DataFrame(columns, index=[7, 3, 4]).assign(site=pd.Categorical([*"aba"]))
    frame.to_parquet(tmp_path / "t.parquet")
    with pytest.warns(UserWarning, match="left out column '(site|__index_level_0__)'") as notes:
        names, *values = rows(tmp_path / "t.parquet")
    assert (names, len(notes)) == (list(columns), 2)
    assert values == frame[names].astype(float).to_numpy().tolist()


def test_a_parquet_row_of_nulls_is_a_row(tmp_path):
    pd.DataFrame({"a": [0.5, None, 1], "b": [1.5, None, 2]}).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(ValueError, match="line 3, column 'a': '' is missing"):
        rows(tmp_path / "t.parquet")


def test_files_that_expand_past_the_limit_are_refused(book, tmp_path, monkeypatch):
    monkeypatch.setattr("ukpjax._readers._EXPANDED_BYTES", 2**20)
    with zipfile.ZipFile(book(data=CLEAN), "a", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("xl/more.xml", " " * 2**23)
    pd.DataFrame({"a": ["1" * 2**23]}).to_parquet(tmp_path / "t.parquet", compression="zstd")
    for name in ("t.xlsx", "t.parquet"):
        with pytest.raises(ValueError, match=f"{name}: it expands past the limit"):
            Table(tmp_path / name)
