import datetime

import numpy as np
import pandas as pd
import pytest

from ukpjax._readers.tables import Table

DAYS = ["2024-01-05", None, "2024-02-20"]


@pytest.fixture
def column(tmp_path):
    """These cells, saved beside a column of numbers and read back."""

    def read(cells, **layout):
        (tmp_path / "t.csv").write_text("a,v\n" + "".join(f'"{cell}",0.5\n' for cell in cells))
        return Table(tmp_path / "t.csv", **layout).read([0], gaps=True)["a"]

    return read


def assert_dates(found, expected):
    np.testing.assert_array_equal(found.to_numpy(), np.array(expected, "M8[us]"))


@pytest.mark.parametrize(
    "form",
    [
        *["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d.%m.%y"],
        *["%m/%d/%y", "%d-%m-%Y", "%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%d%b%Y", "%Y-%m-%dT%H:%MZ"],
        *["%Y-%m-%d %H:%M:%S.%f", "%m/%d/%Y %I:%M %p", "%d/%m/%Y, %H:%M", "%d %b %Y %H:%M"],
    ],
)
def test_ways_of_writing_dates_read_alike(column, form):
    assert_dates(column([f"{pd.Timestamp(day):{form}}" if day else "NA" for day in DAYS]), DAYS)


@pytest.mark.parametrize(
    "cells",
    [
        ["1999-10", "2000-01"],
        ["Oct 1999", "January 2000"],
        ["Oct-99", "Jan-00"],
        ["1999Q4", "2000 Q1"],
    ],
)
def test_months_and_quarters_are_their_first_day(column, cells):
    assert_dates(column(cells), ["1999-10-01", "2000-01-01"])


def test_dates_without_separators_are_no_numbers(column):
    found = column(["20231231", "", "20240101.0", "20240229"])
    assert_dates(found, ["2023-12-31", None, "2024-01-01", "2024-02-29"])
    assert column(["20231231", "20240101", "20240199"]).dtype == float


def test_a_short_year_that_may_come_first_is_refused(column):
    with pytest.raises(ValueError, match="in doubt"):
        column(["24-03-08", "24-03-19", "23-12-30"])
    assert_dates(column(["24-03-08", "24-03-09"], date_order="dmy"), ["2008-03-24", "2009-03-24"])


def test_offsets_are_taken_off(column):
    found = column(["2024-03-31 01:00+01:00", "2024-03-31 03:00+02:00"])
    assert_dates(found, ["2024-03-31T00", "2024-03-31T01"])


def test_day_or_month_first_is_settled_by_any_row_or_by_the_option(column):
    with pytest.raises(ValueError, match=r"column 'a'.*--date-order"):
        column(["03/04/2024", "04/04/2024"])
    assert_dates(column(["03/04/2024"], date_order="mdy"), ["2024-03-04"])
    assert_dates(column(["03/04/2024"] * 400 + ["13/04/2024"])[:1], ["2024-04-03"])
    assert_dates(column(["03.04.2024"]), ["2024-04-03"])


@pytest.mark.parametrize("stray", ["01/25/2024", "31/02/2024", "soon", "7"])
def test_what_is_no_date_among_dates_is_placed(column, stray):
    with pytest.raises(ValueError, match=f"line 4, column 'a': '{stray}' is not a date"):
        column(["13/01/2024", "14/01/2024", stray])


@pytest.mark.parametrize(
    "cells",
    [
        *[["May", "June"], ["1.2.10", "1.3.11"], ["None", "Na", "Stone"], ["+", "-"]],
        *[
            ["10-20", "20-30"],
            ["Marker 12", "Marker 13"],
            ["007", "a", "b"],
            ["1000-2000", "2000-3000"],
        ],
    ],
)
def test_text_stays_as_written(column, cells):
    found = column([*cells, "", "NA", "?"])
    assert found.dtype == "category"
    assert (found.dropna().tolist(), found.isna().sum()) == (cells, 3)


def test_gaps_among_numbers_are_missing_but_stray_text_is_refused(column):
    found = column(["1.5", "", "NA", "?", "-", "None", "#N/A", "2"])
    np.testing.assert_array_equal(found, [1.5, *[np.nan] * 6, 2])
    for stray in ("l.5", "inf"):
        with pytest.raises(ValueError, match=f"line 4, column 'a': '{stray}' is not a finite"):
            column(["1.5", "2", stray])


def test_a_column_shows_its_kind_however_late(column, monkeypatch):
    monkeypatch.setattr("ukpjax._readers.tables._BATCH_CHARACTERS", 2000)
    assert column([""] * 500 + ["good"]).cat.categories.tolist() == ["good"]
    assert_dates(column([""] * 500 + ["2024-01-05"])[-2:], [None, "2024-01-05"])


def test_numbers_can_be_declared_categories(column):
    assert column(["01", "2.0", "5more"], categories=[0]).tolist() == ["01", "2", "5more"]


def test_a_table_of_categories_alone_has_a_header(tmp_path):
    (tmp_path / "t.csv").write_text("cap;class\nbell;edible\nflat;poisonous\n")
    found = Table(tmp_path / "t.csv").read([0, 1]).to_dict("list")
    assert found == {"cap": ["bell", "flat"], "class": ["edible", "poisonous"]}


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_a_saved_frame_comes_back(tmp_path, suffix):
    days = [day and datetime.date.fromisoformat(day) for day in DAYS]
    frame = pd.DataFrame({"on": days, "site": [None, "b", "a"], "v": [0.5, 1.5, None]})
    path = tmp_path / f"t.{suffix}"
    getattr(frame, "to_" + {"xlsx": "excel"}.get(suffix, suffix))(path, index=False)
    expected = frame.astype({"on": "M8[us]", "site": "category"})
    pd.testing.assert_frame_equal(Table(path).read([0, 1, 2], gaps=True), expected)
    with pytest.raises(ValueError, match="line 2, column 'site': '' is missing"):
        Table(path).read([0, 1, 2])
