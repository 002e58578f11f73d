"""The command keeps compiled programs in a private, bounded folder."""

import os
import stat

import jax
import numpy as np
import pytest

from ukpjax.cli import _cache, _compare

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The cache of a user who has told JAX of none. `compare` compiles one small program."""

    def run(args):
        print(jax.jit(lambda x: x + 1)(np.int32(1)))

    monkeypatch.setattr(_compare, "run", run)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with _cache._configured(jax_compilation_cache_dir=None):
        yield tmp_path / "cache" / "ukpjax" / "programs"


@pytest.fixture
def hits():
    events = []

    def listen(event, **_):
        events.extend([event] * event.endswith("/cache_hits"))

    jax.monitoring.register_event_listener(listen)
    yield events
    jax.monitoring.unregister_event_listener(listen)


def test_a_second_run_reads_what_the_first_kept_in_private(ukp, folder, hits):
    assert ukp("compare a b").out == "2\n" and not hits
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert vars(ukp("compare a b")) == {"out": "2\n", "err": ""} and len(hits) == 1
    assert jax.config.values["jax_compilation_cache_dir"] is None
    assert ukp("compare a b --no-cache").out == "2\n" and len(hits) == 1


def test_it_can_be_turned_off_or_moved(ukp, folder, tmp_path):
    ukp("compare a b --no-cache")
    with _cache._configured(jax_enable_compilation_cache=False):
        ukp("compare a b")
    with _cache._configured(jax_compilation_cache_dir=str(tmp_path / "own")):
        ukp("compare a b")
    assert not folder.parent.exists() and any((tmp_path / "own").iterdir())


@pytest.mark.parametrize("level", range(3))
def test_a_folder_that_others_can_write_to_is_not_used(level, ukp, folder, hits):
    ukp("compare a b")
    (shared := [folder, *folder.parents][level]).chmod(0o777)
    assert f"Other users have access to {shared}," in ukp("compare a b").err
    assert not hits


def test_a_folder_that_cannot_be_made_stops_nothing(ukp, folder):
    folder.parents[1].write_text("a file")
    assert vars(ukp("compare a b")) == {"out": "2\n", "err": ""}


def test_the_programs_used_longest_ago_make_room(ukp, folder, monkeypatch):
    ukp("compare a b")
    (kept,) = folder.iterdir()
    for age in (1, 2):
        (old := folder / f"{age}-cache").write_bytes(bytes(1000))
        os.utime(old, (1e6 / age, 1e6 / age))
    monkeypatch.setattr(_cache, "MOST_BYTES", kept.stat().st_size + 1500)
    ukp("compare a b")
    assert {path.name for path in folder.iterdir()} == {kept.name, "1-cache"}


def test_a_damaged_program_is_compiled_again_and_then_kept(ukp, folder, hits):
    ukp("compare a b")
    (kept,) = folder.iterdir()
    kept.write_bytes(kept.read_bytes()[:50])
    for _ in range(3):
        assert vars(ukp("compare a b")) == {"out": "2\n", "err": ""}
    assert len(hits) == 1
