"""Large arrays stay on their device, and compilations are few and bounded."""

import jax
import numpy as np
import pytest

import ukpjax
from tests import oracles
from ukpjax._linalg import programs

A, B = (jax.device_put(oracles.layer(256, 96, seed)) for seed in range(2))

JOBS = {
    "distance": lambda: ukpjax.distance(A, B),
    "pairwise": lambda: ukpjax.pairwise([A, B]),
    "explain": lambda: ukpjax.explain(A, B),
    "diagnose": lambda: ukpjax.diagnose(A, B),
    "cka": lambda: ukpjax.measures.cka(A, B),
    "fingerprint": lambda: ukpjax.fingerprint(lambda: iter([A, B]), size=8, rank=32),
}


@pytest.mark.parametrize("job", JOBS)
def test_only_small_arrays_cross_and_a_second_call_compiles_nothing(job, compilations, monkeypatch):
    crossed, get = [], jax.device_get

    def counted(tree):
        crossed.extend(x.size for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
        return get(tree)

    JOBS[job]()
    monkeypatch.setattr(jax, "device_get", counted)
    compilations.clear()
    with programs.recording() as calls, jax.transfer_guard_device_to_host("disallow"):
        JOBS[job]()
    sent = [x for x in jax.tree.leaves([call[1:3] for call in calls]) if isinstance(x, np.ndarray)]
    assert calls
    assert max([*crossed, *(x.size for x in sent)]) < A.size / 2
    assert compilations == []


def test_many_numbers_of_rows_share_a_few_programs(compilations):
    a, b = np.asarray(A), np.asarray(B)
    for n in range(33, 65):
        assert ukpjax.distance(a[:n], b[:n]) == pytest.approx(oracles.distance(a[:n], b[:n]), 1e-4)
    assert len(compilations) <= 2


def test_only_the_latest_programs_are_kept(monkeypatch, compilations):
    monkeypatch.setattr(programs, "KEPT", 2)
    total = programs.compiled(lambda x: x.sum())
    for n in (1, 2, 3, 3, 2):
        assert int(total(np.ones(n))) == n
    assert len(compilations) == 3
    assert int(total(np.ones(1))) == 1
    assert len(compilations) == 4


def test_the_programs_of_all_functions_are_bounded_together(monkeypatch, compilations):
    monkeypatch.setattr(programs, "KEPT_IN_ALL", 2)
    monkeypatch.setattr(programs, "_latest", type(programs._latest)())
    first, second, third = (programs.compiled(lambda x, k=k: x.sum() + k) for k in range(3))
    assert [int(f(np.ones(2))) for f in (first, second, first, third, first)] == [2, 3, 2, 4, 2]
    assert len(compilations) == 3
    assert int(second(np.ones(2))) == 3
    assert len(compilations) == 4


@pytest.mark.parametrize("float64", [False, True])
def test_a_program_begun_ahead_is_compiled_once_and_run_only_when_called(float64, compilations):
    ran = []

    @programs.compiled
    def doubled(x):
        jax.debug.callback(lambda: ran.append(True))
        return 2 * x

    with jax.enable_x64(float64):
        with programs.ahead():
            assert doubled(np.ones(3)).tolist() == [0, 0, 0]
        assert doubled(np.ones(3)).tolist() == [2, 2, 2]
    jax.effects_barrier()
    assert len(ran) == sum("doubled" in name for name in compilations) == 1
