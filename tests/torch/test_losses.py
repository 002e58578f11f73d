import os
import subprocess
import sys

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

import ukpjax  # noqa: E402
from ukpjax.torch import alignment_loss, squared_distance  # noqa: E402


def random(*shape, seed=0, dtype=torch.float64):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def oracle(a, b, lam=1e-2):
    """The definition, in PyTorch's own operations."""

    def smoother(x):
        x = x.flatten(1) - x.flatten(1).mean(0)
        x = x / x.square().sum(1).mean().sqrt()
        gram = torch.exp(-(x[:, None] - x[None]).square().sum(-1) / 2)
        return torch.linalg.solve(gram + len(x) * lam * torch.eye(len(x), dtype=x.dtype), gram)

    return (smoother(a) - smoother(b)).square().sum()


def test_gradcheck_and_agreement_with_the_definition():
    a, b = random(8, 2, 2).requires_grad_(), random(8, 3, seed=1).requires_grad_()
    assert torch.autograd.gradcheck(squared_distance, (a, b))
    ours, theirs = 3 * squared_distance(a, b), 3 * oracle(a, b)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, (a, b)) for loss in (ours, theirs)))
    assert not jax.config.jax_enable_x64


def test_masked_rows_of_a_transposed_bfloat16_tensor_get_no_gradient():
    weights = random(3, 10, dtype=torch.bfloat16).requires_grad_()
    b = random(10, 4, seed=1, dtype=torch.float32)
    loss = squared_distance(b, weights.T, mask=torch.arange(10) < 8, lam=0.1)
    loss.backward()
    assert (loss.dtype, weights.grad.dtype) == (torch.float32, torch.bfloat16)
    kept = weights.detach().T[:8].double().requires_grad_()
    expected = oracle(b[:8].double(), kept, lam=0.1)
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    torch.testing.assert_close(weights.grad.T[:8].double(), kept.grad, rtol=1e-2, atol=1e-5)
    assert not weights.grad.T[8:].any()


def test_a_student_learns_a_frozen_teacher():
    torch.manual_seed(0)
    x, unseen = torch.randn(64, 6), torch.randn(64, 6)
    student = torch.nn.Linear(6, 3)

    def teacher(x):
        return torch.tanh(x[:, :2])

    before = oracle(student(unseen), teacher(unseen)).item()
    reference = ukpjax.reference(teacher(x))
    optimizer = torch.optim.Adam(student.parameters(), 0.03)
    for _ in range(80):
        optimizer.zero_grad()
        squared_distance(student(x), reference).backward()
        optimizer.step()
    assert oracle(student(unseen), teacher(unseen)).item() < before / 5


MASK = torch.arange(6) < torch.tensor([6, 2, 5, 4])[:, None]
TARGET = random(4, 6, 5, seed=1, dtype=torch.float32)
KERNEL = ukpjax.kernels.Gaussian(1.0)
LOSSES = {
    "squared_distance": lambda x: squared_distance(
        x.flatten(0, 1), TARGET.flatten(0, 1), mask=MASK.flatten(), lam=0.1, kernel=KERNEL
    ),
    "alignment_loss": lambda x: alignment_loss({"a": x}, {"a": TARGET}, mask=MASK.long(), lam=0.1),
}
each_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)


def padded(seed=0):
    return torch.where(MASK[..., None], random(4, 6, 3, seed=seed).float(), torch.nan)


def expected(x):
    """The oracle's value and gradient."""
    x = x.detach().double().requires_grad_()
    value = oracle(x[MASK], TARGET[MASK].double(), lam=0.1)
    return value.detach().float(), torch.autograd.grad(value, x)[0].float()


def by_backward(loss, x):
    value = loss(x := x.clone().requires_grad_())
    value.sum().backward()
    return value.detach(), x.grad


def by_func(loss, x):
    return torch.func.grad_and_value(loss)(x)[::-1]


def compile_whole(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


@each_loss
def test_every_way_to_a_gradient_agrees_with_the_definition(loss):
    x = padded()
    for found in [
        by_backward(loss, x),
        by_func(loss, x),
        by_backward(compile_whole(loss), x),
        compile_whole(lambda x: by_func(loss, x))(x),
    ]:
        torch.testing.assert_close(found, expected(x))


@each_loss
def test_vmap_inside_and_outside_the_gradient(loss):
    stack = torch.stack([padded(0), padded(2)])
    each = tuple(map(torch.stack, zip(*map(expected, stack), strict=True)))
    torch.testing.assert_close(torch.vmap(lambda x: by_func(loss, x))(stack), each)
    torch.testing.assert_close(by_backward(torch.vmap(loss), stack), each)
    torch.testing.assert_close(by_backward(compile_whole(torch.vmap(loss)), stack), each)
    torch.testing.assert_close(by_func(lambda x: torch.vmap(loss)(x).sum(), stack)[1], each[1])


@each_loss
def test_autocast_rounds_only_the_features_and_a_loss_scale_saves_small_gradients(loss):
    x = 1e4 * padded().nan_to_num()
    with torch.autocast("cpu", dtype=torch.float16):
        features = (x @ torch.eye(3)).requires_grad_()
        value = loss(features)
    (2**14 * value).backward()
    assert (value.dtype, features.grad.dtype) == (torch.float32, torch.float16)
    torch.testing.assert_close(value, expected(features)[0])
    found, exact = features.grad.float(), 2**14 * expected(features)[1]
    torch.testing.assert_close(found, exact, rtol=1e-3, atol=1e-6)


@each_loss
def test_second_derivatives_are_refused(loss):
    x = padded().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(x), x, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        gradient.sum().backward()
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.func.grad(lambda x: torch.func.grad(loss)(x).sum())(padded())


def test_jax_reads_the_tensors_own_memory(monkeypatch):
    seen, run = [], ukpjax.torch._bridge._value_and_gradients

    def watched(arrays, *rest):
        out = run(arrays, *rest)
        seen.extend(x.unsafe_buffer_pointer() for x in (arrays[0], out[0]))
        return out

    monkeypatch.setattr(ukpjax.torch._bridge, "_value_and_gradients", watched)
    x = random(32, 3).requires_grad_()  # A number of rows that needs no padding.
    value = squared_distance(x, random(32, 3, seed=1))
    assert seen == [x.data_ptr(), value.data_ptr()]


def test_a_slice_is_handed_over_aligned(monkeypatch):
    seen, take = [], jax.dlpack.from_dlpack
    monkeypatch.setattr(jax.dlpack, "from_dlpack", lambda x: seen.append(x.data_ptr()) or take(x))
    a, b, schedule = random(33, 3)[1:], random(32, 3, seed=1), torch.tensor([1.0, 0.1]).double()
    torch.testing.assert_close(squared_distance(a, b, lam=schedule[1]), oracle(a, b, 0.1))
    assert [address % 16 for address in seen] == [0, 0, 0]


@each_loss
def test_tensors_on_a_device_that_jax_lacks_go_through_numpy(loss, monkeypatch):
    for module in (ukpjax.torch._bridge, ukpjax._door.tensors):
        monkeypatch.setattr(module, "jax_device", lambda _: None)
    monkeypatch.setattr(ukpjax.torch._bridge, "host_device", lambda: None)
    monkeypatch.delattr(jax.dlpack, "from_dlpack")
    monkeypatch.delattr(torch, "from_dlpack")
    torch.testing.assert_close(by_backward(loss, padded()), expected(padded()))


BESIDE = """
import os, jax, torch, ukpjax.torch
assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_default_device", jax.devices()[1])
touched, put = set(), jax.device_put
def watched(*args, **options):
    out = put(*args, **options)
    touched.update(*(x.devices() for x in jax.live_arrays()))
    return out
jax.device_put = watched
ukpjax.torch.alignment_loss(torch.randn(4, 6, 3), torch.randn(4, 6, 5), key=3, max_tokens=8)
assert touched == {jax.devices()[0]}, touched
"""


def test_the_loss_leaves_other_devices_and_their_memory_alone(pytestconfig):
    env = {k: v for k, v in os.environ.items() if not k.startswith("XLA_")}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "true"}
    subprocess.run([sys.executable, "-c", BESIDE], cwd=pytestconfig.rootpath, env=env, check=True)
    for operator in (torch.ops.ukpjax.loss, torch.ops.ukpjax.draws):
        assert torch.Tag.cudagraph_unsafe in operator.default.tags


@pytest.mark.parametrize("given", [torch.as_tensor, np.asarray])
def test_a_new_number_of_rows_compiles_nothing(compilations, given):
    for n in range(20, 26):
        a, b = random(n, 3).requires_grad_(), random(n, 5, seed=1)
        found, expected = squared_distance(a, given(b)), oracle(a, b)
        torch.testing.assert_close(*((x, *torch.autograd.grad(x, a)) for x in (found, expected)))
        if n == 20:
            compilations.clear()
    assert compilations == []


def test_tokens_and_pixels_are_rows():
    x = padded()
    found = by_backward(lambda x: squared_distance(x, TARGET, mask=MASK, lam=0.1), x)
    torch.testing.assert_close(found, expected(x))
    maps = [layer.mT.unflatten(2, (2, 3)) for layer in (x, TARGET)]
    for loss in (alignment_loss, squared_distance):
        torch.testing.assert_close(loss(*maps, mask=MASK.view(4, 2, 3), lam=0.1), found[0])


def test_checkpointed_micro_batches_keep_the_gradient_that_accumulation_loses():
    x, target = random(32, 3), random(32, 3, seed=1)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()).double()

    def gradient(loss):
        return torch.autograd.grad(loss, model[0].weight)[0]

    whole = gradient(oracle(model(x), target))
    rows = torch.cat([checkpoint(model, part, use_reentrant=False) for part in x.split(4)])
    torch.testing.assert_close(gradient(squared_distance(rows, target)), whole)
    parts = zip(x.split(4), target.split(4), strict=True)
    accumulated = sum(gradient(squared_distance(model(a), b)) for a, b in parts) / 8
    assert (accumulated - whole).norm() > 0.5 * whole.norm()


def test_a_compiled_loss_follows_its_settings():
    a, b = random(8, 3), random(8, 3, seed=1)
    loss = compile_whole(lambda kernel, lam: squared_distance(a, b, kernel=kernel, lam=lam))
    for scale, lam in [(1.0, 0.1), (2.0, 0.1), (2.0, 0.3)]:
        kernel = ukpjax.kernels.Gaussian(scale)
        assert loss(kernel, lam) == squared_distance(a, b, kernel=kernel, lam=lam)


def test_lengths_and_keys_compile_nothing_and_take_the_tokens_that_jax_takes(compilations):
    def loss(x, y, mask, key):
        return alignment_loss([x], [y], mask=mask, key=key, max_tokens=32, lam=0.1)

    def batch(length):
        x, y = (random(4, length, 3 + i, seed=i).float() for i in range(2))
        return x, y, torch.arange(length) < torch.tensor([length, 2, 5, 4])[:, None]

    x, y, mask = batch(40)
    key = jax.random.key(7)
    value = ukpjax.alignment_loss([x], [y], mask=mask, key=key, max_tokens=32, lam=0.1).item()
    for same in (7, torch.tensor(7), key):
        assert loss(x, y, mask, same).item() == pytest.approx(value, rel=1e-4)
    compilations.clear()
    generator = torch.Generator().manual_seed(0)
    assert loss(x, y, mask, generator) != loss(x, y, mask, generator)
    whole = compile_whole(loss, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for step, length in enumerate((40, 7, 300), start=10):
            assert whole(*batch(length), step) == loss(*batch(length), step)
    assert compilations == []


def test_mistakes_are_named():
    a = random(8, 3)
    for b, options, message in [
        (a[:5], {}, r"\(5, 3\)"),
        (a, {"lam": -1.0}, "`lam`"),
        (a, {"lam": [0.1, 1.0]}, "one number"),
        (a, {"lam": torch.ones((), requires_grad=True)}, "Detach"),
    ]:
        with pytest.raises(ValueError, match=message):
            squared_distance(a, b, **options)
    with pytest.raises(TypeError, match="is a tensor"):
        squared_distance(np.ones((4, 2)), np.ones((4, 2)))
    with pytest.raises(TypeError, match="is a tensor"):
        alignment_loss([np.ones((4, 2))], [np.ones((4, 2))])
    for options, message in [
        ({"mask": MASK.T}, "batch first"),
        ({"key": torch.ones(2)}, "one integer"),
        ({"key": "seed"}, "random key"),
        ({"max_tokens": 2.5}, "whole number"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            alignment_loss(padded(), TARGET, **options)
