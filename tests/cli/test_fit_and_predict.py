import contextlib
import csv
import io
import json
import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import ukpjax
from ukpjax.cli import main

X = np.random.default_rng(0).normal(size=(50, 2))
Y = 1e6 + np.sin(X[:, 0]) + X[:, 1]
ORDER = np.random.default_rng(0).permutation(50)
TEST, TRAIN = np.sort(ORDER[:10]), np.sort(ORDER[10:])


def write(path, header, *columns):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(
            [*([header.split()] if header else []), *zip(*columns, strict=True)]
        )


def numbers(text):
    return np.loadtxt(io.StringIO(text), delimiter=",", skiprows=1, ndmin=2)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """The report of `ukpjax fit` on a table as a German spreadsheet saves it."""
    table = tmp_path_factory.mktemp("fit") / "runs.csv"
    write(table, "id site u y v", range(50), ["north"] * 50, X[:, 0], Y, X[:, 1])
    text = table.read_text().replace(",", ";").replace(".", ",")
    table.write_text(f"Versuche;;;;\n\n{text}", encoding="utf-8-sig", newline="\r\n")
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["fit", str(table), "--target", "y", "--steps", "20", "--json"]) == 0
    return json.loads(out.getvalue())


@pytest.fixture(scope="module")
def model():
    with jax.enable_x64(True):
        return ukpjax.fit(X[TRAIN], Y[TRAIN], key=jax.random.key(0), steps=20)


def test_fit_reports_the_model_of_the_api(fitted, model):
    assert (fitted["features"], fitted["kernel"]) == (["u", "v"], model.formula(["u", "v"]))
    rmse = np.sqrt(np.mean((model.predict(X[TEST]) - Y[TEST]) ** 2))
    assert fitted["held_out"]["y"]["rmse"] == pytest.approx(rmse, abs=1e-8)
    assert fitted["importances"] == pytest.approx(
        dict(zip("uv", model.importances.values(), strict=True))
    )
    assert rmse < Y.std() / 5
    assert not jax.config.jax_enable_x64


def test_predict_matches_columns_by_name(ukp, fitted, model):
    write("new.csv", "V =note u", X[:3, 1], ["=1+1", "007", "-5"], X[:3, 0])
    expected = np.transpose(model.predict(X[:3], return_std=True))
    out = ukp("predict", fitted["model"], "new.csv").out
    assert out.startswith("mean,std\n")
    np.testing.assert_allclose(numbers(out), expected, rtol=1e-12)

    ukp("predict -o out.csv --keep =note", fitted["model"], "new.csv")
    rows = list(csv.reader(Path("out.csv").read_text().splitlines()))
    assert [row[0] for row in rows] == ["'=note", "'=1+1", "007", "-5"]
    assert [",".join(row[1:]) for row in rows] == out.splitlines()


@pytest.mark.parametrize("batch", [1, 2**21])
@pytest.mark.parametrize("fault", ["b,,1", "b,NA,1", "b,x,1", "b,inf,1", "b,1", "b,1,1,1"])
def test_predict_answers_the_rows_that_it_can(ukp, fitted, model, monkeypatch, batch, fault):
    monkeypatch.setattr("ukpjax._readers.tables._BATCH_CHARACTERS", batch)
    bad = [1, *range(8, 16)]  # with the smaller batch, one of them whole
    lines = [fault if i in bad else f"a,{u},{v}" for i, (u, v) in enumerate(X)]
    Path("t.csv").write_text("\n".join(["key,u,v", *lines]))
    error = ukp("predict --keep key -o out.csv", fitted["model"], "t.csv", status=1).err
    _, *rows = csv.reader(Path("out.csv").read_text().splitlines())
    assert [i for i, row in enumerate(rows) if row == ["b", "", ""]] == bad
    assert [int(line) - 2 for line in re.findall(r"t\.csv: line (\d+)", error)] == bad
    assert "9 of the 50 rows" in error
    expected = np.delete(model.predict(X), bad)
    np.testing.assert_allclose([float(row[1]) for row in rows if row[1]], expected, rtol=1e-12)


def test_a_row_that_overflows_gets_no_nan(ukp, fitted):
    Path("t.csv").write_text("u,v\n0.5,1\n1.7e308,1.7e308\n")
    result = ukp("predict", fitted["model"], "t.csv", status=1)
    assert result.out.splitlines()[2:] == [","]
    assert "data row 2 overflows" in result.err


@pytest.mark.parametrize("rows", ["1.5,\n,2.5\n", "1.5,2\n" * 400 + "Total,800\n"], ids=len)
def test_a_prediction_that_fails_keeps_the_earlier_output(ukp, fitted, rows):
    Path("t.csv").write_text("u,v\n" + rows)
    Path("out.csv").write_text("earlier")
    assert "t.csv" in ukp("predict -o out.csv", fitted["model"], "t.csv", status=1).err
    assert Path("out.csv").read_text() == "earlier"


def test_without_a_header_columns_keep_their_places(ukp, model):
    write("plain.csv", None, X[:, 0], Y, X[:, 1])
    assert "Held-out RMSE of 2" in ukp("fit plain.csv --target 2 --steps 20").out
    write("features.csv", None, *X.T)
    for table in ("plain.csv", "features.csv"):
        found = numbers(ukp(f"predict plain.model {table}").out)
        np.testing.assert_allclose(found[:, 0], model.predict(X), rtol=1e-12)
    write("wide.csv", None, *X.T, *X.T)
    assert "4 columns and no header" in ukp("predict plain.model wide.csv", status=1).err


@pytest.mark.parametrize("spelling", ["{!s}", "{:.9g}", "{:.18e}"])
def test_a_column_that_varies_by_one_float32_rounding_is_constant(ukp, spelling):
    level = np.float32(0.1)
    flicker = np.where(np.arange(50) % 9, level, np.nextafter(level, np.float32(1)))
    write("t.csv", "u d y", X[:, 0], map(spelling.format, flicker), np.sin(X[:, 0]))
    notes = ukp("fit t.csv --target y --steps 20").err
    write("new.csv", "u d", X[:, 0], [0.101] * 50)
    found = numbers(ukp("predict t.model new.csv").out)
    np.testing.assert_allclose(found[:, 0], np.sin(X[:, 0]), atol=0.05)
    assert "took column 'd' for constant" in notes


def test_several_targets_get_columns_of_their_own(ukp):
    write("two.csv", "u v y z", *X[TRAIN].T, Y[TRAIN], -X[TRAIN, 1])
    assert "0 held out" in ukp("fit two.csv --target z,y --holdout 0 --steps 20").out
    out = ukp("predict two.model two.csv").out
    assert out.startswith("z_mean,z_std,y_mean,y_std\n")
    np.testing.assert_allclose(numbers(out)[:, ::2], np.c_[-X[:, 1], Y][TRAIN], rtol=0, atol=0.3)


def test_categories_gaps_and_dates_are_features(ukp):
    rng = np.random.default_rng(1)
    site, days = rng.choice(["7", "8", "far"], 60, p=[0.2, 0.2, 0.6]), rng.permutation(60)
    y = 3 * (site == "7") + days / 20
    on = (pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")).strftime("%d/%m/%Y")
    idle = np.where(np.arange(60) % 7, rng.normal(size=60).astype(str), "NA")
    names, targets = [f"name{i}" for i in range(60)], ["", *y[1:]]
    write("t.csv", "who site on idle y", names, site, on, idle, targets)
    result = ukp("fit t.csv --target y --steps 20")
    assert "left out column 'who'" in result.err
    assert "skipped 1 of 60 rows" in result.err
    assert re.search(r"Importances: site \d+%, on \d+%", result.out)

    write("new.csv", "on idle site", ["01/02/2024"] * 3, ["", 0, 0], ["7", "8.0", "9"])
    assert "--date-order" in ukp("predict t.model new.csv", status=1).err
    mean, std = numbers(ukp("predict t.model new.csv --date-order dmy").out).T
    np.testing.assert_allclose(mean[:2], [3 + 31 / 20, 31 / 20], atol=0.2)
    assert std[2] > std[1]


def test_quantities_that_are_read_as_categories_are_noted(ukp):
    write("t.csv", "load y", [f"{i % 8}kg" for i in range(2 * 8)], [1.0] * 16)
    err = ukp("fit t.csv --target y --holdout 0.99", status=1).err
    assert "took 'load' for categories. If '0kg' is a quantity" in err


def test_a_target_of_text_gives_a_classifier(ukp):
    kind = np.where(X[:, 0] > 0, "=up", "down").astype(object)
    kind[TEST[0]] = "rare"
    write("t.csv", "u v kind", *X.T, kind)
    report = json.loads(ukp("fit t.csv --target kind --steps 20 --json").out)
    assert report["classes"] == ["=up", "down", "rare"]
    assert report["rows"] == {"train": 41, "held_out": 9}

    found = pd.read_csv(io.StringIO(ukp("predict t.model t.csv").out))
    assert list(found) == ["class", "p_=up", "p_down", "p_rare"]
    np.testing.assert_allclose(found.iloc[:, 1:].sum(axis=1), 1)
    assert (found["class"].str.lstrip("'") == kind).mean() > 0.85
    loss = -np.mean([np.log(found[f"p_{kind[i]}"][i]) for i in TEST[1:]])
    assert report["held_out"]["kind"]["log_loss"] == pytest.approx(loss)

    for names, option in [
        (("AS", "EU", "NA"), ""),
        (("Asia", "EMEA", "NA"), ""),
        (("alt", "both", "null"), "--categories kind"),
    ]:
        write("r.csv", "u v kind", *X.T, np.array(names)[np.unique(kind, return_inverse=True)[1]])
        ukp(f"fit r.csv --target kind --steps 20 {option}")
        assert ukpjax.load("r.model").classes == names
    assert "If that is a class" in ukp("fit r.csv --target kind --steps 20").err

    write("codes.csv", "u v kind", *X.T, np.unique(kind, return_inverse=True)[1])
    out = ukp("fit codes.csv --target kind --categories kind --steps 20").out
    assert f"log-loss {loss:.3g}." in out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit t.csv --target w", "no column 'w'"),
        ("fit t.csv --target y --features u,y", "names a target"),
        ("fit t.csv --target y -o t.csv", "is an input"),
        ("fit stray.csv --target y", "line 3, column 'u': '1.5x' is not a finite number"),
        ("fit t.csv --target y --drop u --drop v", "no feature column"),
        ("fit kinds.csv --target species,u", "'species' holds classes, so it must be the only"),
        ("fit kinds.csv --target on", "'on' holds dates"),
        ("fit kinds.csv --target price", "'price' holds numbers with units, such as '$3'"),
        ("fit kinds.csv --target blank --features u", "no row has a value of the target"),
        ("fit kinds.csv --target u --features on", "--date-order"),
        ("fit kinds.csv --target u --drop price", "no feature column is left"),
        ("fit kinds.csv --target site --features u", "only one class"),
        ("fit names.csv --target who", "'who' has 30 classes in 30 rows"),
        ("fit one.csv --target y", "one.csv: "),
        ("fit twins.csv --target y", "2 columns are named 'u'"),
        ("predict MODEL t.csv", "line 3, column 'v': '' is missing"),
        ("predict MODEL one.csv", "no column 'v'"),
        ("predict MODEL t.csv -o MODEL", "is an input"),
        ("predict t.csv t.csv", "t.csv"),
        ("predict cut.model t.csv", "cut.model"),
        ("predict kernel.model t.csv", "`ukpjax fit` did not save it"),
        ("compare MODEL MODEL", "not a fingerprint"),
    ],
)
def test_mistakes_are_named(ukp, fitted, line, message):
    Path("t.csv").write_text("u,v,y\n0.5,1,2\n1.5,,3\n")
    Path("stray.csv").write_text("u,y\n0.5,2\n1.5x,3\n2.5,4\n")
    Path("kinds.csv").write_text(
        "u,species,on,price,blank,site\n0.5,setosa,1/2/2024,$3,,a\n1.5,virginica,2/2/2024,$4,,a\n"
    )
    write("names.csv", "u who", X[:30, 0], [f"name{i}" for i in range(30)])
    Path("one.csv").write_text("u,y\n0.5,2\n")
    Path("twins.csv").write_text("u,u,y\n0.5,1,2\n")
    Path("MODEL").write_bytes(Path(fitted["model"]).read_bytes())
    Path("cut.model").write_bytes(Path("MODEL").read_bytes()[:-9])
    ukpjax.save("kernel.model", ukpjax.kernels.Gaussian())
    assert message in ukp(line, status=1).err
