from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ukpjax
from tests import oracles
from ukpjax import alignment_loss
from ukpjax._compare import tokens

LENGTHS = np.array([12, 3, 7, 9, 0, 12, 5, 8])
MASK = np.arange(12) < LENGTHS[:, None]
LAM = 0.1


def layer(width, seed):
    return oracles.layer(96, width, seed).reshape(8, 12, width)


def padded(x):
    return np.where(MASK[..., None], x, np.nan)


STUDENT = {"low": layer(8, 0), "high": layer(8, 1), "pooled": layer(9, 2)[:, 0]}
TEACHER = {"pooled": layer(11, 3)[:, 0], "high": layer(12, 4), "low": layer(12, 5)}
PADDED = [
    {name: padded(x) if x.ndim == 3 else padded(x[:, None])[:, 0] for name, x in layers.items()}
    for layers in (STUDENT, TEACHER)
]
with_gradient = jax.jit(jax.value_and_grad(partial(alignment_loss, lam=LAM)))


def oracle(student, teacher):
    def real(x):
        return x[MASK] if x.ndim == 3 else x[LENGTHS > 0]

    return np.mean(
        [oracles.distance(real(student[k]), real(teacher[k]), LAM) ** 2 for k in student]
    )


def test_value_and_gradient_are_those_of_the_real_tokens():
    value, gradient = with_gradient(*PADDED, mask=MASK)
    assert value == pytest.approx(oracle(STUDENT, TEACHER), rel=1e-4)
    for name, x in STUDENT.items():
        direction = np.random.default_rng(0).normal(size=x.shape)
        slope = oracles.slope(lambda x, k=name: oracle(STUDENT | {k: x}, TEACHER), x, direction)
        assert np.sum(gradient[name] * direction) == pytest.approx(slope, rel=1e-3)
        assert not gradient[name][np.isnan(PADDED[0][name])].any()


def test_lists_and_single_layers_outside_jit():
    lists = [[layers[name] for name in STUDENT] for layers in PADDED]
    expected = oracle(STUDENT, TEACHER)
    assert alignment_loss(*lists, mask=MASK, lam=LAM) == pytest.approx(expected, rel=1e-4)
    a, b, whole = STUDENT["low"], TEACHER["low"], LENGTHS > 6
    expected = oracles.distance(a[whole].reshape(-1, 8), b[whole].reshape(-1, 12), LAM) ** 2
    assert alignment_loss(a, b, mask=whole, lam=LAM) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("real", [0, 1])
def test_a_batch_with_nothing_to_compare_adds_nothing(real):
    mask = (np.arange(96) < real).reshape(8, 12)
    value, gradient = with_gradient(*PADDED, mask=mask)
    assert value == 0 == alignment_loss(*PADDED, mask=mask, lam=LAM)
    assert not any(x.any() for x in gradient.values())


def test_a_few_huge_rows_leave_the_loss_alive():
    def with_huge_first_tokens(layers):
        huge = 300 * np.float32(np.arange(12) == 0)[:, None]
        return {k: x if x.ndim == 2 else x + huge * x[0, 0] for k, x in layers.items()}

    def size(gradient):
        return np.linalg.norm(gradient["low"][:, 1:])

    student, teacher = map(with_huge_first_tokens, (STUDENT, TEACHER))
    value, gradient = with_gradient(student, teacher, mask=MASK)
    plain = with_gradient(STUDENT, TEACHER, mask=MASK)
    assert value > plain[0] / 2 and size(gradient) > size(plain[1]) / 4
    flattened = oracles.distance(student["low"][MASK], teacher["low"][MASK], LAM) ** 2
    assert flattened < plain[0] / 100


def test_a_new_length_compiles_nothing(compilations):
    def at_length(length):
        a, b = (np.resize(x, (8, length, x.shape[2])) for x in (STUDENT["low"], TEACHER["low"]))
        a, mask = jax.device_put((a, np.ones((8, length), bool)))
        return float(alignment_loss(a, b, mask=mask, lam=LAM, key=key))

    key = jax.random.key(0)
    at_length(12)
    compilations.clear()
    assert min(at_length(length) for length in (5, 31, 200)) > 0
    assert compilations == []


def test_every_real_token_has_the_same_chance_and_padding_plays_no_part():
    def take(names, mask, random):
        places, keep = tokens.chosen(mask, random, 24, np)
        return tokens.taken(names, places, np)[keep]

    names, counts = np.arange(96).reshape(8, 12, 1), np.zeros(96)
    moved = np.pad(names, [(0, 0), (5, 0), (0, 0)]), np.pad(MASK, [(0, 0), (5, 0)])
    for seed in range(500):
        random = np.asarray(tokens.draws(np.uint32(seed), 24))
        found = take(names, MASK, random)
        assert len(np.unique(found)) == 24 and (take(*moved, random) == found).all()
        counts[found] += 1
    assert not counts[~MASK.ravel()].any()
    np.testing.assert_allclose(counts[MASK.ravel()] / 500, 24 / MASK.sum(), atol=0.08)


def test_the_key_chooses_at_most_max_tokens():
    loss = jax.jit(jax.value_and_grad(partial(alignment_loss, max_tokens=24, lam=LAM)))
    a, b, used = padded(STUDENT["low"]), TEACHER["low"], []
    for seed in (1, 1, 2):
        value, gradient = loss(jnp.bfloat16(a), b, mask=MASK, key=jax.random.key(seed))
        used.append(np.asarray(gradient != 0).any(axis=2))
        expected = oracles.distance(np.float32(jnp.bfloat16(a))[used[-1]], b[used[-1]], LAM) ** 2
        assert used[-1].sum() == 24 and gradient.dtype == jnp.bfloat16
        assert value == pytest.approx(expected, rel=1e-4)
    assert (used[0] == used[1]).all() and (used[0] != used[2]).any()


def test_tokens_and_pixels_are_rows():
    a, b = (padded(x) for x in (STUDENT["low"], TEACHER["low"]))
    expected = pytest.approx(oracles.distance(a[MASK], b[MASK], LAM) ** 2, rel=1e-4)
    last, pixels = [x.reshape(8, 3, 4, -1) for x in (a, b)], MASK.reshape(8, 3, 4)
    first = [np.moveaxis(x, -1, 1) for x in last]
    for layers, mask in [((a, b), MASK), (last, pixels), (first, pixels)]:
        assert ukpjax.squared_distance(*layers, mask=mask, lam=LAM) == expected
        assert alignment_loss(*layers, mask=mask, lam=LAM) == expected
    assert alignment_loss(a.mT, b.mT, mask=MASK, lam=LAM, feature_axis=1) == expected
    assert ukpjax.squared_distance(a, ukpjax.reference(b, mask=MASK, lam=LAM)) == expected


def test_a_maps_channels_are_the_axis_that_differs_or_that_leaves_a_square():
    a, b, c = (x.reshape(6, 4, 4, -1) for x in (STUDENT["low"], STUDENT["high"], TEACHER["low"]))
    for other in (b, c):
        expected = oracles.distance(a.reshape(96, -1), other.reshape(96, -1), LAM) ** 2
        for axis in (1, -1):
            maps = (np.moveaxis(x, -1, axis) for x in (a, other))
            assert alignment_loss(*maps, lam=LAM) == pytest.approx(expected, rel=1e-4)


def test_a_collapsed_layer_is_named():
    with pytest.warns(ukpjax.ResolutionWarning, match=r"student\['pooled'\]"):
        alignment_loss({"pooled": STUDENT["pooled"]}, {"pooled": TEACHER["pooled"]}, lam=1e-4)


A, B = STUDENT["low"], TEACHER["low"]


@pytest.mark.parametrize(
    ("student", "teacher", "options", "message"),
    [
        ([], [], {}, "empty"),
        ([A, A], [B], {}, "two lists of one length"),
        ({"a": A}, {"b": B}, {}, r"student\['a'\] and teacher\['b'\]"),
        ([A], [B[:, :5]], {}, r"`teacher\[0\]` has shape \(8, 5, 12\)"),
        (A[0, 0], B, {}, "A layer is"),
        (A.reshape(8, 3, 4, 8), A.reshape(8, 3, 4, 8), {}, "first or last"),
        (A, B, {"mask": MASK.T}, "batch first"),
        (A, B, {"mask": np.where(MASK, 0, -np.inf)}, "True or 1"),
        ([padded(A)], [B], {}, r"student\[0\].*row 15"),
        (A, B, {"lam": [0.1, 1.0]}, "one number"),
        (A, B, {"key": 0}, "random key"),
        (A, B, {"max_tokens": 1}, "at least 2"),
    ],
)
def test_refusals(student, teacher, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        alignment_loss(student, teacher, **options)
