import gzip
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest

from ukpjax._readers.columns import feature_columns, find_columns
from ukpjax._readers.tables import Table

VALUES = [[0.5, 1200.25, -3], [1.5, 7.0, 4], [2.25, 8.5, 4]]
BODY = "0.5,1200.25,-3\n1.5,7.0,4\n2.25,8.5,4\n"
CLEAN = "a,b,c\n" + BODY
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def prefixed(cells, text=CLEAN):
    return "".join(f"{c},{line}\n" for c, line in zip(cells, text.splitlines(), strict=True))


@pytest.fixture
def read(tmp_path):
    """A text's feature names, their values, and the notes that reading it gave."""

    def read(text, name="t.csv", **dialect):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always")
            table = Table(tmp_path / name, **dialect)
            columns = feature_columns(table)
            values = table.read(columns).to_numpy().tolist()
        return [table.names[i] for i in columns], values, " ".join(str(n.message) for n in notes)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        GERMAN,
        GERMAN.replace("1200", "1.200"),
        GERMAN.replace("1200", "1\u202f200"),
        CLEAN.replace("1200.25", '"1,200.25"'),
        CLEAN.replace("-3", "−3e0"),
        CLEAN.replace("1200", "１２００"),
        '"a" "b" "c"\n"0.5" "1,200.25" "-3"\n"1.5" "7" "4"\n"2.25" "8.5" "4"',
        'a,b,c\n"0,5","1200,25",-3\n"1,5",7,4\n"2,25","8,5",4',
        GERMAN.replace(";", " "),
        GERMAN.replace(";", "   "),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " | "),
        CLEAN.replace(",", ", "),
        "# " + CLEAN.replace(",", "   "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("\n", ",,\n"),
        "a,b,c\n" + BODY.replace("\n", ",\n"),
        "a,b,c,\n" + BODY,
        prefixed([""] * 4),
    ],
)
def test_ways_of_saving_read_like_the_clean_table(read, text):
    assert read(text) == (["a", "b", "c"], VALUES, "")


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("Results\n" + CLEAN, "skipped line 1"),
        ("Results 2024,,\n,,\n" + CLEAN, "skipped line 1"),
        ("Results, second run\nRows,3\n" + CLEAN, "skipped line 2"),
        ("a,,b,c\n0.5,,1200.25,-3\n1.5,,7,4\n2.25,,8.5,4", "column 2 of the file, which is empty"),
        ("sep=;\n" + GERMAN, "skipped line 1"),
        ("Results, final, checked\n" + GERMAN, "skipped line 1"),
        (CLEAN + "\nSource: the lab,,\n", "skipped line 6"),
        (prefixed(["", 0, 1, 2]), "column 1 (unnamed)"),
        (prefixed(["Unnamed: 0", 0, 4, 9]), "'Unnamed: 0', which looks like an id"),
        (prefixed(["patientID", 71, 15, 15]), "'patientID', which looks like an id"),
        (prefixed(["who", "ann", '"b, jr"', "7"]), "'who', which holds text"),
        (prefixed(["day", "2024-01-01", "02.01.2024", "03.01.2024"]), "'day', which holds text"),
        ("a,b,c\n" + prefixed([1, 2, 3], BODY), "column 1 (unnamed)"),
        ("a,b,c\n" + prefixed([0, 1, 2], BODY), "column 1 (unnamed)"),
        ("a,b,c\n" + prefixed("xyz", BODY), "one name short, so 'a' is taken for column 2"),
    ],
)
def test_what_is_left_out_is_noted(read, text, note):
    names, values, notes = read(text)
    assert (names, values) == (["a", "b", "c"], VALUES)
    assert note in notes


@pytest.mark.parametrize(
    "text",
    [BODY, "\ufeff" + BODY, "Results\n" + BODY, GERMAN[6:], prefixed("xyz", BODY)],
)
def test_without_a_header_the_first_row_is_data(read, text):
    assert read(text)[1] == VALUES


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("a b\n1,5 2,5\n", [1.5, 2.5]),
        ("Title\na b c\n1,5 -2,5 3\n", [1.5, -2.5, 3]),
        ("Results, final\na b c\n1,5 2,5 3,5\n", [1.5, 2.5, 3.5]),
        ("Title\n a \n 1.5 \n", [1.5]),
        ("1,5 2,5 3,5\n", [1.5, 2.5, 3.5]),
        ("who a b\nann 1,5 2,5\n", [1.5, 2.5]),
        ("a,b\n1 200,3 400\n", [1200, 3400]),
        ("a,tokens\n1,2 3 4 5\n", [1]),
        ("2024-01-01 12:00,1,5\n", [1, 5]),
    ],
)
def test_one_row_shows_whether_commas_or_spaces_cut_it(read, text, values):
    assert read(text)[1] == [values]


def test_levels_that_differ_only_in_spelling_are_one_unless_declared(tmp_path):
    (path := tmp_path / "t.csv").write_text(prefixed(["k", "Cafe\u0301", "Café", "CAFÉ"]), "utf-8")
    with pytest.warns(UserWarning, match="read 'CAFÉ' as 'Café'. --categories k keeps"):
        assert Table(path).read([0])["k"].tolist() == ["Café"] * 3
    assert Table(path, categories=[0]).read([0])["k"].tolist() == ["Café", "Café", "CAFÉ"]
    path.write_text(prefixed(["k", "AA", "Aa", "aa"]))
    assert Table(path).read([0])["k"].nunique() == 3


def test_the_sum_of_one_column_is_no_row_with_gaps(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN + BODY * 3 + ",4863,\n")
    with pytest.raises(ValueError, match="line 14 sums the rows above it"):
        Table(tmp_path / "t.csv").read([0, 1, 2], gaps=True)


def test_subjects_that_never_repeat_are_ids(read):
    text = prefixed(["subject", *range(40, 4, -3)], CLEAN + BODY * 3)
    assert read(text)[:2] == (["a", "b", "c"], VALUES * 4)


def test_numbers_under_the_heading_of_a_date_are_noted(tmp_path):
    (tmp_path / "t.csv").write_text(prefixed(["Start date", 45359, 45422, 44998]))
    with pytest.warns(UserWarning, match="took column 'Start date' for plain numbers"):
        assert feature_columns(Table(tmp_path / "t.csv"), text=True) == [0, 1, 2, 3]


def test_a_gap_in_a_single_column_is_noted(read):
    assert "may be missing values" in read("x\n1.5\n\n2.5\n")[2]


def test_numbers_as_names(read):
    floats = BODY.replace("4\n", "4.0\n")
    assert read("0,1,2\n" + floats)[:2] == (["0", "1", "2"], VALUES)
    assert read(",0,1,2\n" + prefixed([0, 1, 2], BODY))[:2] == (["0", "1", "2"], VALUES)
    assert read("Title\n,0\n0,2\n1,5\n")[:2] == (["0"], [[2], [5]])
    assert read("0,1,target\n" + BODY)[:2] == (["0", "1", "target"], VALUES)
    assert read("a,2020,Na\n" + BODY, header_line=1)[:2] == (["a", "2020", "Na"], VALUES)
    assert read("0,1,2\n" + floats, header_line=0)[1] == [[0, 1, 2], *VALUES]


def test_row_numbers_are_left_out_under_any_name_and_other_unique_integers_noted(read):
    order = np.random.default_rng(0).permutation(30)
    names, _, notes = read("sample,price\n" + "".join(f"{100 + i:e},{i * i}\n" for i in order))
    assert names == ["price"]
    assert "left out column 'sample'" in notes
    assert "used column 'price'" in notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no data rows"),
        ("a,b,c\n", "no data rows"),
        ("a:b\n1:2\n", "no column holds plain numbers"),
        (CLEAN.replace("7.0", ""), "line 3, column 'b': '' is missing"),
        ("\n" + CLEAN.replace("0.5", "NA"), "line 3, column 'a': 'NA' is missing"),
        (BODY.replace("0.5,1200.25", ","), "line 1, column '2': '' is missing"),
        (CLEAN.replace("0.5", "o.5"), "line 2, column 'a': 'o.5' is not a finite"),
        (CLEAN.replace("7.0", "7_0"), "line 3, column 'b'"),
        (CLEAN.replace("7.0", "1e999"), "line 3, column 'b'"),
        (CLEAN.replace("c\n", "c\nkg,m,\n"), "line 2, column 'a'"),
        (CLEAN.replace("c\n", "c\nkg,m,s\n"), "lines 1 and 2 both"),
        (CLEAN.replace("1.5", "# 1.5"), "line 3, column 'a'"),
        (CLEAN + CLEAN + BODY, "line 5, column 'a'"),
        (CLEAN.replace("7.0,", ""), "line 3 has 2 cells"),
        (CLEAN.replace("1.5,7.0,4", "1.5;7.0;4"), "line 3 has 1 cells"),
        ('a,b\n"two\nlines",1\nc,2\nd,\n', "line 5, column 'b'"),
        (CLEAN.replace("1200", "1,200"), "line 2 has 4 cells"),
        (CLEAN.replace(".", ","), "header on line 1 has 3 cells"),
        (BODY.replace("0.5", "o.5"), r"line 1, \['o.5'.* could be the header or data"),
        ("2019,2020,2021\n" + BODY.replace("4\n", "4.5\n"), "--header-line 1 or --no-header"),
        ("0,1,2\n" + BODY, "--header-line 1 or --no-header"),
        (
            "a,b,c\n" + prefixed(["1958-03", "1958-04", "1958-05"], BODY),
            "3 cells, but the rows have 4",
        ),
        (
            "a,b,c\n" + prefixed(["Mar 58", "Apr 58", "May 58"], BODY),
            "3 cells, but the rows have 4",
        ),
        ("day,b\n2020-01,#DIV/0!\n2020-02,1\n2020-03,2", "line 2, column 'b': '#DIV/0!' is not"),
        ("day,b\n2020-01,oops\n2020-02,1\n2020-03,2", "If the second is data, 'oops' is no number"),
        ("x\n1,5\n2,25\n", "one column with decimal commas"),
        ("a;b\n1.234;5\n2.500;6\n", "'1.234' on line 2 could hold decimals or thousands"),
        ('a,b\n"1,234",5\n7,6\n', "'1,234' on line 2 could hold decimals or thousands"),
        (GERMAN.replace("8,5", "8.5"), "'8.5' on line 4 has a decimal point"),
        ("a,b\n5%,1\n7%,2\n", "column 'a' holds numbers with units"),
        ("a,b\n5-,1\n7.5-,2\n3,3", "column 'a' holds numbers with units or marks"),
        (CLEAN + BODY * 3 + "17,4863,20\n", "line 14 sums the rows above it"),
        (prefixed(["who", "x", "y", "Total"]), "line 4 is a summary"),
        (prefixed(["who", "Total", "x", "y"]), "line 2 is a summary"),
        (prefixed(["who", "x", "x Total", "y"]), "line 3 is a summary"),
        (prefixed(["who", *"x" * 10, "Mean", "SD"], CLEAN + BODY * 3), "line 12 is a summary"),
        (prefixed(["", *"x" * 7, "mean", "std", *"abc"], CLEAN + BODY * 3), "line 9 is a summary"),
        ("ä,b\n1,2\n".encode("cp1252"), "pass --encoding"),
    ],
)
def test_doubt_is_refused_with_its_cause(read, text, message):
    with pytest.raises(ValueError, match=message) as refusal:
        read(text)
    assert str(refusal.value).count("t.csv") == 1


def test_options_settle_doubt(read):
    assert read("a;b\n1.234;5\n", decimal=",")[1] == [[1234, 5]]
    assert read("a;b\n1.234;5\n", decimal=".")[1] == [[1.234, 5]]
    assert read("x\n1,5\n2,25\n", delimiter=";")[1] == [[1.5], [2.25]]
    assert read(CLEAN.encode("utf-16"), encoding="utf-16")[1] == VALUES


def test_rows_below_the_sample_are_held_to_the_same_rules(read):
    long = "a;b\n" + "1;2\n" * 1000
    with pytest.raises(ValueError, match="line 1002, column 'b': '1,234' needs --decimal"):
        read(long + "1;1,234\n")
    with pytest.raises(ValueError, match="line 1002 has 3 cells"):
        read(long + "1;2;3\n")


def test_floats_survive_exactly_over_several_batches(read, monkeypatch):
    monkeypatch.setattr("ukpjax._readers.tables._BATCH_CHARACTERS", 2000)
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(400, 4)) * 10.0 ** rng.integers(-30, 30, size=(400, 4))).tolist()
    text = "".join(";".join(map(repr, row)) + "\n" for row in values)
    packed = gzip.compress(text.replace(".", ",").encode())
    assert read(text)[1] == read(packed, "t.csv.gz")[1] == values
    with pytest.raises(ValueError, match=r"t\.csv\.gz"):
        read(packed[:-20], "t.csv.gz")


def test_columns_are_found_by_name(tmp_path):
    (tmp_path / "t.csv").write_text('Cafe\u0301,"net\nmass",x,x\n1.5,2,3,4\n', encoding="utf-8")
    table = Table(tmp_path / "t.csv")
    assert find_columns(table, ["café", "net mass"]) == [0, 1]
    with pytest.raises(ValueError, match="2 columns are named 'x'"):
        find_columns(table, ["x"])
    with pytest.raises(ValueError, match=r"closest names are \['net mass'"):
        find_columns(table, ["mass"])


def test_a_category_named_like_a_summary_is_data(read):
    assert read(prefixed(["pooling", "mean", "max", "mean"]))[1] == VALUES


@pytest.mark.parametrize(
    ("name", "start", "used"),
    [
        *[(name, 1995, True) for name in ("year", "Jahr", "model_year")],
        *[(name, 1, True) for name in ("t", "x", "Age", "time (s)", "days")],
        *[(name, 1, False) for name in ("no", "sample", "stage", "day_id")],
        ("id", 1995, False),
    ],
)
def test_a_quantity_that_counts_up_is_no_id(read, name, start, used):
    names, _, notes = read(f"{name},v\n" + "".join(f"{start + i},0.5\n" for i in range(8)))
    assert names == ([name, "v"] if used else ["v"])
    assert f"{'used' if used else 'left out'} column {name!r}" in notes


def test_a_frame_has_numbers_and_text(tmp_path):
    (tmp_path / "t.csv").write_text(prefixed(["who", "ann", "007", "bo"]))
    frame = Table(tmp_path / "t.csv").read([3, 0, 1])
    expected = {"c": [-3.0, 4.0, 4.0], "who": ["ann", "007", "bo"], "a": [0.5, 1.5, 2.25]}
    pd.testing.assert_frame_equal(frame, pd.DataFrame(expected).astype({"who": "category"}))


@pytest.mark.parametrize("suffix", ["csv", "csv.gz"])
def test_a_pass_holds_a_fraction_of_the_table(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("ukpjax._readers.tables._BATCH_CHARACTERS", 2**14)
    frame, path = pd.DataFrame(np.full((2**13, 16), 0.5)).add_prefix("c"), tmp_path / f"t.{suffix}"
    frame.to_csv(path, index=False)
    table = Table(path)
    tracemalloc.start()
    total = sum(values.sum() for values in table.scan(list(table.names)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == frame.size / 2
    assert peak < 8 * frame.size / 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1," * 2**15, "line 1: longer than the limit"),
        (CLEAN + "1" * 2**15, "line 5: longer than the limit"),
        (CLEAN + '"a\n",' * 2**14, "line 5: longer than the limit"),
        (CLEAN + '"' + BODY * 2**10, "line 5: .* quote not closed"),
        (CLEAN + BODY * 2**16, "expands past the limit"),
    ],
    ids=["first line", "later line", "many lines in a row", "open quote", "many rows"],
)
def test_text_past_a_limit_is_refused(read, monkeypatch, text, message):
    monkeypatch.setattr("ukpjax._readers.tables._ROW_CHARACTERS", 2**14)
    monkeypatch.setattr("ukpjax._readers._EXPANDED_BYTES", 2**20)
    with pytest.raises(ValueError, match=rf"t\.csv\.gz: .*{message}"):
        read(gzip.compress(text.encode()), "t.csv.gz")


def test_a_row_of_too_many_cells_is_refused(read):
    with pytest.raises(ValueError, match="line 5 is past the limit of 1,000,000 cells"):
        read(CLEAN + "1," * 10**6)


def test_short_rows_of_a_wide_table_come_in_small_batches(tmp_path):
    (tmp_path / "t.csv").write_text(("0.5," * 999 + "1\n") * 300 + "1\n" * 3000)
    batches = Table(tmp_path / "t.csv").frames({0: "number"}, gaps=False)
    sizes, faults = np.transpose([(cells.size, len(faults)) for _, cells, faults in batches])
    assert (max(sizes) < 2**19, sum(faults)) == (True, 3000)


def test_a_wide_table_is_read_and_searched_by_name(tmp_path):
    values = np.random.default_rng(0).normal(size=(3, 10_000))
    pd.DataFrame(values).add_prefix("c").to_csv(tmp_path / "t.csv", index=False)
    table = Table(tmp_path / "t.csv")
    columns = find_columns(table, [f"C{i}" for i in reversed(range(10_000))])
    np.testing.assert_array_equal(table.read(columns), values[:, ::-1])
