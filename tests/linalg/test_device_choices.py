"""Where float64 runs and how much memory there is, for devices that this machine lacks."""

from types import SimpleNamespace

import jax
import pytest

from ukpjax._linalg import devices, host_memory

GB = 2**30


def card(capability="9.0", platform="gpu", stats=None, **more):
    return SimpleNamespace(
        platform=platform, compute_capability=capability, memory_stats=lambda: stats, **more
    )


@pytest.mark.parametrize(
    ("capability", "stays"),
    [("9.0", True), ("8.0", True), ("gfx90a:xnack-", True), ("8.9", False), ("12.0", False)],
)
def test_float64_leaves_only_a_card_that_is_slow_at_it(capability, stays, monkeypatch):
    device = card(capability)
    assert devices.float64_device(device) == (device if stays else jax.devices("cpu")[0])
    monkeypatch.setattr(devices, "host_device", lambda: None)
    assert devices.float64_device(device) is device


def test_memory_in_use_is_not_free_and_plans_shrink_in_steps():
    def holding(used):
        return card(stats={"bytes_limit": 64 * GB, "bytes_in_use": used * GB})

    assert devices.device_memory(holding(60)) == 64 * GB
    assert devices.free_memory(holding(60)) == 4 * GB
    plans = [devices.working_memory(holding(used)) // GB for used in (0, 30, 40, 45, 60)]
    assert plans == [32, 32, 16, 16, 4]
    with pytest.raises(ValueError, match=r"needs about 5\.37 GB .* has 4\.29 GB free"):
        devices.check_memory(5 * GB, "This", "", holding(60))


def test_a_card_without_statistics_is_not_given_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(devices, "host_limits", lambda: [(1024 * GB, 0)])
    assert devices.free_memory(card(device_memory_bytes_limit=24 * GB)) == 24 * GB
    assert devices.free_memory(card()) == 16e9


@pytest.mark.parametrize(
    ("files", "total", "free"),
    [
        ({}, 64, 48),
        ({"self/limits": f"Max address space  {8 * GB}  unlimited  bytes"}, 8, 5),
        ({"self/limits": f"Max data size  {8 * GB}  unlimited  bytes"}, 8, 6),
        (
            {
                "self/cgroup": "0::/job/step",
                "job/step/memory.max": "max\n",
                "job/memory.max": f"{4 * GB}\n",
                "job/memory.stat": f"anon {GB}\nfile {2 * GB}\nshmem 0\n",
            },
            4,
            3,
        ),
        (
            {
                "self/cgroup": "5:cpu:/\n4:memory:/hidden/from/the/container",
                "memory/memory.limit_in_bytes": f"{2 * GB}\n",
                "memory/memory.stat": f"total_cache {GB}\ntotal_rss {GB}\n",
            },
            2,
            1,
        ),
    ],
)
def test_the_host_has_what_its_tightest_limit_leaves(files, total, free, tmp_path, monkeypatch):
    always = {
        "meminfo": f"MemTotal: {64 * 2**20} kB\nMemAvailable: {48 * 2**20} kB\n",
        "self/status": f"Name:\tpython\nVmSize:\t{3 * 2**20} kB\nVmData:\t{2 * 2**20} kB\n",
    }
    for name, text in (always | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "_PROC", tmp_path)
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "_groups", host_memory._groups.__wrapped__)
    cpu = jax.devices("cpu")[0]
    assert (devices.device_memory(cpu), devices.free_memory(cpu)) == (total * GB, free * GB)
