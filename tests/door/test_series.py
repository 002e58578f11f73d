"""A series is read in the order of its times: on their calendar, or with them as `times`."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from ukpjax._door.series import Reading, described_series


def read(series, name="series", times=None, inputs=None, **how):
    return described_series(series, name, Reading(**how), times=times, inputs=inputs)


def continued(series, steps, fitted=None, **how):
    """As a forecaster reads the series that it was fitted on."""
    schema = read(series if fitted is None else fitted, gappy=True).schema
    return read(series, "history", schema=schema, steps=steps, gappy=True, **how)


def ahead(series):
    return series.labels[-series.picks.shape[1] :]


X = np.arange(24.0).reshape(12, 2)
DAYS = pd.date_range("2024-03-25", periods=12)  # Clocks change in Paris on the 31st.
SHUFFLE = np.random.default_rng(0).permutation(12)
REGULAR = {
    1: [
        DAYS,
        DAYS.tz_localize("Europe/Paris"),
        DAYS.to_period(),
        DAYS.date,
        DAYS.strftime("%Y-%m-%d"),
        DAYS - DAYS[0],
    ],
    30.4375: [
        pd.date_range("2024-01", periods=12, freq="MS"),
        pd.date_range("2024-01", periods=12, freq="ME", tz="UTC"),
        pd.period_range("2024-01", periods=12, freq="M"),
    ],
    365.25: [pd.period_range("2001", periods=12, freq="Y")],
    1.4: [pd.bdate_range("2024-01-01", periods=12)],
    1 / 24: [pd.date_range("2024-10-20", periods=12, freq="h", tz="Europe/Paris")],
}


def dated(index=DAYS):
    return pd.DataFrame(X, index=index, columns=["u", "v"])


@pytest.mark.parametrize("step", REGULAR)
@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1), SHUFFLE])
def test_rows_are_sorted_by_a_regular_index(step, order):
    for index in REGULAR[step]:
        series = read(dated(index).iloc[order])
        np.testing.assert_array_equal(series.stack[0], X)
        assert float(series.schema.clock.split()[0]) == pytest.approx(step, rel=1e-3)
        assert (series.schema.names, series.gaps) == (("u", "v"), None)
        history = dated(index).iloc[order, ::-1].assign(note="text")
        latest = read(history, "history", schema=series.schema, last=2, steps=1)
        np.testing.assert_array_equal(latest.stack[0], X[-2:])


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas, pa.table])
def test_the_only_column_of_dates_is_the_index(library):
    table = library(dated().rename_axis("day").reset_index().iloc[::-1].reset_index(drop=True))
    np.testing.assert_array_equal(read(table).stack[0], X)


MONTHS = pd.date_range("2018-01", periods=30, freq="MS")
VALUES = np.sin(np.arange(30.0))
FORMS_OF_TEXT = ["%d/%m/%Y", "%m/%d/%Y", "%b %Y", "%B %Y", "%Y%m%d", "%Y%m", "%m/%Y", "%b-%y"]
FORMS_OF_TEXT += ["%YM%m", "%Y %b", "%a, %d %b %Y", "%d.%m.%Y", "%Y-%b-%d", "%B %dst, %Y"]
LABELS = [MONTHS.strftime(form) for form in FORMS_OF_TEXT] + [
    MONTHS.strftime("%b %Y").str.upper(),
    MONTHS.strftime("%Y%m%d").astype(int),
    MONTHS.strftime("%Y.%m").astype(float),
    pd.Index((MONTHS - pd.Timestamp("1899-12-30")).days, name="Date"),
    pd.Index((MONTHS - pd.Timestamp("1970")) // pd.Timedelta("1s"), name="timestamp"),
    pd.MultiIndex.from_arrays([MONTHS.year, MONTHS.month], names=["Year", "Month"]),
    pd.MultiIndex.from_arrays([MONTHS.month_name(), MONTHS.year], names=["month", "year"]),
]
NUMBERS = {
    "Year": (np.arange(1990, 2022), 0),
    "t": (np.arange(32) / 10, 1e-12),
    "time (s)": (5 * np.arange(32), 1e-12),
    "decimal date": (np.round(2018 + (np.arange(32) + 0.5) / 12, 2), 0.01),
}


@pytest.mark.parametrize("labels", LABELS)
def test_dates_are_read_however_they_are_written(labels):
    series = pd.Series(VALUES, labels, name="sales")[::-1]
    names = [name or "date" for name in labels.names]
    for form in series, series.rename_axis(names).reset_index():
        found = continued(form, 2)
        np.testing.assert_array_equal(found.stack, VALUES[None, :, None])
        assert list(ahead(found)) == list(pd.to_datetime(["2020-07", "2020-08"]))


@pytest.mark.parametrize("heading", NUMBERS)
def test_numbers_under_a_heading_of_time_are_times(heading):
    times, rounding = NUMBERS[heading]
    frame = pd.DataFrame({"level": VALUES, heading: times[:30]}).drop(7)[::-1]
    for form in frame, frame.set_index(heading):
        found = continued(form, 2)
        np.testing.assert_array_equal(
            found.stack[0, :, 0], np.where(np.arange(30) == 7, np.nan, VALUES)
        )
        np.testing.assert_allclose(ahead(found), times[30:], atol=rounding)


def test_columns_that_tell_the_time_are_no_variables_and_others_are():
    hours = pd.date_range("2024-01-01", periods=30, freq="6h")
    frame = pd.DataFrame({"Date": hours.strftime("%d.%m.%Y"), "Time": hours.strftime("%I:%M %p")})
    frame = frame.assign(day=hours.day, T=np.arange(30.0) ** 2, t=VALUES)[::-1]
    series = read(frame)
    assert (series.schema.names, series.cycles[:2]) == (("T", "t"), (4, 28))
    np.testing.assert_array_equal(series.stack[0, :, 1], VALUES)
    years = read(pd.Series(VALUES, range(2024, 1994, -1)))
    np.testing.assert_array_equal(years.stack[0, :, 0], VALUES[::-1])


@pytest.mark.parametrize(
    "numbers",
    [
        {"when": MONTHS.strftime("%Y%m%d").astype(int)},
        {"mois": (MONTHS - pd.Timestamp("1899-12-30")).days},
        *({"at": (MONTHS - pd.Timestamp(0)) // pd.Timedelta(1, u)} for u in ("s", "ms", "ns")),
        {"año": MONTHS.year, "mes": MONTHS.month},
    ],
)
def test_numbers_that_spell_dates_need_no_heading(numbers):
    frame = pd.DataFrame(numbers | {"sales": VALUES})[::-1]
    for form in frame, frame.set_index([*numbers]).rename_axis([None] * len(numbers)):
        found = continued(form, 1)
        np.testing.assert_array_equal(found.stack, VALUES[None, :, None])
        assert ahead(found)[0] == pd.Timestamp("2020-07")


def test_other_indexes_leave_the_order_alone():
    rising = pd.RangeIndex(-11, 1, name="lag")
    for index in (range(12, 0, -1), rising, list("lkjihgfedcba"), pd.MultiIndex.from_arrays(-X.T)):
        np.testing.assert_array_equal(read(dated(index)).stack[0], X)


def test_each_frame_of_a_list_is_a_run():
    series = read([dated(), dated().iloc[::-1, ::-1]])
    np.testing.assert_array_equal(series.stack, [X, X])
    series = read([dated()[::-1], dated()], times=[DAYS[::-1], DAYS])
    np.testing.assert_array_equal(series.gaps, np.ones((2, 11)))


@pytest.mark.parametrize(
    ("series", "message"),
    [
        (dated(DAYS[[0, 1, 2, 1, *range(4, 12)]]), "2024-03-26 00:00:00 twice, in rows 1 and 3"),
        (dated(DAYS[np.arange(12) // 2]), "twice, in rows 0 and 1"),
        (dated(MONTHS[:12].strftime("%d/%m/%Y")), "the day or the month first"),
        (dated([*MONTHS[:11].strftime("%b %Y"), "Total"]), "'Total' in row 11, which is no date"),
        (dated([f"Jan-{year}" for year in range(63, 75)]), "do not give the century"),
        (dated([f"{m} {2024 - i // 2}" for i, m in enumerate(["Dez", "Mai"] * 6)]), "back in time"),
        (dated(MONTHS[11::-1].strftime("%m/%y")), "back in time from the label '12/18'"),
        (dated(range(12, 0, -1)).rename_axis("tick"), "back in time from the label '12'"),
        (dated(range(0, -12, -1)).rename_axis("lag"), "back in time from the label '0'"),
        (dated(range(12)).assign(x=np.r_[13:9:-1, 8:0:-1] / 10), "counts down in column 'x'"),
        (dated([f"{4 - i % 4}Q{22 - i // 4}" for i in range(12)]), "back in time"),
        (dated(MONTHS[6:18].strftime("%y%m%d")).rename_axis("date"), "seems to pack a year"),
        (dated(DAYS.where(np.arange(12) != 5)), "no date in row 5"),
        (dated().replace(3, np.nan)[::-1], r"row 10 \(index 2024-03-26 00:00:00\), column 'v'"),
        (np.ma.masked_equal(X, 7), "masked entries.*row 3, column 1"),
        ([X, np.ma.masked_equal(X, 7)], "row 3, column 1 of run 1"),
        (dated().assign(town="Oslo"), "column 'town'"),
    ],
)
def test_refusals(series, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read(series)


def test_a_history_must_have_the_training_series_step_where_it_is_read():
    gappy, how = dated().drop(DAYS[[3, 4]]), {"schema": read(dated()).schema, "steps": 1}
    np.testing.assert_array_equal(read(gappy).gaps, [[1, 1, 3, 1, 1, 1, 1, 1, 1]])
    read(gappy, "history", last=7, fewest=7, **how)
    with pytest.raises(ValueError, match="skips a date in its last 8 steps"):
        read(gappy, "history", last=8, fewest=8, **how)
    with pytest.raises(ValueError, match=r"28 to 31 apart.*only equal steps of 1"):
        read(dated(MONTHS[:12] + pd.DateOffset(years=1)), "history", gappy=True, **how)


UNEVEN = pd.DatetimeIndex(DAYS[0] + pd.to_timedelta(np.arange(12) ** 2 * 6, "h"), tz="UTC")
UNEVEN = UNEVEN.tz_convert("Europe/Paris")
FORMS = {
    "index": lambda times: times,
    "series": pd.Series,
    "seconds": lambda times: times.as_unit("s"),
    "numpy": lambda times: times.tz_convert(None).to_numpy().astype("M8[h]"),
    "objects": lambda times: list(times.to_pydatetime()),
    "extension array": lambda times: times.array,
    "polars": lambda times: pl.from_pandas(pd.Series(times)),
    "arrow": pa.array,
    "durations": lambda times: times - times[0],
}


@pytest.mark.parametrize("form", FORMS)
def test_dates_as_times_are_days_in_any_form(form):
    series = read(X, times=FORMS[form](UNEVEN))
    np.testing.assert_allclose(series.gaps, [np.arange(1, 23, 2) / 4])
    with pytest.raises(TypeError, match="holds numbers, but the forecaster was fitted on dates"):
        read(X, "history", times=np.arange(13), schema=series.schema, steps=1)


def test_a_day_is_a_day_when_the_clocks_change():
    series = read(X, times=DAYS.tz_localize("Europe/Paris"))
    np.testing.assert_array_equal(series.gaps, np.ones((1, 11)))
    stack = read(np.stack([X, X]), times=[DAYS, UNEVEN])
    np.testing.assert_allclose(stack.gaps, [np.ones(11), np.arange(1, 23, 2) / 4])


def test_times_move_with_their_rows():
    table, gaps = dated(UNEVEN).iloc[SHUFFLE], np.arange(1, 23, 2) / 4
    for times in (table.index, UNEVEN, SHUFFLE**2 / 4):
        series = read(table, times=times)
        np.testing.assert_array_equal(series.stack[0], X)
        np.testing.assert_allclose(series.gaps[0], gaps)
    past = dated(UNEVEN)[:9][::-1]
    for times in past.index.append(UNEVEN[9:]), UNEVEN[9:]:
        latest = continued(past, 3, times=times, last=2)
        np.testing.assert_array_equal(latest.stack[0], X[7:9])
        np.testing.assert_allclose(latest.gaps[0], gaps[7:])
    with pytest.raises(ValueError, match="by any dates of their own"):
        read(table, times=np.arange(12))


CALENDARS = [index for indexes in REGULAR.values() for index in indexes] + [
    pd.date_range("2024-01-01", periods=12, freq="QS"),
    pd.date_range("2024-01-15 09:30", periods=12, freq=pd.DateOffset(months=1), tz="Asia/Tokyo"),
    pd.date_range("2024-03-10", periods=12, freq="W", tz="America/New_York"),
    pd.date_range("2024-01-01", periods=12, freq="7min"),
    pd.date_range("2024-01-01", periods=12, freq="10ms"),
]


@pytest.mark.parametrize("index", CALENDARS)
@pytest.mark.parametrize(
    "kept", [slice(7), slice(6, None, -1), [6, 5, 3, 2, 1, 0], [0, 1, 2, 3, 4, 5, 6, 8]]
)
def test_skipped_dates_become_rows_and_the_next_dates_follow(index, kept):
    frame, kept = dated(index).iloc[kept], np.arange(12)[kept]
    end = max(kept) + 1
    series = read(frame, gappy=True)
    expected = np.where(np.isin(np.arange(end), kept)[:, None], X[:end], np.nan)
    np.testing.assert_array_equal(series.stack[0], expected)
    later = ahead(continued(frame, 12 - end))
    wanted = pd.Index(index)[end:]
    plain = wanted.inferred_type in ("date", "string")
    assert list(later) == list(pd.to_datetime(wanted) if plain else wanted)


HOURS = pd.date_range("2024-01-01", periods=1000, freq="h")
EVERY_DAY = pd.date_range("2020", "2024")
ODD_CALENDARS = {
    "each 30th": EVERY_DAY[EVERY_DAY.day == np.minimum(30, EVERY_DAY.days_in_month)],
    "the 1st and 15th": EVERY_DAY[EVERY_DAY.day.isin([1, 15])],
    "the 15th and the last": EVERY_DAY[(EVERY_DAY.day == 15) | EVERY_DAY.is_month_end],
    "last weekdays": pd.date_range("2020", "2024", freq="BME"),
    "first weekdays of quarters": pd.date_range("2010", "2024", freq="BQS"),
    "third Fridays": pd.date_range("2020", "2024", freq="WOM-3FRI"),
    "Monday to Saturday": EVERY_DAY[EVERY_DAY.day_of_week < 6][:90],
    "three days a week": EVERY_DAY[EVERY_DAY.day_of_week.isin([0, 2, 4])][:60],
    "shop hours": HOURS[(HOURS.hour >= 9) & (HOURS.hour < 19)],
    "short Saturdays": HOURS[
        (HOURS.hour > 7) & (HOURS.hour < np.array([18] * 5 + [13, 0])[HOURS.day_of_week])
    ],
}


@pytest.mark.parametrize("name", ODD_CALENDARS)
def test_the_next_dates_are_those_of_the_calendar(name):
    index = pd.DatetimeIndex(ODD_CALENDARS[name].to_numpy())
    whole = pd.Series(np.arange(len(index) - 15.0), index[:-15])
    for series in whole, whole.drop(index[[5, 16]]), whole[-2:]:
        found = continued(series, 15, whole if len(series) == 2 else None)
        assert list(ahead(found)) == list(index[-15:])
        assert found.stack.shape[1] == np.ptp(series) + 1


def test_the_calendar_suggests_periods():
    def cycles(index):
        return read(pd.Series(0.0, index)).cycles

    assert cycles(pd.date_range("2020", periods=9, freq="QS"))[3] == 4
    assert cycles(ODD_CALENDARS["the 1st and 15th"])[2:] == (2, 24)
    assert cycles(ODD_CALENDARS["short Saturdays"])[:2] == (10, 55)
    assert cycles(HOURS)[:2] == (24, 168)


def test_irregular_dates_are_the_times_and_only_a_frame_may_guess_the_next():
    np.testing.assert_allclose(read(dated(UNEVEN), gappy=True).gaps, [np.arange(1, 23, 2) / 4])
    with pytest.raises(ValueError, match="Pass them as `times`"):
        continued(dated(UNEVEN), 1)
    later = ahead(continued(dated(UNEVEN), 1, labelled=True))
    assert later[0] - UNEVEN[-1] == pd.Timedelta(hours=66)


@pytest.mark.parametrize("start", ["2024-03-30", "2024-10-26"])
@pytest.mark.parametrize("freq", ["h", "30min"])
@pytest.mark.parametrize("rows", [20, 70])
def test_rows_lie_where_the_local_clock_puts_them(start, freq, rows):
    index = pd.date_range(start, periods=100, freq=freq, tz="Europe/Paris")
    wall = index.tz_localize(None)
    places = np.asarray((wall - wall[0]) // (index[1] - index[0]))
    forms = [index, index.astype(str), wall] if rows == 70 else [index]
    for labels in forms:
        found = continued(pd.Series(places[:rows], labels[:rows]), 100 - rows)
        values = found.stack[0, :, 0]
        assert (np.isnan(values) | (values == np.arange(len(values)))).all()
        np.testing.assert_array_equal(len(values) + found.picks[0], places[rows:])
        assert list(ahead(found)) == list((wall if labels is wall else index)[rows:])


def test_runs_may_differ_in_length():
    for runs in [X, X[4:]], [X[:, 0], X[4:, 0]], [dated()["u"], dated()["u"][4:]]:
        stack = read(runs, times=[np.arange(12), np.arange(8) / 2]).stack
        np.testing.assert_array_equal(stack[:, :, 0], [X[:, 0], [np.nan] * 4 + [*X[4:, 0]]])
    mixed = read([dated(DAYS.tz_localize("UTC")), dated(UNEVEN)], gappy=True)
    np.testing.assert_allclose(mixed.gaps, [np.ones(11), np.arange(1, 23, 2) / 4])


SALES = 50 + np.arange(96) / 2 + 10 * np.sin(np.arange(96) * np.pi / 6)
SALES += np.random.default_rng(0).normal(size=96)


@pytest.mark.parametrize("row", [0, 40, 94, 95])
@pytest.mark.parametrize("factor", [10, 0.1, -1, 0])
def test_a_lone_slip_is_named_and_set_aside(row, factor):
    bars = read(SALES, robust=True).bars
    for known in None, bars:
        with pytest.warns(UserWarning, match=f"in row {row}: a lone leap"):
            found = read(SALES * np.where(np.arange(96) == row, factor, 1), robust=True, bars=known)
        assert np.flatnonzero(np.isnan(found.stack)).tolist() == [row]


def test_real_data_are_no_slips():
    rng, clock = np.random.default_rng(1), np.arange(96)
    december = SALES * np.where(clock % 12 == 11, 10, 1)
    real = [december, SALES + 900 * (clock > 93), SALES + 900 * np.exp(-((clock - 50) ** 2) / 2)]
    real += [1.0 * (clock == 95), 2.0**clock, *rng.lognormal(0, 1.5, (40, 96))]
    for series in [*real, *rng.standard_t(3, (40, 96)), *rng.normal(size=(40, 9))]:
        read(series, robust=True)
    read(december[-10:], robust=True, bars=read(december, robust=True).bars)
    offer = 1.0 * (clock == 50)
    assert np.isfinite(read(SALES + 900 * offer, inputs=offer, robust=True).stack).all()


INPUTS = pd.DataFrame({"heat": np.arange(12.0), "wind": 0.0}, DAYS)


def test_inputs_go_by_date_or_move_with_their_rows():
    schema = read(dated(), inputs=INPUTS).input_schema
    options = {"input_schema": schema, "steps": 2, "last": 3, "schema": read(dated()).schema}
    by_date = INPUTS.iloc[SHUFFLE, ::-1].assign(wind=lambda f: f["wind"].where(f["heat"] < 11))
    by_row = INPUTS.to_numpy()[[*range(8, -1, -1), 9, 10]]
    for inputs in by_date, by_row, pl.from_pandas(by_date.rename_axis("day").reset_index()):
        series = read(dated()[:9][::-1], "history", inputs=inputs, **options)
        np.testing.assert_array_equal(series.inputs[0, :, 0], np.arange(6, 11))
    gappy = read(dated().drop(DAYS[4]), inputs=INPUTS, gappy=True)
    np.testing.assert_array_equal(gappy.inputs[0], INPUTS)
    runs = read([dated(), dated()[2:]], inputs=INPUTS, gappy=True)
    np.testing.assert_array_equal(runs.inputs[1, 2:], INPUTS[2:])
    assert np.isnan(runs.stack[1, :2]).all()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (np.zeros(9), r"Pass \(11, 1\): a row for each row of `history`, then each step"),
        (INPUTS[:10], "lacks 2024-04-04"),
        (INPUTS.drop(DAYS[9]), "lacks 2024-04-03"),
        (INPUTS[1:], "lacks 2024-03-25"),
        (INPUTS.iloc[[0, *range(12)]], "twice"),
        (INPUTS.tz_localize("UTC"), "time zone or neither"),
        (INPUTS.replace(10, np.nan), "row 10.*column 'heat'"),
    ],
)
def test_bad_inputs(inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        continued(dated()[:9], 2, inputs=inputs)
