"""Work shared among devices and processes gives what one device gives.

JAX fixes its devices when it starts, so the tests run this file as a script. Three representations,
17,001 rows and three batches divide evenly among neither two devices nor four.
"""

import contextlib
import ipaddress
import os
import shutil
import socket
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import ukpjax
from ukpjax import kernels, measures

LOOPBACK = "127.0.0.1"
# Gloo listens on the host name's address, and JAX has no setting for that. This prefix runs a
# command under a host name of its own.
RENAMED = [
    "unshare",
    "--map-root-user",
    "--uts",
    "sh",
    "-c",
    f'hostname {LOOPBACK} && exec "$@"',
    "-",
]
SGD = optax.sgd(0.1)  # Unlike Adam, it shows the size of each gradient.
RNG = np.random.default_rng(0)
REPS = RNG.normal(size=(3, 24, 5)).astype(np.float32)
LONG = RNG.normal(size=(17_001, 2)).astype(np.float32)  # More than one chunk on four devices.
TALL = RNG.normal(size=(2, 1501, 2)).astype(np.float32)
X = RNG.normal(size=(40, 2)).astype(np.float32)


def results(mesh):
    def total(reps, lengthscale):
        table = ukpjax.pairwise(reps, kernel=kernels.Gaussian(lengthscale), lam=0.1, mesh=mesh)
        return (table * np.arange(9).reshape(3, 3)).sum(), table

    (by_reps, by_lengthscale), table = jax.jit(jax.grad(total, (0, 1), has_aux=True))(REPS, 1.0)
    tiled = partial(ukpjax.pairwise, lam=0.1, tol=1e-2, mesh=mesh)  # Six tiles.
    (first, by_rows) = jax.jit(jax.value_and_grad(lambda x: tiled(x, rank=32)[0, 1]))(TALL)
    fp = ukpjax.fingerprint(LONG, rank=16, size=32, mesh=mesh)
    learned = ukpjax.learn_kernel(
        kernels.Gaussian([1.0, 1.0]),
        X,
        np.sin(2 * X[:, 0]),
        key=jax.random.key(0),
        optimizer=SGD,
        steps=5,
        batch_size=16,
        batches=3,
        mesh=mesh,
    )
    found = {
        "pairwise": table,
        "pairwise by reps": by_reps,
        "pairwise by lengthscale": by_lengthscale,
        "pairwise with others": ukpjax.pairwise(REPS, [REPS[0, :, :2]], lam=0.1, mesh=mesh),
        "tol": tiled(TALL),
        "explain": ukpjax.explain(*TALL, k=1, lam=0.1, tol=1e-2, mesh=mesh).gaps,
        "tol under jit": first,
        "tol by rows": by_rows,
        "fingerprint": fp._blocks,
        "fingerprint residual": fp._missed,
        "training loss": learned.history,
        "sum of training gradients": learned.kernel.log_lengthscale,
    }
    return {name: np.asarray(value) for name, value in found.items()}


def sharded_results(mesh, kind):
    """Of batches that are split by rows, as in data-parallel training."""

    def put(x, *axes):
        return x if mesh is None else jax.device_put(x, jax.NamedSharding(mesh, jax.P(*axes)))

    def penalties(weights, x, y, mask):
        tokens = x.reshape(8, 3, 5) @ weights, y.reshape(8, 3, 5)
        aligned = ukpjax.alignment_loss(*tokens, mask=mask.reshape(8, 3), max_tokens=16)
        return aligned + ukpjax.squared_distance(x @ weights, y, mask=mask)

    x, y, mask = (put(rows, "rows") for rows in (*REPS[:2], REPS[2, :, 0] > -1))
    value, gradient = jax.jit(jax.value_and_grad(penalties))(put(REPS[2, :5]), x, y, mask)
    found = {f"{kind} value": value, f"{kind} gradient": gradient}
    if kind == "explicit":
        found["cka"] = measures.cka(x, y)
        found["fingerprint"] = ukpjax.fingerprint(x, rank=8, size=8, mesh=mesh)._blocks
        with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
            found["distance"] = ukpjax.distance(x, y)
    return found


def test_sharded_batches_match_one_device(tmp_path, pytestconfig):
    child = launch(pytestconfig.rootpath, 4, "sharded", file := tmp_path / "sharded.npz")
    one = sharded_results(None, "explicit")
    one |= {f"automatic {name}": one[f"explicit {name}"] for name in ("value", "gradient")}
    assert_match([child], [file], one)


def test_a_penalty_runs_on_each_devices_own_share():
    mesh, rows = jax.make_mesh((1,), ("rows",), (AxisType.Auto,)), jax.P("rows")
    for penalty in (ukpjax.squared_distance, ukpjax.alignment_loss):
        each = jax.shard_map(
            lambda a, b, f=penalty: f(a, b)[None], mesh=mesh, in_specs=rows, out_specs=rows
        )
        a = jax.ShapeDtypeStruct((256, 8), np.float32)
        assert jax.eval_shape(jax.grad(lambda a, b, f=each: f(a, b).sum()), a, a).shape == a.shape


@pytest.fixture(scope="module")
def expected():
    return results(None)


def host_name_is_loopback():
    try:
        found = socket.getaddrinfo(socket.gethostname(), None)
    except OSError:
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


@pytest.fixture
def on_loopback():
    """A command prefix under which Gloo listens on loopback alone."""
    if shutil.which("unshare") and subprocess.run([*RENAMED, "true"]).returncode == 0:
        return RENAMED
    if not host_name_is_loopback():
        pytest.skip("Gloo would listen beyond loopback, and `unshare` cannot rename the host here")
    return []


def launch(root, devices, *arguments, prefix=()):
    flags = f"--xla_force_host_platform_device_count={devices}"
    settings = {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(root)}
    # Processes must compile in step, which a cache that only one of them finds would upset.
    settings["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    unoptimised = jax.config.read("jax_disable_most_optimizations")
    settings["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(unoptimised)
    # A proxy would be asked to reach the loopback address.
    inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    command = [*prefix, sys.executable, "-P", "-W", "error", __file__, *map(str, arguments)]
    return subprocess.Popen(command, env=inherited | settings)


def assert_match(children, files, expected):
    try:
        assert [child.wait(timeout=900) for child in children] == [0] * len(children)
    finally:
        for child in children:
            child.kill()
            child.wait()
    for file in files:
        with np.load(file) as found:
            for name, value in expected.items():
                assert np.abs(value).max() > 0, name
                tolerance = 1e-3 * np.abs(value).max()
                np.testing.assert_allclose(found[name], value, atol=tolerance, err_msg=name)


def test_four_devices_match_one(tmp_path, pytestconfig, expected):
    file = tmp_path / "four.npz"
    assert_match([launch(pytestconfig.rootpath, 4, file)], [file], expected)


def test_two_processes_match_one(on_loopback, tmp_path, pytestconfig, expected):
    with socket.create_server((LOOPBACK, 0)) as free:
        address = f"{LOOPBACK}:{free.getsockname()[1]}"
    files = [tmp_path / f"{i}.npz" for i in range(2)]
    children = [
        launch(pytestconfig.rootpath, 1, file, address, i, prefix=on_loopback)
        for i, file in enumerate(files)
    ]
    assert_match(children, files, expected)


def main(file, address=None, process=None):
    if address is None:
        mesh = jax.make_mesh((2, 2), ("a", "b"))
    else:
        assert host_name_is_loopback()
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(process),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
        mesh = jax.make_mesh((2,), ("processes",))
    np.savez(file, **results(mesh))


def main_sharded(file):
    explicit, automatic = (jax.make_mesh((4,), ("rows",), t) for t in (None, (AxisType.Auto,)))
    np.savez(
        file, **sharded_results(explicit, "explicit"), **sharded_results(automatic, "automatic")
    )


if __name__ == "__main__":
    main_sharded(sys.argv[2]) if sys.argv[1] == "sharded" else main(*sys.argv[1:])
