"""tileattn.jax.attention against the float64 reference, and its refusals."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_cases import loss_of

import tileattn
from tileattn._bench.reference import Reference
from tileattn.jax import attention
from tileattn.jax._attention import _seed_from


def drawn_options(place, batch, heads, seq_q, seq_k):
    rng = place.rng

    def broadcast_shape():
        return [n if rng.random() < 0.6 else 1 for n in (batch, heads, seq_q, seq_k)][
            rng.integers(3) :
        ]

    def logits(*shape):
        return place.normal(*shape, dtype=rng.choice([place.dtype, "float32"]))

    choices = {
        "causal": True,
        "window": [(5, 2), (None, 3), (0, None)][rng.integers(3)],
        "scale": 0.2,
        "softcap": 3.0,
        "alibi_slopes": rng.random((batch, heads)[rng.integers(2) :], np.float32) / 8,
        "sinks": logits(heads),
        "bias": logits(*broadcast_shape()),
        "mask": rng.random(broadcast_shape()) < 0.8,
        "q_offset": [0, np.array(2, np.int32), rng.integers(-3, 9, batch, np.int32)][
            rng.integers(3)
        ],
        "key_range": np.sort(rng.integers(0, seq_k + 1, (batch, 2), np.int32)),
    }
    return {name: value for name, value in choices.items() if rng.random() < 0.35}


def reference_of(*arrays, **options):
    return Reference(
        *map(np.asarray, arrays),
        **{name: np.asarray(x) if isinstance(x, jax.Array) else x for name, x in options.items()},
    )


def summed_to(shape, terms):
    kept = (1,) * (terms.ndim - len(shape)) + shape
    return terms.sum(tuple(axis for axis, size in enumerate(kept) if size == 1)).reshape(shape)


@pytest.mark.parametrize("seed", range(24))
def test_results_and_gradients_match_the_reference(place, seed):
    place.seed(seed)
    place.dtype = place.dtypes[seed % len(place.dtypes)]
    batch, seq_q, seq_k = (int(place.rng.integers(1, most)) for most in (4, 150, 200))
    dim, dim_v = [(64, 64), (20, 12), (32, 64), (128, 128)][seed // 3 % 4]
    q, k, v = place.qkv(batch, seq_q=seq_q, seq_k=seq_k, dim=dim, dim_v=dim_v)
    options = drawn_options(place, batch, 4, seq_q, seq_k)
    learnt = {"q": q, "k": k, "v": v} | {n: options[n] for n in ("bias", "sinks") if n in options}
    d_out, d_lse = (
        place.normal(batch, seq_q, 4, dim_v),
        place.normal(batch, 4, seq_q, dtype="float32"),
    )

    @jax.jit
    def run(learnt):
        call = functools.partial(attention, **options, deterministic=seed % 2 == 0, return_lse=True)
        results, pull_back = jax.vjp(lambda arrays: call(**arrays), learnt)
        return results, pull_back((d_out, d_lse))[0]

    (out, lse), gradients = run(learnt)
    reference = reference_of(q, k, v, **options)
    expected = reference.gradients(np.asarray(d_out), np.asarray(d_lse))
    assert (out.dtype, lse.dtype) == (q.dtype, jnp.float32)
    place.assert_close((out, lse), (reference.out, reference.lse))
    place.assert_close(
        gradients, {n: summed_to(x.shape, expected[f"d_{n}"]) for n, x in learnt.items()}
    )
    assert all(gradients[name].dtype == learnt[name].dtype for name in learnt)


def test_it_has_the_arguments_of_tileattn_attention():
    ours, theirs = (set(inspect.signature(f).parameters) for f in (attention, tileattn.attention))
    assert ours - theirs == {"dropout_rng"}
    assert theirs - ours == {"score_mod", "mask_mod", "block_mask", "out"}


def test_eager_calls_and_one_array_as_q_k_and_v(place):
    x = place.normal(2, 40, 2, 64)
    expected = reference_of(x, x, x, causal=True)
    place.assert_close(attention(x, x, x, causal=True, config="ampere"), expected.out)
    with jax.disable_jit():
        out, pull_back = jax.vjp(lambda x: attention(x, x, x, causal=True), x)
        (gradient,) = pull_back(x)
    place.assert_close(out, expected.out)
    place.assert_close(gradient, sum(expected.gradients(np.asarray(x))[f"d_{n}"] for n in "qkv"))


def test_a_decode_step_with_a_traced_position(place):
    q, k, v = place.qkv(1, seq_q=1, seq_k=4096, kv_heads=1, dim=64)
    step = jax.jit(lambda p: attention(q, k, v, causal=True, q_offset=p))
    for position in (7, 4000):
        expected = reference_of(q, k, v, causal=True, q_offset=position).out
        place.assert_close(step(position), expected)


def test_dropout_follows_its_key(place):
    q, k, v = place.qkv(2)
    for key in (jax.random.key(1), jax.random.PRNGKey(2)):
        out, pull_back = jax.vjp(
            functools.partial(attention, dropout=0.3, dropout_rng=key), q, k, v
        )
        expected = reference_of(q, k, v, dropout=0.3, seed=np.array(_seed_from(key)).view(np.int64))
        gradients = expected.gradients(np.asarray(q))
        place.assert_close(out, expected.out)
        place.assert_close(pull_back(q), tuple(gradients[f"d_{name}"] for name in "qkv"))


def test_key_indices_and_max_scores(place):
    q, k, v = place.qkv(2, dim=64)
    indices = place.rng.integers(-1, 13, (2, 9, 5), np.int32)
    expected = reference_of(q, k, v, key_indices=indices)
    results = attention(q, k, v, key_indices=indices, return_max_scores=True)
    place.assert_close(results, (expected.out, expected.max_scores))
    assert not jax.grad(lambda q: attention(q, k, v, return_max_scores=True)[1].sum())(q).any()


def test_fp8_keys_and_values(place):
    q, k, v = place.qkv(2, dim=24)
    k, v = k.astype(jnp.float8_e4m3fn), v.astype(jnp.float8_e4m3fn)
    out = attention(q, k, v, k_scale=0.5, v_scale=jnp.array([2.0, 2.0]))
    place.assert_close(out, reference_of(q, k.astype(q.dtype) / 2, v.astype(q.dtype) * 2).out)
    assert attention(q.astype(k.dtype), k, v).dtype == jnp.bfloat16


def test_a_bias_of_another_dtype_gets_its_gradient_in_that(place):
    q, k, v = place.qkv(2)
    bias = place.normal(9, 13, dtype="bfloat16")
    gradient = jax.grad(lambda bias: loss_of(attention(q, k, v, bias=bias)))
    assert gradient(bias).dtype == jnp.bfloat16
    place.dtype = "bfloat16"
    place.assert_close(gradient(bias), gradient(bias.astype(jnp.float32)))


def test_a_constant_bias_costs_no_gradient(place):
    q, k, v = place.qkv(2)
    gradient = jax.grad(lambda q, bias: attention(q, k, v, bias=bias).sum())
    program = str(jax.make_jaxpr(gradient)(q, place.normal(9, 13)))
    assert "'d_q'" in program
    assert "'d_bias'" not in program


@pytest.mark.parametrize(("batch", "seq_q", "seq_k"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_axes(place, batch, seq_q, seq_k):
    q, k, v = place.qkv(batch, seq_q=seq_q, seq_k=seq_k)
    out, pull_back = jax.vjp(attention, q, k, v)
    place.assert_close((out, *pull_back(q)), tuple(map(jnp.zeros_like, (q, q, k, v))))


X = np.zeros((2, 8, 4, 16), np.float16)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"q": X[0]}, ValueError, "q must have the 4 axes"),
        ({"k": X[:, :, :3], "v": X[:, :, :3]}, ValueError, "not a multiple"),
        ({"v": X.astype(np.float32)}, TypeError, "v has dtype"),
        ({"q": X.astype(np.int32)}, TypeError, "q has dtype int32"),
        ({"k": [1.0]}, TypeError, "k is a list"),
        ({"mask": np.ones((8, 8), np.float32)}, TypeError, "additive mask as bias"),
        ({"bias": np.ones((3, 8), np.float32)}, ValueError, "bias has shape"),
        ({"window": (-1, 0)}, ValueError, "window's left side"),
        ({"causal": None}, TypeError, "causal is None"),
        ({"softcap": 0.0}, ValueError, "softcap is 0"),
        ({"q_offset": 1.5}, TypeError, "q_offset is 1.5"),
        ({"dropout": 0.1}, ValueError, "dropout_rng"),
        ({"config": "volta"}, ValueError, "volta"),
    ],
)
def test_refusals_come_at_trace_time(arguments, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: attention(**{"q": X, "k": X, "v": X, **arguments}))


def test_a_traced_number_is_refused():
    with pytest.raises(TypeError, match="scale is traced"):
        jax.eval_shape(lambda scale: attention(X, X, X, scale=scale), 0.5)


def test_missing_derivatives_are_refused():
    def trace_gradient(call, argument):
        jax.eval_shape(jax.grad(lambda x: call(x).sum()), argument)

    with pytest.raises(ValueError, match="alibi_slopes gets no gradient"):
        trace_gradient(lambda x: attention(X, X, X, alibi_slopes=x), np.ones(4, np.float32))
    with pytest.raises(ValueError, match=r"key_indices .* inference only"):
        trace_gradient(lambda q: attention(q, X, X, key_indices=np.zeros((2, 8, 1), np.int32)), X)
    with pytest.raises(TypeError, match="inference only"):
        trace_gradient(lambda q: attention(q, *[X.astype(jnp.float8_e4m3fn)] * 2), X)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        trace_gradient(jax.grad(lambda q: attention(q, X, X).sum()), X)


def test_a_fault_in_the_data_is_raised_by_the_run():
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(Exception, match="key_indices"):
        attention(X, X, X, key_indices=np.full((2, 8, 1), 8, np.int32)).block_until_ready()


@pytest.mark.parametrize("place", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_gpu_refuses_float32_before_it_runs(place):
    with pytest.raises(TypeError, match="the GPU takes fp16 and bf16"):
        jax.jit(attention).lower(*[place.normal(1, 8, 2, 16, dtype="float32")] * 3)
