"""apply_rope."""

import numpy as np
import pytest
from caches import normal
from reference import INPUT_DTYPES

import tileattn

BF16 = INPUT_DTYPES["bf16"]


def tables(pairs=24, positions=50, dtype=np.float32):
    angles = np.random.default_rng(0).uniform(0, 7, (positions, pairs))
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def run(backend, *arrays, **options):
    return backend.download(tileattn.apply_rope(*map(backend.place, arrays), **options))


def by_complex_numbers(x, cos, sin, positions, interleaved):
    pairs, result = cos.shape[1], x.astype(float)
    first = np.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    factors = (cos.astype(float) + 1j * sin.astype(float))[positions][..., None, :]
    rotated = (result[..., first] + 1j * result[..., second]) * factors
    result[..., first], result[..., second] = rotated.real, rotated.imag
    return result


@pytest.mark.parametrize("seed", range(12))
def test_random_calls(framework, seed):
    random = np.random.default_rng(seed)
    dtype = INPUT_DTYPES[random.choice(framework.dtypes)]
    tokens, dim = random.integers(1, 9, random.integers(1, 3)), 8 * random.integers(1, 17)
    step = random.integers(1, 3)  # along dim, which makes the call copy x
    x = normal(dtype, *tokens, 7, dim * step)[..., 2:5, ::step]
    cos, sin = tables(random.integers(dim // 2) + 1, dtype=[dtype, np.float32][seed % 2])
    shape = [size if random.random() < 0.7 else 1 for size in tokens][seed % 3 == 0 :]
    positions = random.integers(50, size=shape, dtype=random.choice([np.int32, np.int64]))
    interleaved = random.random() < 0.5
    out = run(framework, x, cos, sin, np.asarray(positions), interleaved=interleaved)
    assert (out.shape, out.dtype) == (x.shape, x.dtype)
    half_ulp = {2: 2.0**-8 if dtype == BF16 else 2.0**-11, 4: 2.0**-24}[x.itemsize]
    expected = by_complex_numbers(x, cos, sin, positions, interleaved)
    np.testing.assert_allclose(out.astype(float), expected, rtol=half_ulp, atol=1e-6)


def test_it_gives_the_bits_that_append_kv_stores(framework):
    k, (cos, sin) = normal(BF16, 1, 9, 2, 64), tables()
    cache = framework.place(np.zeros_like(k))
    options = {"seqlens_k": np.int32([9]), "rotary_cos": cos, "rotary_sin": sin}
    tileattn.append_kv(cache, None, framework.place(k), None, **framework.place_options(options))
    out = run(framework, k, cos, sin, np.arange(9))
    np.testing.assert_array_equal(out.view("u2"), framework.download(cache).view("u2"))


@pytest.mark.parametrize("position", [-1, 50, 2**32])
def test_a_position_outside_the_tables(framework, position):
    arguments = normal(BF16, 3, 2, 64), *tables(), np.int64([0, position, 49])
    if framework.on_gpu:
        is_nan = np.isnan(run(framework, *arguments).astype("f")).reshape(3, -1)
        assert is_nan[1].all()
        assert not is_nan[::2].any()
    else:
        with pytest.raises(ValueError, match=f"positions puts a token at {position}, but cos has"):
            run(framework, *arguments)


def test_no_tokens(framework):
    assert run(framework, normal(BF16, 2, 0, 2, 64), *tables(), np.int32([])).shape == (2, 0, 2, 64)


@pytest.mark.parametrize(
    ("changed", "error", "text"),
    [
        ({"x": np.zeros((3, 64), "f")}, ValueError, "x must have the 4 axes"),
        ({"x": np.zeros((3, 2, 64), "i")}, TypeError, "x has dtype int32"),
        ({"x": np.zeros((3, 2, 40), "f")}, ValueError, "cos has shape .* half of the head dim, 40"),
        ({"sin": tables(positions=9)[1]}, ValueError, "sin has shape"),
        ({"cos": tables(dtype="e")[0]}, TypeError, "cos has dtype fp16"),
        ({"positions": np.arange(4)}, ValueError, r"broadcast to the tokens of x, \(3,\)"),
        ({"positions": np.zeros((1, 3), int)}, ValueError, "broadcast to the tokens of x"),
        ({"positions": np.zeros(3, "f")}, TypeError, "positions has dtype float32"),
        ({"positions": 3}, TypeError, "positions is an int"),
        ({"interleaved": 1}, TypeError, "interleaved"),
    ],
)
def test_refusals(changed, error, text):
    cos, sin = tables()
    arguments = {"x": np.zeros((3, 2, 64), "f"), "cos": cos, "sin": sin, "positions": np.arange(3)}
    with pytest.raises(error, match=text):
        tileattn.apply_rope(**arguments | changed)


def test_a_gpu_refuses_a_head_dim_that_no_cache_has(gpu):
    with pytest.raises(ValueError, match="x "):
        run(gpu, normal(BF16, 3, 2, 52), *tables(), np.arange(3))


def test_it_compiles_and_is_for_inference_only(place):
    torch = place.torch
    x, *others = map(place.place, (normal(BF16, 2, 3, 2, 64), *tables(), np.int32([[4], [9]])))
    compiled = torch.compile(tileattn.apply_rope, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, *others), tileattn.apply_rope(x, *others))
    assert tileattn.apply_rope(*(each.to("meta") for each in (x, *others))).shape == x.shape
    with pytest.raises(ValueError, match="inference"):
        tileattn.apply_rope(x.requires_grad_(), *others)
