import dataclasses
import json
import sys
import types
from pathlib import Path
from typing import Literal

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

from experiments import Count, Output, Positive
from experiments.__main__ import main
from experiments.config import ConfigError, load_job
from experiments.shared import datasets

FOLDER = Path(__file__).parents[2] / "configs"
CONFIGS = sorted(FOLDER.rglob("*.toml"))


@dataclasses.dataclass(frozen=True)
class Inner:
    width: Count
    depth: Count = 1


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    inner: Inner
    lams: tuple[Positive, ...] = (1.0,)
    kind: Literal["a", "b"] = "a"
    folder: str | None = None

    def __post_init__(self):
        if self.inner.depth > self.inner.width:
            raise ValueError("inner.depth must be at most inner.width")


@pytest.fixture
def calls():
    return []


@pytest.fixture
def write(tmp_path, monkeypatch, calls):
    """Install a toy experiment, also as a benchmark, and give a function that writes its config."""

    def run(config, out):
        if config.folder:
            datasets.uci("yacht", config.folder)
        value = out.cached("work", lambda: calls.append(1) or config.inner.width, uses=["inner"])
        return {"value": value, "array": jnp.arange(2), "undefined": np.float32("nan")}

    for name in ("experiments.toy", "experiments.bench.toy"):
        module = types.ModuleType(name)
        module.Config, module.run, module.__spec__ = Config, run, datasets.__spec__
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")

    def write(text="", name="toy", experiment="toy", inner="{ width = 4 }", seed="3"):
        path = tmp_path / "configs" / f"{name}.toml"
        path.parent.mkdir(parents=True, exist_ok=True)
        head = f'experiment = "{experiment}"\nseed = {seed}\ninner = {inner}\n'
        path.write_text(head + text, encoding="utf-8")
        return str(path)

    return write


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_config_is_valid_and_has_a_smaller_size(path):
    assert load_job(path).config != load_job(path, quick=True).config


def test_a_subject_may_be_left_out_of_a_path_and_of_a_name(tmp_path):
    paths = [path for path in CONFIGS if path.parent.name in ("compare", "learn")]
    assert FOLDER / "learn" / "chaos.toml" in paths
    for path in paths:
        job = load_job(path)
        assert job.name == path.stem and load_job(FOLDER / path.name) == job
        own = tmp_path / path.name
        text = path.read_text(encoding="utf-8")
        own.write_text(text.replace(job.experiment, job.experiment.split(".")[1]), encoding="utf-8")
        assert load_job(own).module is job.module


def test_a_config_at_the_path_given_comes_before_one_in_a_subject(write):
    write(name="learn/toy", seed="1")
    assert load_job(Path("configs/toy.toml")).config.seed == 1
    assert load_job(Path(write(seed="2"))).config.seed == 2
    with pytest.raises(ConfigError, match=r"^configs/absent\.toml: .*No such file"):
        load_job(Path("configs/absent.toml"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text": "lamz = [1.0]"}, "unknown key lamz; did you mean lams"),
        ({"text": "lams = [1, -2]"}, r"lams\[1\] must be positive; got -2"),
        ({"text": "lams = [nan]"}, r"lams\[0\] must be a finite number"),
        ({"text": "lams = []"}, "lams must be a non-empty list"),
        ({"text": "lams = 1.0"}, "lams must be a non-empty list"),
        ({"text": "kind = 'c'"}, "kind must be one of 'a', 'b'"),
        ({"text": "folder = 3"}, "folder must be a string"),
        ({"text": "[quick]\ninner = { width = 0 }"}, "quick.inner.width must be at least 1"),
        ({"text": "quick = true"}, "table of overrides"),
        ({"text": "lams = [1"}, "toy.toml: Unclosed array"),
        ({"inner": "{ depth = 1 }"}, "missing key inner.width"),
        ({"inner": "{ width = true }"}, "inner.width must be an integer"),
        ({"inner": "{ width = 2.0 }"}, "inner.width must be an integer"),
        ({"inner": "{ width = 1, depth = 2 }"}, "inner.depth must be at most"),
        ({"seed": "-1"}, "seed must be from 0"),
        ({"experiment": "absent"}, "experiment must name a module"),
        ({"experiment": "learn.systems"}, "experiment must name a module"),
        ({"experiment": "shared.datasets"}, "experiment must name a module"),
    ],
)
def test_a_bad_config_is_refused_by_key(write, change, message):
    with pytest.raises(ConfigError, match=message):
        load_job(Path(write(**change)))


def test_a_run_records_its_resolved_config_environment_and_results(write):
    assert main([write("lams = [2]\n[quick]\ninner = { depth = 2 }"), "--quick"]) == 0
    assert read("runs/toy-quick/config.json") == {
        "seed": 3,
        "inner": {"width": 4, "depth": 2},
        "lams": [2.0],
        "kind": "a",
        "folder": None,
    }
    assert read("runs/toy-quick/results.json") == {"value": 4, "array": [0, 1], "undefined": None}
    record = read("runs/toy-quick/run.json")
    assert record["seed"] == 3 and record["versions"]["numpy"] == np.__version__
    assert record["device"]["count"] >= 1


def test_no_work_starts_if_any_config_is_bad(write, capsys):
    assert main([write(), write("typo = 1", name="second")]) == 2
    assert "second.toml: unknown key typo" in capsys.readouterr().err
    assert not Path("runs").exists()


def test_work_is_reused_until_a_setting_it_uses_changes(write, calls):
    for change, options, total in [
        ({}, [], 1),
        ({}, [], 1),
        ({"text": "kind = 'b'"}, [], 1),
        ({}, ["--fresh"], 2),
        ({"inner": "{ width = 5 }"}, [], 3),
    ]:
        main([write(**change), *options])
        assert len(calls) == total
    assert read("runs/toy/results.json")["value"] == 5


def test_a_benchmark_reuses_nothing(write, calls):
    path = write(name="bench/toy", experiment="bench.toy")
    assert main([path]) == main([path]) == 0
    assert len(calls) == 2 and Path("runs/bench/toy/results.json").exists()


def test_missing_data_is_named_and_leaves_no_stale_results(write, capsys):
    main([write()])
    assert main([write("folder = 'nowhere'")]) == 1
    assert "yacht.csv.gz not found" in capsys.readouterr().err
    assert not Path("runs/toy/results.json").exists()


def test_kept_work_comes_back_the_same_and_by_default_depends_on_every_setting(tmp_path):
    value = {"rows": [jnp.ones((2, 3)), np.arange(3.0)], "name": "λ", "score": np.float32(0.5)}
    for compute in (lambda: value, pytest.fail):
        kept = Output(tmp_path, {"n": 1}).cached("a/b", compute)
        np.testing.assert_equal(kept, value | {"rows": [np.ones((2, 3)), np.arange(3.0)]})
        assert [rows.dtype for rows in kept["rows"]] == [np.float32, np.float64]
    assert Output(tmp_path, {"n": 2}).cached("a/b", lambda: 7) == 7
    assert Output(tmp_path, {"n": 1}).cached("a_b", lambda: 8) == 8


def test_a_figure_that_fails_to_draw_leaves_the_earlier_one(tmp_path):
    out, figure = Output(tmp_path, {}), Figure(figsize=(1, 1))
    out.figure("plot", figure)
    before = (tmp_path / "plot.png").read_bytes()
    figure.text(0, 0, r"$\unknown$")
    with pytest.raises(ValueError, match="unknown"):
        out.figure("plot", figure)
    assert before.startswith(b"\x89PNG")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_an_interrupted_write_is_not_taken_for_finished_work(tmp_path, monkeypatch):
    def interrupted(file, **_):
        file.write(b"half")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(np, "savez", interrupted)
        Output(tmp_path, {}).cached("work", lambda: 1)
    assert Output(tmp_path, {}).cached("work", lambda: 2) == 2
