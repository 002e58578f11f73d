import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

CLOCK = np.arange(84)
NOISE = np.random.default_rng(0).standard_normal((2, 84))
SALES = 50 + CLOCK / 2 + 10 * np.sin(CLOCK * np.pi / 6)
MONTHS = pd.date_range("2015-01", periods=84, freq="MS")
TABLE = pd.DataFrame({"month": MONTHS, "shop": "Oslo", "sales": SALES + NOISE[0] / 2})


def test_a_table_newest_first_with_gaps_is_forecast_by_date(ukp):
    table = TABLE[:72].assign(month=MONTHS[:72].strftime("%b %Y")).drop([20, 21])[::-1]
    table.loc[50, "sales"] = np.nan
    table.to_csv("sales.csv", index=False)
    done = ukp("forecast sales.csv --steps 12 --figure sales.png")
    result = pd.read_csv(io.StringIO(done.out), parse_dates=["month"])
    assert list(result) == ["month", "mean", "std"] and list(result["month"]) == list(MONTHS[72:])
    np.testing.assert_allclose(result["mean"], SALES[72:], atol=1.5)
    assert result["std"].between(0.3, 2).all()
    assert "a season of 12 rows" in done.err and "'shop'" in done.err
    assert Path("sales.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("times", "following"),
    [
        ({"month": MONTHS.strftime("%d/%m/%Y")}, "2018-01-01"),
        ({"when": MONTHS.strftime("%Y%m%d")}, "2018-01-01"),
        ({"YEAR": MONTHS.year, "Month": MONTHS.month}, "2018-01-01"),
        ({"Year": MONTHS.year, "Month": MONTHS.strftime("%b")}, "2018-01-01"),
        ({"Date": (MONTHS - pd.Timestamp("1899-12-30")).days}, "2018-01-01"),
        ({"": MONTHS.strftime("%B %Y")}, "2018-01-01"),
        ({"Año": MONTHS.year, "Mes": MONTHS.month}, "2018-01-01"),
        ({"Year": MONTHS.year, "Period": MONTHS.strftime("M%m")}, "2018-01-01"),
        ({"time": (MONTHS - pd.Timestamp("1970")) // pd.Timedelta("1s")}, "2018-01-01"),
        ({"Quarter": [f"{2000 + i // 4}-{i % 4 + 1}" for i in CLOCK]}, "2009-01-01"),
        ({"mois": (MONTHS - pd.Timestamp("1899-12-30")).days}, "2018-01-01"),
        ({"bill": [f"No. {1990 + i // 2}-{i}" for i in CLOCK], "date": MONTHS}, "2018-01-01"),
        ({"YEAR": 2023, "MO": 1, "DY": 1 + CLOCK // 24, "HR": CLOCK % 24}, "2023-01-02 12:00"),
        ({"shop": "Oslo", "Anno": 1900 + CLOCK}, "1936"),
        ({"x": CLOCK / 10}, "3.6"),
        ({"année": 1900 + CLOCK}, "1936"),
        ({"time": np.round(2015 + CLOCK / 12, 3)}, "2018.000"),
    ],
)
def test_times_are_read_however_a_file_gives_them(ukp, times, following):
    table = pd.DataFrame(times | {"sales": TABLE["sales"]})[:36][::-1]
    table.to_csv("sales.csv", index=False, sep=";", decimal=",")
    header, row = ukp("forecast sales.csv --decimal ,").out.splitlines()
    assert header.endswith(",mean,std") and row.startswith(following)
    assert float(row.split(",")[1]) == pytest.approx(SALES[36], abs=2)


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M%z"])
def test_local_hours_may_cross_a_change_of_the_clocks(ukp, form):
    hours = pd.date_range("2024-10-21", periods=192, freq="h", tz="Europe/Paris")
    load = 20 * (hours.hour > 8) + np.resize(NOISE, 192) / 4
    pd.DataFrame({"at": hours.strftime(form), "load": load})[:168].to_csv("load.csv", index=False)
    result = pd.read_csv(io.StringIO(ukp("forecast load.csv --steps 24").out))
    assert list(pd.DatetimeIndex(result["at"]).hour) == list(hours[168:].hour)
    np.testing.assert_allclose(result["mean"], load[168:], atol=1.5)


def test_irregular_times_go_on_by_their_usual_gap_or_by_the_last_rows(ukp):
    times = np.cumsum(np.random.default_rng(0).uniform(0.3, 1.7, 84))
    level = 10 * np.sin(times * np.pi / 6)
    table = pd.DataFrame({"t": times, "level": np.where(CLOCK < 81, level + NOISE[0], np.nan)})
    for rows in table, table[:81]:
        rows.to_csv("level.csv", index=False)
        result = pd.read_csv(io.StringIO(ukp("forecast level.csv --steps 3").out))
        np.testing.assert_allclose(result["mean"], 10 * np.sin(result["t"] * np.pi / 6), atol=2)
        assert np.allclose(result["t"], times[81:]) == (rows is table)


def test_an_empty_line_among_single_values_is_refused(ukp):
    Path("sales.csv").write_text("\n".join(["sales", *map(str, SALES[:9]), "", "60", "61"]))
    assert "line 11 is empty" in ukp("forecast sales.csv", status=1).err


def test_an_error_in_the_first_row_is_named(ukp):
    TABLE[["month"]].assign(sales=["#DIV/0!", *SALES[1:]]).to_csv("sales.csv", index=False)
    assert "line 2, column 'sales': '#DIV/0!'" in ukp("forecast sales.csv", status=1).err


def test_a_slip_is_named_unless_it_is_kept(ukp):
    TABLE.assign(sales=TABLE["sales"].mask(CLOCK == 35, 700))[:36].to_csv("sales.csv", index=False)
    assert "2017-12-01" in (notes := ukp("forecast sales.csv").err) and "--no-robust" in notes
    assert "leap" not in ukp("forecast sales.csv --no-robust").err


def test_inputs_come_from_the_rows_after_the_last_measurement(ukp):
    table = TABLE.assign(price=NOISE[1], sales=(TABLE["sales"] - 5 * NOISE[1]).where(CLOCK < 80))
    table.to_csv("sales.csv", index=False)
    ukp("forecast sales.csv --inputs price -o out.csv")
    np.testing.assert_allclose(
        pd.read_csv("out.csv")["mean"], (SALES - 5 * NOISE[1])[80:], atol=1.5
    )
    assert "needs 5" in ukp("forecast sales.csv --inputs price --steps 5", status=1).err


def test_a_skipped_year_needs_no_inputs(ukp):
    sales = (SALES - 5 * NOISE[1] + NOISE[0] / 2)[:83]
    table = pd.DataFrame({"year": 1900 + CLOCK, "price": NOISE[1], "sales": [*sales, np.nan]})
    table.drop(30).to_csv("sales.csv", index=False)
    result = pd.read_csv(io.StringIO(ukp("forecast sales.csv --inputs price").out))
    assert list(result["year"]) == [1983]
    np.testing.assert_allclose(result["mean"], (SALES - 5 * NOISE[1])[83], atol=2)


def test_years_or_else_steps_label_the_rows(ukp):
    table = pd.DataFrame({"Year": 1900 + 5 * CLOCK, "a": SALES + NOISE[0], "=b": NOISE[1]})[:20]
    table.drop(7).to_csv("years.csv", index=False)
    lines = ukp("forecast years.csv --steps 2").out.splitlines()
    assert lines[0] == "Year,a_mean,a_std,'=b_mean,'=b_std"
    assert [line.split(",")[0] for line in lines[1:]] == ["2000", "2005"]
    table["a"].to_csv("plain.csv", index=False)
    assert ukp("forecast plain.csv").out.startswith("step,mean,std\n1,")


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TABLE.iloc[[0, *range(30)]], "", "2015-01-01 00:00:00 twice"),
        (TABLE.assign(paid=MONTHS), "", "Name one with --time"),
        (TABLE, "--target shop", "must be numbers"),
        (TABLE, "--target sales --inputs sales", "cannot be a target and known"),
        (TABLE.assign(month=[f"Nr. {i}" for i in CLOCK]), "", "seems to hold times"),
        (TABLE.assign(month=MONTHS.month), "", "seems to hold times"),
        (TABLE.assign(t=CLOCK), "--time t --inputs t", "--time and an input"),
        (TABLE.assign(month=MONTHS.strftime("%d/%m/%Y"))[:12], "", "--date-order"),
        (TABLE.assign(sales=TABLE["sales"].where(CLOCK % 2 == 0)), "", "too few successive"),
        (TABLE.assign(month=MONTHS.strftime("%y%m")), "", "seems to pack a year"),
        (TABLE.assign(month=2000.1 + CLOCK // 4 + CLOCK % 4 / 10), "", "seems to pack a year"),
        (pd.DataFrame({"n": 84 - CLOCK, "sales": SALES}), "", "name it with --time"),
        (pd.DataFrame([SALES] * 9, columns=MONTHS.strftime("%Y-%m")), "", "Transpose it"),
        (TABLE[:5], "", "too few"),
        (TABLE, "--figure sales.doc", "end its name in .png"),
        (TABLE, "-o sales.csv", "would be overwritten"),
    ],
)
def test_refusals(ukp, table, options, message):
    table.to_csv("sales.csv", index=False)
    assert message in ukp(f"forecast sales.csv {options}", status=1).err
