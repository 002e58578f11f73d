import os
import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ukpjax
from experiments.devices import check, cross_compile, hlo, replay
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
    names = ["distance-near", "flow-step", "predict", "torch"]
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
    expected |= {line: "not run: no PyTorch" for line in expected if line[0] == "torch"}
    assert verdicts(done.stdout) == expected
    assert f"jax {jax.__version__}" in done.stdout and jax.devices()[0].device_kind in done.stdout


def test_the_torch_job_passes_and_each_line_names_its_device(monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.setattr(check, "first_and_warm", lambda call: (call(), 1.0, 0.5))
    assert check.main(["torch", "--rows=64"]) == 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "| torch" in line]
    assert [row[2] for row in rows] == ["cpu (PyTorch)", "cpu:0"]
    assert all(float(row[3]) < 1e-3 for row in rows)
    assert check._ran_on([], np.ones(1)) == "host"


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
    peaks = [replay.build(program, jax.devices()[0]).peak for program in programs[1:]]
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
        replay.record(partial(function, jnp.eye(4)))[0].lower("gpu")


def test_shapes_alone_give_the_programs_and_the_plan_of_a_gpu():
    shapes = [jax.ShapeDtypeStruct((5000, 256), np.float32)] * 50
    with replay.planning_for("gpu", 63 * 10**9) as claims:
        programs = replay.traced(lambda *reps: ukpjax.pairwise(reps), shapes, "gpu")
    (embed,) = [program for program in programs if program.name == "_embed"]
    assert embed.times == 4 and max(claims) == 31.5e9
    assert re.search(r"syevd.*tensor<1\dx5000x5000xf32>", embed.lower("gpu").as_text())


PROGRAM = """
%fused (p: f32[4,8]) -> f32[4,4] {
  %p = f32[4,8]{1,0} parameter(0)
  ROOT %d = f32[4,4]{1,0} dot(%p, %p), lhs_contracting_dims={1}, algorithm=dot_bf16_bf16_f32_x6
}

%branch (q: f64[3,5]) -> f64[3,3] {
  %q = f64[3,5]{1,0} parameter(0)
  ROOT %g = (f64[3,3]{1,0}, s8[9]{0}) custom-call(%q, %q), custom_call_target="__cublas$gemm", \
backend_config={"lhs_contracting_dimensions":["1"],"algorithm":"ALG_UNSET"}
}

%body (t: (s32[], f32[4,8])) -> (s32[], f32[4,8]) {
  %f = f32[4,4]{1,0} fusion(%x), calls=%fused, metadata={op_name="while/body/transpose(jvp())/dot"}
  %c = f64[3,3]{1,0} conditional(%i, %y), branch_computations={%branch}
}

ENTRY %main (x: f32[4,8]) -> f32[4,8] {
  %w = (s32[], f32[4,8]{1,0}) while(%t), body=%body, backend_config={"known_trip_count":{"n":"10"}}
}
"""
BETWEEN = "  %b = f64[3,3]{1,0} conditional(%i, %y), branch_computations={%branch}\n"
STAGES = """
ENTRY %main (x: f32[4,8]) -> f32[4,8] {
  %s = (s32[], f32[4,8]{1,0}) while(%t), body=%stage, backend_config={"known_trip_count":{"n":"3"}}
}
"""


def test_a_programs_text_gives_its_work_and_its_faults():
    work = hlo.read(PROGRAM)
    assert work.operations == {"bf16_bf16_f32_x6": 10 * 2 * 4 * 4 * 8, "f64": 10 * 2 * 3 * 3 * 5}
    assert (work.calls, work.waits) == ({"cublas_gemm": 10}, {"branches": 1})

    def faults(text, claim=10**9, trains=True):
        built = [replay.Built(1.0, 2 * 10**9, 10**9, text)]
        return " ".join(cross_compile.judged(built, [claim], True, trains)[1])

    steady = PROGRAM.replace("conditional", "call")
    assert faults(steady) == faults(PROGRAM, trains=False) == ""
    assert "waits for the host (branches 1)" in faults(PROGRAM)
    assert "waits for the host (loops 1)" in faults(steady.replace("known_trip", "some"))
    # A branch between runs of the training loop is none of its steps, but their number is fixed.
    staged = steady.replace("ENTRY %main", "%stage").replace("  %w", BETWEEN + "  %w") + STAGES
    assert faults(staged) == "" and hlo.read(staged).waits == {"branches": 1}
    assert "(loops 1)" in faults(staged.replace('known_trip_count":{"n":"3', ""))
    assert "no loop" in faults(steady.replace("transpose", "forward"))
    assert "claims less" in faults(steady, claim=9 * 10**8)
    with pytest.raises(ValueError, match="host"):
        hlo.read(PROGRAM.replace("__cublas$gemm", "xla_ffi_python_gpu_callback"))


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
