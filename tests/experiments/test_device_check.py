import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments.devices import check, cross_compile, replay
from experiments.devices.jobs import JOBS, Job, Route
from experiments.shared import oracles
from ukpjax._linalg.products import matmul
from ukpjax._linalg.programs import compiled


def verdicts(text):
    rows = [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("|")]
    assert len({len(row) for row in rows}) == 1
    return {(row[0].split()[0], row[1]): row[-1] for row in rows[2:]}


def run_module(name, *arguments, root, before):
    code = f"import sys\n{before}\nfrom {name} import main\nsys.exit(main())"
    inherited = {k: v for k, v in os.environ.items() if k not in cross_compile.ENVIRONMENT}
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, cwd=root, env=inherited, capture_output=True, encoding="utf-8")


def test_the_check_passes_with_the_runtime_dependencies_alone(pytestconfig):
    names = ["distance-near", "flow-step", "predict"]
    extras = ["sklearn", "matplotlib", "psutil", "pandas", "torch", "statsmodels"]
    done = run_module(
        "experiments.devices.check",
        *names,
        "--rows=64",
        root=pytestconfig.rootpath,
        before=f"sys.modules.update(dict.fromkeys({extras}))",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    expected = {}
    for name in names:
        job = JOBS[name](64)
        expected |= {(name, job.baseline[0]): "baseline"} | {(name, r): "ok" for r in job.routes}
    assert verdicts(done.stdout) == expected
    assert f"jax {jax.__version__}" in done.stdout and jax.devices()[0].device_kind in done.stdout


def toy(rows):
    routes = {
        "right": Route(lambda: np.ones(3)),
        "wrong": Route(lambda: np.full(3, 1.01)),
        "approximate": Route(lambda: np.full(3, 1.01), limit=0.02),
        "not a number": Route(lambda: np.array([1, 1, np.nan])),
        "too short": Route(lambda: np.ones(1)),
        "raises": Route(lambda: 1 / 0),
    }
    return Job("3", routes, ("plain", lambda: np.zeros(3)), lambda: np.ones(3))


@pytest.fixture
def toys(monkeypatch):
    monkeypatch.setattr(check, "first_and_warm", lambda call: (call(), 1.0, 0.5))
    monkeypatch.setitem(JOBS, "toy", toy)
    monkeypatch.setitem(JOBS, "unbuilt", lambda rows: [][rows])


def test_every_kind_of_failure_is_reported_and_stops_nothing(toys, capsys):
    assert check.main(["unbuilt", "toy"]) == 1
    text = capsys.readouterr().out
    assert {route: verdict[:17] for (_, route), verdict in verdicts(text).items()} == {
        "": "FAILED: IndexErro",
        "plain": "baseline",
        "right": "ok",
        "wrong": "FAILED",
        "approximate": "ok",
        "not a number": "FAILED",
        "too short": "FAILED: ValueErro",
        "raises": "FAILED: ZeroDivis",
    }
    assert "2 routes passed and 5 failed" in text


def test_a_job_that_had_no_time_does_not_pass(toys, capsys):
    assert check.main(["toy", "--minutes=0"]) == 1
    assert set(verdicts(capsys.readouterr().out).values()) == {"not run: out of time"}


@pytest.mark.parametrize(
    ("argument", "message"), [("fti", "no job is named fti"), ("--rows=3", "at least 64")]
)
def test_a_bad_argument_is_named(argument, message, capsys):
    with pytest.raises(SystemExit):
        check.main([argument])
    assert message in capsys.readouterr().err


def test_the_oracle_of_fit_finds_the_function_and_the_noise():
    rng = np.random.default_rng(0)
    x, queries = rng.uniform(-2, 2, (200, 2)), rng.uniform(-2, 2, (50, 2))
    y = 5 + np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=200)
    mean, std = oracles.gaussian_process(x, y)(queries)
    np.testing.assert_allclose(mean, 5 + np.sin(2 * queries[:, 0]), atol=0.1)
    np.testing.assert_allclose(std, 0.1, rtol=0.2)


@compiled
def power(x, exponent):
    return {"value": matmul(x, x) ** exponent, "name": "not an array"}


def test_each_distinct_program_is_recorded_once_in_its_own_precision():
    x = np.ones((32, 32))

    def call():
        power(x, 2), power(2 * x, 2), power(x, 3)
        with jax.enable_x64():
            power(x, 2)

    programs = replay.record(call)
    assert ["xf64>" in p.lower("tpu").as_text() for p in programs] == [False, False, True]
    replay.lower(programs)
    peaks = [replay.compile_for(jax.devices()[0], some)[1] for some in (programs[:2], programs)]
    assert x.nbytes <= peaks[0] < 2 * x.nbytes <= peaks[1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (compiled(lambda x: x @ x), "below full precision"),
        (compiled(lambda x: jax.pure_callback(np.sin, x, x)), "platform"),
        (jnp.sin, "no function that is marked"),
    ],
)
def test_lowering_refuses_what_an_accelerator_would_get_wrong(function, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        replay.lower(replay.record(partial(function, jnp.eye(4))))


WATCH = """
import os
def watch(event, arguments):
    if event == "import" and arguments[0] == "jax" and "jax" not in sys.modules:
        print("at import:", os.environ.get("TPU_SKIP_MDS_QUERY"), os.environ.get("JAX_PLATFORMS"))
sys.addaudithook(watch)
sys.modules["libtpu"] = None
"""


def test_jobs_lower_with_the_environment_set_before_jax_is_imported(pytestconfig):
    run = partial(
        run_module, "experiments.devices.cross_compile", root=pytestconfig.rootpath, before=WATCH
    )
    done = run("--lower", "flow-step", "--rows=64")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("at import: 1 cpu")
    assert verdicts(done.stdout) == {("flow-step", "defaults"): "ok"}
    done = run("predict")
    assert done.returncode == 2 and "libtpu is missing" in done.stderr


def test_compiling_is_refused_where_jax_was_imported_first():
    with pytest.raises(RuntimeError, match="process of its own"):
        cross_compile.main([])
