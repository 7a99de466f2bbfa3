"""A transformed call gives what plain calls give."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_cases import loss_of

from tileattn.jax import attention, dot_product_attention

needs_check_vma = pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="this jax is too old")


def shard_map(function, *, check_vma=True, **specs):
    if hasattr(jax, "shard_map"):
        return jax.shard_map(function, check_vma=check_vma, **specs)
    from jax.experimental import shard_map as experimental

    return experimental.shard_map(function, check_rep=False, **specs)


def stacked(results):
    return jax.tree.map(lambda *parts: np.stack(parts), *results)


def examples_of(place, name, batch):
    """Three values of an argument, along the first axis."""
    rng = place.rng
    return {
        "q": lambda: place.normal(3, batch, 9, 4, 16),
        "k": lambda: place.normal(3, batch, 13, 2, 16),
        "v": lambda: place.normal(3, batch, 13, 2, 16),
        "bias": lambda: place.normal(3, 4, 9, 13),
        "sinks": lambda: place.normal(3, 4),
        "mask": lambda: jnp.asarray(rng.random((3, batch, 1, 9, 13)) < 0.8),
        "alibi_slopes": lambda: jnp.asarray(rng.random((3, 4), np.float32)),
        "q_offset": lambda: jnp.array([0, 2, 7]),
        "key_range": lambda: jnp.asarray(rng.integers([0, 6], [3, 13], (3, batch, 2), np.int32)),
        "dropout_rng": lambda: jax.random.split(jax.random.PRNGKey(0), 3),
    }[name]()


@pytest.mark.parametrize(
    ("batch", "mapped", "shared", "is_one_call"),
    [
        (2, "q k v", "", True),
        (2, "q", "k v alibi_slopes q_offset key_range", True),
        (2, "k mask alibi_slopes q_offset key_range", "q v", True),
        (1, "q k v", "bias mask", True),
        (1, "bias", "q k v", True),
        (2, "q k v bias", "", False),
        (2, "q k v", "bias mask sinks", False),
        (2, "sinks", "q k v", False),
        (2, "q", "k v dropout_rng", False),
        (2, "dropout_rng", "q k v", False),
    ],
)
def test_vmap_of_grad_and_grad_of_vmap(place, batch, mapped, shared, is_one_call):
    mapped = {name: examples_of(place, name, batch) for name in mapped.split()}
    shared = {name: examples_of(place, name, batch)[0] for name in shared.split()}
    learnt = [name for name in (*mapped, *shared) if name in ("q", "k", "v", "bias", "sinks")]

    def loss(weights, others):
        dropout = 0.25 if "dropout_rng" in others else 0
        out = attention(**weights, **others, causal=True, dropout=dropout)
        return loss_of(out), out

    def split(arrays):
        others = dict(arrays)
        return {name: others.pop(name) for name in learnt}, others

    def example(arrays):
        return jax.grad(loss, has_aux=True)(*split(shared | arrays))

    one = jax.jit(example)
    expected = stacked([one({name: x[n] for name, x in mapped.items()}) for n in range(3)])
    last = {name: jnp.moveaxis(x, 0, -1) for name, x in mapped.items()}
    all_at_once = jax.jit(jax.vmap(example, in_axes=-1))
    place.assert_close(all_at_once(last), expected)
    assert ("scan[" not in str(jax.make_jaxpr(all_at_once)(last))) == is_one_call

    def total(weights, others):
        axes = split({name: 0 if name in mapped else None for name in mapped | shared})
        return jax.vmap(loss, in_axes=axes)(weights, others)[0].sum()

    summed = {name: x if name in mapped else x.sum(0) for name, x in expected[0].items()}
    place.assert_close(jax.jit(jax.grad(total))(*split(mapped | shared)), summed)


def test_vmap_over_a_batch_of_one_with_its_own_options(place):
    q, k = place.normal(3, 1, 5, 4, 8), place.normal(1, 5, 2, 8)
    options = {"causal": True, "q_offset": jnp.array([1]), "alibi_slopes": jnp.ones((1, 4)) / 4}
    attend = functools.partial(attention, k=k, v=k, **options)
    np.testing.assert_array_equal(jax.vmap(attend)(q), stacked([attend(each) for each in q]))


def test_vmap_over_fp8_scales_and_key_indices(place):
    q, k, v = place.qkv(2, dim=64)
    k, v = k.astype(jnp.float8_e4m3fn), v.astype(jnp.float8_e4m3fn)
    scales = jnp.asarray(place.rng.random((3, 2), np.float32))
    indices = jnp.asarray(place.rng.integers(0, 13, (3, 2, 9, 5), np.int32))

    def scaled(scale):
        return attention(q, k, v, k_scale=scale, v_scale=scales[:2])

    def sparse(indices):
        return attention(q, k.astype(q.dtype), v.astype(q.dtype), key_indices=indices)

    for call, mapped in ((scaled, scales), (sparse, indices)):
        place.assert_close(jax.vmap(call)(mapped), stacked(list(map(call, mapped))))


def test_nested_vmaps_over_calls_without_a_batch(place):
    q, k, v = place.qkv(2, 3)
    call = functools.partial(dot_product_attention, is_causal=True)
    place.assert_close(jax.vmap(jax.vmap(call))(q, k, v), stacked(list(map(call, q, k, v))))


def test_one_forward_serves_many_cotangents(place):
    """In 16 bits, the saved state has both of its parts."""
    place.dtype = "bfloat16"
    out, pull_back = jax.vjp(attention, *place.qkv(2))
    cotangents = place.normal(3, *out.shape)
    place.assert_close(jax.vmap(pull_back)(cotangents), stacked(list(map(pull_back, cotangents))))


def test_checkpointed_layers_in_a_scan(place):
    q, k, v = place.qkv(2)
    sinks = place.normal(3, 4)

    def layer(x, sinks):
        return attention(x, k, v, sinks=sinks), None

    def scanned(q, sinks):
        return loss_of(jax.lax.scan(jax.checkpoint(layer), q, sinks)[0])

    def unrolled(q, sinks):
        return loss_of(functools.reduce(lambda x, row: layer(x, row)[0], sinks, q))

    place.assert_close(*(jax.jit(jax.grad(f, (0, 1)))(q, sinks) for f in (scanned, unrolled)))


def mesh_of(place):
    shape = (2, 2) if len(place.devices) >= 4 else (1, 1)
    return Mesh(np.reshape(place.devices[: np.prod(shape)], shape), ("batch", "heads"))


@pytest.mark.parametrize("checks", [pytest.param(True, marks=needs_check_vma), False])
def test_shard_map_sums_the_gradients_of_shared_arrays(place, checks):
    arrays = (*place.qkv(4), place.normal(9, 13), place.normal(4))
    rows = P("batch", None, "heads")

    def call(q, k, v, bias, sinks):
        return attention(q, k, v, bias=bias, sinks=sinks, causal=True, return_lse=True)

    sharded = shard_map(
        call,
        mesh=mesh_of(place),
        in_specs=(rows, rows, rows, P(), P("heads")),
        out_specs=(rows, P("batch", "heads")),
        check_vma=checks,
    )

    def with_gradients(function):
        gradients = jax.grad(lambda arrays: loss_of(function(*arrays)))
        return jax.jit(lambda arrays: (function(*arrays), gradients(arrays)))(arrays)

    place.assert_close(with_gradients(sharded), with_gradients(call))


def test_vmap_and_grad_inside_shard_map(place):
    q, k, v = place.qkv(4)
    call = jax.vmap(jax.grad(lambda q: loss_of(dot_product_attention(q, k[0], v[0]))))
    sharded = shard_map(call, mesh=mesh_of(place), in_specs=P("batch"), out_specs=P("batch"))
    place.assert_close(jax.jit(sharded)(q), call(q))


@needs_check_vma
def test_shard_map_knows_that_the_result_varies(place):
    q, k, v = place.qkv(2)
    claims_replication = shard_map(
        lambda v: attention(q[:1], k[:1], v[:1]),
        mesh=mesh_of(place),
        in_specs=P("batch"),
        out_specs=P(),
    )
    with pytest.raises(ValueError, match="replicat"):
        jax.jit(claims_replication)(v)


def test_automatically_sharded_inputs_give_the_same_result(place):
    arrays = place.qkv(4)
    sharded = jax.device_put(arrays, NamedSharding(mesh_of(place), P("batch", None, "heads")))
    place.assert_close(jax.jit(attention)(*sharded), attention(*arrays))


@pytest.mark.skipif(not hasattr(jax, "set_mesh"), reason="this jax has no explicit sharding")
def test_explicitly_sharded_inputs_need_shard_map():
    mesh = Mesh(jax.devices("cpu"), ("batch",), axis_types=(jax.sharding.AxisType.Explicit,))
    x = np.random.default_rng(0).standard_normal((4, 8, 2, 16), np.float32)
    with jax.default_device(mesh.devices[0]):
        gradient = jax.grad(lambda x: attention(x, x, x).sum())
        expected = gradient(x)
    with jax.set_mesh(mesh):
        np.testing.assert_allclose(jax.jit(gradient)(jax.device_put(x, P())), expected, atol=1e-5)
        sharded = jax.device_put(x, P("batch"))
        with pytest.raises(ValueError, match=r"q is sharded .* jax\.shard_map"):
            jax.jit(gradient)(sharded)
        got = jax.jit(shard_map(gradient, out_specs=P("batch")))(sharded)
    np.testing.assert_allclose(got, expected, atol=1e-5)
