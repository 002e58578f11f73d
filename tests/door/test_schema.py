"""Tables of every library are described alike, and new rows are read by that description."""

import datetime as dt
import decimal
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import ukpjax
from ukpjax._door import Schema, as_floats, as_rows, described

X = np.random.default_rng(0).normal(size=(6, 3))
ABC = dict(zip("abc", X.T, strict=True))
ALL = {"categories": True, "dates": True, "missing": True}
NAN = np.nan
FRAMES = {
    "pandas": pd.DataFrame,
    "pandas nullable": lambda data: pd.DataFrame(data).convert_dtypes(),
    "pandas on arrow": lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas objects": lambda data: pd.DataFrame(data, dtype=object),
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "arrow batch": pa.record_batch,
}
NOON = dt.datetime(1970, 1, 2, 12)
MIXED = {
    "size": [1.5, None, 3.0],
    "count": [1, 2, None],
    "flag": [True, None, False],
    "town": ["Oslo", None, "Bern"],
    "day": [dt.date(1970, 1, 3), dt.date(1969, 12, 31), None],
    "stamp": [NOON.replace(tzinfo=dt.UTC), None, NOON.replace(day=3, tzinfo=dt.UTC)],
    "wait": [dt.timedelta(hours=6), dt.timedelta(days=2), None],
    "price": [decimal.Decimal("0.25"), None, decimal.Decimal("1.50")],
}
ENCODED = [
    [1.5, 1, 1, 1, 2, 1.5, 0.25, 0.25],
    [NAN, 2, NAN, NAN, -1, NAN, 2, NAN],
    [3, NAN, 0, 0, NAN, 2.5, NAN, 1.5],
]


@pytest.fixture(params=FRAMES)
def frame(request):
    return FRAMES[request.param]


def test_columns_are_matched_by_name(frame):
    rows, schema = described(frame(ABC), "x")
    assert schema == described(pd.DataFrame(ABC), "x")[1]
    np.testing.assert_array_equal(rows, X)
    shuffled = {"c": ABC["c"], "notes": [[1, "2"][:1]] * 6, "a": ABC["a"], "b": ABC["b"]}
    np.testing.assert_array_equal(schema.rows(frame(shuffled)), X)
    np.testing.assert_array_equal(schema.rows(X), X)
    np.testing.assert_array_equal(schema.rows(frame({f"{n.upper()} ": ABC[n] for n in "cab"})), X)
    with pytest.raises(ValueError, match=r"lacks the column\(s\) 'a', 'b', 'c'.*pass an array"):
        schema.rows(frame(dict(zip("uvw", X.T, strict=True))))


def test_a_level_in_another_case_is_that_level(frame):
    schema = described(frame({"kind": ["flat", "AA", "aa"]}), "x", categories=True)[1]
    with pytest.warns(UserWarning, match="'Flat' in column 'kind' is read as .*'flat'") as caught:
        rows = schema.rows(frame({"kind": ["Flat", "flat", "aa", "Aa"]}))
    assert rows[:, 0].tolist() == [2, 2, 1, 3] and caught[0].filename == __file__


def test_every_kind_of_column_when_asked_for(frame):
    rows, schema = described(frame(MIXED), "x", **ALL)
    np.testing.assert_array_equal(rows, ENCODED)
    assert schema.kinds == (*["number"] * 3, "category", "date", "date", "duration", "number")
    assert (schema.categories[3], schema.zones[4:6]) == (("Bern", "Oslo"), (None, "UTC"))
    backwards = pl.DataFrame(dict(reversed(MIXED.items())))
    np.testing.assert_array_equal(schema.rows(backwards, missing=True), ENCODED)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("size", "NaN or infinity, first in row 1, column 'size'"),
        ("count", "first in row 2, column 'count'"),
        ("flag", "first in row 1, column 'flag'"),
        ("town", "text, such as 'Oslo' in row 0, column 'town'"),
        ("day", "dates, such as '1970-01-03.*' in row 0, column 'day'"),
        ("wait", "durations.* in row 0, column 'wait'"),
    ],
)
def test_refusals_name_the_column_and_the_row(frame, column, message):
    table = frame({"fine": [1.0, 2.0, 3.5], column: MIXED[column]})
    for read in (described, as_rows):
        with pytest.raises((TypeError, ValueError), match=message):
            read(table, "x")


def test_refusals_give_the_label_and_the_cell_at_fault():
    table = pd.DataFrame({"a": [1, 2, np.inf], "b": ["1.5", "n/a", "2"]}, index=["p", "q", "r"])
    with pytest.raises(TypeError, match=r"'n/a' in row 1 \(index q\), column 'b'"):
        described(table, "x")
    with pytest.raises(ValueError, match=r"holds infinity, first in row 2 \(index r\), column 'a'"):
        described(table, "x", **ALL)
    with pytest.raises(ValueError, match=r"row 2 \(index r\), column 'a'"):
        Schema.numeric(2, ("c", "a")).rows(table.assign(c=0.0))
    with pytest.raises(TypeError, match=r"column 'b' cannot be read, as row 1 holds a dict"):
        described(table.assign(b=[1, {}, 2]), "x")
    with pytest.raises(TypeError, match="complex in column 'b'"):
        described(table.assign(b=1j), "x")
    with pytest.raises(TypeError, match="collect"):
        described(pl.LazyFrame(ABC), "x")


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(["m", None, "s", "m"], dtype=pd.CategoricalDtype(["s", "m", "l"], ordered=True)),
        pl.Series(["m", None, "s", "m"], dtype=pl.Enum(["s", "m", "l"])),
        pd.Series(["b", None, "a", "b"], dtype=pd.CategoricalDtype(["b", "z", "a"])),
        pl.Series(["b", None, "a", "b"], dtype=pl.Categorical),
        pa.array(["b", None, "a", "b"]).dictionary_encode(),
        pd.Series([20, None, 10, 20], dtype="category"),
        pa.array([20, None, 10, 20]).dictionary_encode(),
        pd.cut(pd.Series([11, None, 3, 12]), [2, 10, 20]),
        np.ma.array(["b", "c", "a", "b"], mask=[0, 1, 0, 0]),
    ],
)
def test_codes_follow_the_declared_order_or_else_the_values(column):
    rows, schema = described(column, "x", **ALL)
    np.testing.assert_array_equal(rows[:, 0], [1, NAN, 0, 1])
    np.testing.assert_array_equal(schema.rows(column[2:])[:, 0], [0, 1])


def test_new_rows_of_categories_and_dates():
    stamps = pd.date_range("2024-01-01", periods=2, tz="Europe/Paris")
    table = pd.DataFrame({"town": ["Oslo", "Bern"], "at": stamps, "n": pd.Categorical([7, 5])})
    rows, schema = described(table, "x", **ALL)
    new = table.assign(town=["Rome", "Oslo"], at=stamps.tz_convert("Asia/Tokyo"), n=[5.0, 6.0])
    np.testing.assert_array_equal(schema.rows(new), np.c_[[2, 1], rows[:, 1], [0, 2]])
    np.testing.assert_array_equal(schema.rows(table.to_numpy()), rows)
    with pytest.raises(TypeError, match=r"'date' in row 0, column 'at'.*'date with a time zone'"):
        schema.rows(table.assign(at=stamps.tz_localize(None)))
    with pytest.raises(TypeError, match=r"'number' in row 0, column 'town'.*'text'"):
        schema.rows(table.assign(town=[0, 1]))
    with pytest.raises(TypeError, match="traced"):
        jax.jit(schema.rows)(rows)


def test_categories_of_numbers_are_their_numbers_by_default():
    np.testing.assert_array_equal(as_floats(pd.Series([20, 10], dtype="category"), "x"), [20, 10])


def test_names_that_are_not_text():
    numbered = pd.DataFrame(X)
    np.testing.assert_array_equal(described(numbered, "x")[1].rows(numbered[[2, 0, 1]]), X)
    np.testing.assert_array_equal(
        described(numbered, "x")[1].rows(numbered[[2, 0, 1]].rename(columns=str)), X
    )
    np.testing.assert_array_equal(described(pd.DataFrame(ABC), "x")[1].rows(numbered), X)
    with pytest.raises(ValueError, match=r"lacks the column\(s\) '3'"):
        described(pd.DataFrame(X, columns=[1, 2, 3]), "x")[1].rows(numbered)
    nested = pd.DataFrame(X, columns=pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]))
    np.testing.assert_array_equal(described(nested, "x")[1].rows(nested.iloc[:, ::-1]), X)


@pytest.mark.parametrize(
    "named", [lambda names: pd.DataFrame(X, columns=names), lambda names: pa.table([*X.T], names)]
)
def test_repeated_names_match_only_in_the_same_order(named):
    rows, schema = described(named(list("aab")), "x")
    np.testing.assert_array_equal([rows, schema.rows(named(list("aab")))], [X, X])
    with pytest.raises(ValueError, match="Several columns are named 'a'"):
        schema.rows(named(list("baa")))
    np.testing.assert_array_equal(Schema.numeric(1, ("b",)).rows(named(list("aab"))), X[:, 2:])


def test_one_row_of_a_frame_is_not_taken_for_a_column():
    table = pd.DataFrame(ABC)
    with pytest.raises(ValueError, match=r"fitted on 3.*iloc\[\[i\]\]"):
        described(table, "x")[1].rows(table.iloc[0])


def test_the_precision_is_that_in_which_each_column_came():
    table = pd.DataFrame(ABC).astype({"a": "float32", "b": "int64"})
    for same in (table, pl.from_pandas(table), pa.table(table), table.astype({"a": "Float32"})):
        assert described(same, "x")[1].eps.tolist() == [2**-23, 2**-52, 2**-52]
    assert described(jnp.asarray(X, jnp.bfloat16), "x")[1].eps.tolist() == [2**-7] * 3
    assert described(X.astype(np.float16), "x")[1].precisions == ("float16",) * 3


def test_a_schema_is_a_value_that_can_be_stored(tmp_path):
    schema = described(pd.DataFrame(MIXED).assign(n=pd.Categorical([3, 1, 3])), "x", **ALL)[1]
    ukpjax.save(tmp_path / "schema.ukp", schema)
    assert (
        len({schema, ukpjax.load(tmp_path / "schema.ukp"), pickle.loads(pickle.dumps(schema))}) == 1
    )
