import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file

import ukpjax
from tests import oracles
from ukpjax import kernels

A, B, C = np.random.default_rng(0).normal(size=(3, 96, 3))
SMALL = "--size 64 --rank 32 --lam 0.1"


@pytest.fixture(autouse=True)
def files(ukp):
    np.save("a.npy", A)
    np.save("b.npy", B)
    np.savez("both.npz", b=B, c=C)


def test_every_format_gives_the_distances_of_the_api(ukp):
    save_file({"layer10": C, "layer2": B}, "s.safetensors")
    np.savetxt("t.tsv", np.c_[np.arange(96), C], delimiter="\t", header="id\tx\ty\tz", comments="")
    result = ukp("compare a.npy both.npz s.safetensors t.tsv --json")
    found = json.loads(result.out)
    assert found["names"] == ["a", "both:b", "both:c", "s:layer2", "s:layer10", "t"]
    np.testing.assert_array_equal(found["distances"], ukpjax.pairwise([A, B, C, B, C, C]))
    assert (found["settings"]["lam"], found["settings"]["normalize"]) == (0.01, "robust")
    assert "note: t.tsv: left out column 'id'" in result.err


def test_workbooks_and_parquet_give_the_distances_of_the_api(ukp):
    pd.DataFrame(B).to_excel("b.xlsx", sheet_name="rows", index=False)
    pd.DataFrame(C).add_prefix("c").to_parquet("c.parquet")
    found = json.loads(ukp("compare a.npy b.xlsx c.parquet --sheet rows --json").out)
    np.testing.assert_allclose(found["distances"], ukpjax.pairwise([A, B, C]), rtol=1e-6)


@pytest.mark.parametrize("other", ["a.npy", "both.npz", "t.csv"])
def test_row_counts_are_compared_before_any_array_is_read(ukp, monkeypatch, other):
    np.savez_compressed("long.npz", x=np.zeros((1000, 3)))
    np.savetxt("t.csv", A, delimiter=",")
    monkeypatch.setattr("ukpjax._readers.arrays._spans", lambda _: pytest.fail("rows were read"))
    assert "long.npz:x has shape (1000, 3) but" in ukp(f"compare long.npz {other}", status=1).err


def test_a_missing_parquet_library_is_named(ukp, monkeypatch):
    Path("t.parquet").touch()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "ukpjax[parquet]" in ukp("compare a.npy t.parquet", status=1).err


def test_options_reach_the_api_and_the_table(ukp):
    options = "--kernel laplace --lengthscale 3 --lam 0.1 --no-normalize"
    printed = ukp(f"compare a.npy both.npz --array c {options}").out
    expected = ukpjax.pairwise([A, C], kernel=kernels.Laplace(3.0), lam=0.1, normalize=False)
    assert printed.splitlines()[1].split() == ["1", "a", "0", f"{expected[0, 1]:.4g}"]


def test_a_tolerance_or_a_method_reaches_the_api_and_the_settings(ukp, monkeypatch):
    exact, asked, pairwise = json.loads(ukp("compare a.npy b.npy --json").out), {}, ukpjax.pairwise
    monkeypatch.setattr(ukpjax, "pairwise", lambda x, **k: asked.update(k) or pairwise(x, **k))
    found = json.loads(ukp("compare a.npy b.npy --tol 0.01 --json").out)
    assert asked["tol"] == 0.01
    assert list(exact["settings"]) == ["kernel", "lam", "normalize", "rank", "rows"]
    assert (found.keys(), found["settings"]) == (exact.keys(), exact["settings"] | {"tol": 0.01})
    assert found["distances"][0][1] == pytest.approx(oracles.distance(A, B), rel=0.01)
    found = json.loads(ukp("compare a.npy b.npy --method cholesky --json").out)
    assert asked["method"] == found["settings"]["method"] == "cholesky"


@pytest.mark.parametrize("drawing", ["heatmap", "dendrogram", "map"])
def test_names_stay_text_in_what_is_written(ukp, drawing):
    os.rename("a.npy", "=1+1.npy")
    os.rename("b.npy", "_$x^$.npy")
    out = ukp(f"compare =1+1.npy _$x^$.npy --json -o d.csv --figure d.png --draw {drawing}").out
    header, first, _ = csv.reader(Path("d.csv").read_text().splitlines())
    assert header == ["", "'=1+1", "_$x^$"]
    assert first == ["'=1+1", *map(repr, json.loads(out)["distances"][0])]
    assert Path("d.png").read_bytes().startswith(b"\x89PNG")


def test_intervals_are_those_of_the_api(ukp):
    line = "compare a.npy b.npy --relative --normalize median --lam 0.1"
    expected = ukpjax.intervals([A, B], relative=True, normalize="median", lam=0.1, level=0.9)
    found = json.loads(ukp(f"{line} --level 0.9 --json").out)
    np.testing.assert_array_equal(found["distances"], expected.value)
    np.testing.assert_array_equal(
        [found["intervals"][k] for k in ("low", "high")], expected.interval
    )
    printed = ukp(f"{line} --intervals").out
    assert "95% intervals" in printed and "(not sound)\n- 96 rows are too few" in printed


def test_a_collapsed_estimate_is_noted(ukp):
    assert "note:" in ukp("compare a.npy b.npy --lengthscale 1e-4").err


def test_fingerprints_are_those_of_the_api(ukp):
    ukp(f"fingerprint a.npy {SMALL} --seed 3")
    ukp(f"fingerprint both.npz --array c {SMALL} --seed 3")
    found = json.loads(ukp("compare a.fingerprint both.c.fingerprint --json").out)
    prints = [ukpjax.fingerprint(x, size=64, rank=32, lam=0.1, key=3) for x in (A, C)]
    np.testing.assert_array_equal(found["distances"], ukpjax.pairwise(prints))
    np.testing.assert_array_equal(found["errors"], ukpjax.fingerprint_error(prints))
    assert found["settings"]["lam"] == 0.1
    refusal = ukp("compare a.fingerprint both.c.fingerprint --intervals", status=1).err
    assert "keep no rows, which --intervals needs" in refusal

    ukpjax.save("model.ukp", dict(zip(["h.0", "h.1"], prints, strict=True)))
    found = json.loads(ukp("compare model.ukp a.fingerprint --relative --json").out)
    assert found["names"] == ["model:h.0", "model:h.1", "a"] and found["settings"]["relative"]
    assert found["distances"][1][2] == ukpjax.distance(*prints, relative=True)
    assert "model:h.1 is the only" in ukp("compare model.ukp --array h.1", status=1).err

    ukp(f"fingerprint b.npy {SMALL} -o other.safetensors")
    Path("cut.fingerprint").write_bytes(Path("a.fingerprint").read_bytes()[:-9])
    for more, message in [
        ("other.safetensors", "1 is other.safetensors"),
        ("both.c.fingerprint --lam 0.5", "lam"),
        ("both.c.fingerprint --rank 8", "rank"),
        ("both.c.fingerprint --tol 0.01", "which --tol needs"),
        ("b.npy", "only with each other"),
        ("cut.fingerprint", "cut.fingerprint"),
    ]:
        assert message in ukp(f"compare a.fingerprint {more}", status=1).err


@pytest.mark.parametrize(
    "suffix", ["npy", "npz", "safetensors", "csv", "csv.gz", "pt", "xlsx", "xls", "parquet", "bin"]
)
@pytest.mark.parametrize("content", [b"", b"\x93NUMPY\xff\xfe garbage"])
@pytest.mark.parametrize("command", ["compare a.npy", "fingerprint"])
def test_a_damaged_file_is_named(ukp, command, suffix, content):
    Path(f"broken.{suffix}").write_bytes(content)
    assert f"broken.{suffix}" in ukp(f"{command} broken.{suffix}", status=1).err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare a.npy", "at least two"),
        ("compare a.npy nowhere.npy", "nowhere.npy does not exist"),
        ("compare a.npy .", "is not a file"),
        ("compare a.npy turned.npy", "turned.npy has (3, 96). Each needs one row"),
        ("compare a.npy holes.npy", "`holes.npy` holds NaN or infinity, first in row 5"),
        ("compare a.npy objects.npy", "pickled"),
        ("compare a.npy both.npz --array z", "none of ['b', 'c']"),
        ("compare a.npy b.npy --kernel linear --lengthscale 2", "no lengthscale"),
        ("compare a.npy b.npy -o absent/d.csv", "folder that exists"),
        ("compare a.npy b.npy --figure d.docx", ".png"),
        ("compare a.npy b.npy -o d.png --figure d.png", "two outputs"),
        ("fingerprint both.npz", "Choose one with --array"),
        ("fingerprint holes.npy", "holes.npy: "),
    ],
)
def test_mistakes_are_named(ukp, line, message):
    np.save("turned.npy", B.T)
    np.save("holes.npy", np.where(np.arange(96)[:, None] == 5, np.nan, B))
    np.save("objects.npy", np.array([{}, {}]))
    assert message in ukp(line, status=1).err


@pytest.mark.parametrize("command", ["compare b.npy a.npy -o", "fingerprint a.npy -o"])
@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_never_overwritten(ukp, command, link):
    link("a.npy", "alias")
    assert "is an input" in ukp(f"{command} alias", status=1).err
    np.testing.assert_array_equal(np.load("a.npy"), A)


@pytest.mark.parametrize(
    "option", ["--lam 0", "--lam nan", "--rank 0", "--tol 1", "--encoding x", "--delimiter ab"]
)
def test_bad_options_are_usage_errors(ukp, option):
    assert option.split()[0] in ukp(f"compare a.npy b.npy {option}", status=2).err


@pytest.mark.parametrize("command", ["compare", "fingerprint", "fit", "predict"])
def test_help_gives_an_example(ukp, command):
    assert f"\n  ukpjax {command} " in ukp(f"{command} --help").out


def test_the_module_runs_without_the_extras(tmp_path):
    for name in ("matplotlib", "pandas", "sklearn", "torch"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    path = os.pathsep.join([str(tmp_path), str(Path(ukpjax.__file__).parents[1])])
    result = subprocess.run(
        [sys.executable, "-m", "ukpjax", "compare", "a.npy", "b.npy", "--figure", "d.png"],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("ukpjax: error: Figures need matplotlib")


def test_tables_are_paired_by_their_ids(ukp):
    order = np.random.default_rng(0).permutation(96)
    a, b = (pd.DataFrame(rows, columns=list("uvw")).rename_axis("id") for rows in (A, B))
    a.to_csv("a.csv")
    b.iloc[order].reset_index().to_csv("b.csv")
    b.rename(index={5: 500}).to_csv("other.csv")
    found = json.loads(ukp("compare a.csv b.csv --json").out)["distances"]
    np.testing.assert_array_equal(found, ukpjax.pairwise([A, B]))
    assert "only one has the label '5'" in ukp("compare a.csv other.csv", status=1).err
    assert "not every file has such ids" in ukp("compare a.csv b.csv a.npy", status=1).err
    ukp("compare a.csv other.csv --drop id")
    for name in "ab":
        ukp(f"fingerprint {name}.csv {SMALL}")
    assert "labels differ" in ukp("compare a.fingerprint b.fingerprint", status=1).err
