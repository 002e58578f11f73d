import numpy as np

from experiments.bench import timing


def test_compare_separates_compilation_and_gives_ratios_to_the_first_call(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(timing, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))

    def taking(*seconds):
        durations = iter(seconds)
        return lambda: now.__setitem__(0, now[0] + next(durations))

    rows = timing.compare("title", {"base": taking(8, 8, 9, 8), "ours": taking(5, 2, 30, 2)})
    assert (rows["ours"]["warm"], rows["ours"]["compile"], rows["ours"]["speedup"]) == (2, 3, 4)
    assert "4.00x" in capsys.readouterr().out
    assert timing.measure(taking(6), repeats=0).warm == 6


def test_peak_memory_sees_an_allocation():
    with timing.peak_memory() as peak:
        block = np.ones(25_000_000)
    assert peak.added > 0.5 * block.nbytes
