"""tileattn.jax.dot_product_attention against jax.nn's."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tileattn.jax import dot_product_attention

PARAMETERS = inspect.signature(jax.nn.dot_product_attention).parameters


def test_the_signature_is_that_of_jax():
    ours = inspect.signature(dot_product_attention).parameters
    assert [name for name in ours if name in PARAMETERS] == list(PARAMETERS)
    for name, theirs in PARAMETERS.items():
        assert (ours[name].kind, ours[name].default) == (theirs.kind, theirs.default)


def reference(query, key, value, bias=None, **options):
    """Old releases ignore a lone window, and zero padded queries only if given both lengths."""
    if "return_residual" not in PARAMETERS:
        all_keys = np.full(len(key) if key.ndim == 4 else 1, key.shape[-3], np.int32)
        options.setdefault("key_value_seq_lengths", all_keys)
    return jax.nn.dot_product_attention(query, key, value, bias, **options)


def drawn_call(place):
    rng = place.rng
    batch = [(), (1,), (3,)][rng.integers(3)]
    seq_q, seq_k = (int(n) for n in rng.integers(1, 140, 2))
    kv_heads, dim = int(rng.choice([1, 2, 4])), int(rng.choice([20, 64]))
    arrays = place.qkv(*batch, seq_q=seq_q, seq_k=seq_k, kv_heads=kv_heads, dim=dim)

    def per_score():
        shape = [n if rng.random() < 0.7 else 1 for n in (*batch, 4, seq_q, seq_k)]
        return shape[rng.integers(2) :]

    if rng.random() < 0.4:
        arrays += (place.normal(*per_score()),)
    choices = {
        "mask": rng.random(per_score()) < 0.6,
        "scale": 0.2,
        "is_causal": True,
        "query_seq_lengths": rng.integers(0, seq_q + 3, batch or 1, np.int32),
        "key_value_seq_lengths": rng.integers(-seq_k // 4, seq_k + 3, batch or 1, np.int32),
        "local_window_size": [4, (9, 0), (0, 30)][rng.integers(3)],
    }
    return arrays, {name: value for name, value in choices.items() if rng.random() < 0.4}


def with_gradients(function, arrays, d_out):
    out, pull_back = jax.vjp(function, *arrays)
    return out, pull_back(d_out.astype(out.dtype))


def exactly(function, *arrays):
    with jax.default_matmul_precision("highest"):
        return jax.jit(function)(*jax.tree.map(lambda x: x.astype(jnp.float32), arrays))


@pytest.mark.parametrize("seed", range(36))
def test_results_and_gradients_match_jax(place, seed):
    place.seed(seed)
    place.dtype = place.dtypes[seed % len(place.dtypes)]
    arrays, options = drawn_call(place)
    d_out = place.normal(*arrays[0].shape)
    ours, theirs = (
        functools.partial(with_gradients, functools.partial(function, **options))
        for function in (dot_product_attention, reference)
    )
    got = jax.jit(ours)(arrays, d_out)
    assert got[0].dtype == arrays[0].dtype
    place.assert_close(got, exactly(theirs, arrays, d_out))


@pytest.mark.skipif("return_residual" not in PARAMETERS, reason="this jax has no return_residual")
@pytest.mark.parametrize("seed", range(100, 112))
def test_the_residual_matches_jax(place, seed):
    place.seed(seed)
    arrays, options = drawn_call(place)
    ours, theirs = (
        functools.partial(function, **options, return_residual=True)
        for function in (dot_product_attention, reference)
    )
    got, expected = jax.jit(ours)(*arrays)[1], exactly(theirs, *arrays)[1]
    assert got.dtype == arrays[0].dtype
    is_hidden = np.asarray(expected < -1e30)
    np.testing.assert_array_equal(got[is_hidden], expected.astype(got.dtype)[is_hidden])
    place.assert_close(got[~is_hidden], expected[~is_hidden])


def test_the_residual_has_no_gradient(place):
    q, k, v = place.qkv(2)
    gradient = jax.grad(lambda q: dot_product_attention(q, k, v, return_residual=True)[1].sum())
    assert not gradient(q).any()


X = np.zeros((2, 8, 4, 16), np.float16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"key": X[:1]}, "key has shape .* those of query"),
        ({"local_window_size": -1}, "local_window_size's left side"),
        ({"query_seq_lengths": np.ones(3, np.int32)}, "query_seq_lengths is int32 of shape"),
        ({"key_value_seq_lengths": np.ones(2, np.float32)}, "key_value_seq_lengths is float32"),
        ({"implementation": "triton"}, "implementation is 'triton'"),
    ],
)
def test_refusals_use_the_names_of_jax(arguments, message):
    arguments = {"query": X, "key": X, "value": X, **arguments}
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: dot_product_attention(**arguments))
