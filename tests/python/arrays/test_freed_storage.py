"""Tensors whose storage was freed or shrunk under them, as FSDP does to parameters."""

import random

import pytest

import tileattn

torch = pytest.importorskip("torch")

from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from tileattn import flash_attn  # noqa: E402
from tileattn.flash_attn import bert_padding  # noqa: E402
from tileattn.torch import route_sdpa, scaled_dot_product_attention  # noqa: E402


@pytest.fixture(params=["exchange", "views"], autouse=True)
def path(request, monkeypatch):
    if request.param == "views":
        monkeypatch.setattr("tileattn._arrays.torch_tensors.FRAMEWORK.exchange", None)


def with_offset(tensor):
    flat = tensor.flatten()
    return torch.cat([flat.new_zeros(64), flat])[64:].view(tensor.shape)


def with_a_strided_last_axis(tensor):
    return with_offset(torch.stack([tensor, tensor], dim=-1))[..., 1]


def rows(*shape):
    return torch.ones(*shape, 2, 64, dtype=torch.bfloat16)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def dense():
    return {name: rows(2, 5) for name in "qkv"} | {
        "bias": torch.zeros(5, 5),
        "sinks": torch.zeros(2, dtype=torch.float64),  # it is converted
        "alibi_slopes": torch.zeros(2),
        "mask": torch.ones(5, 5, dtype=torch.bool),
        "key_range": ints([0, 5], [1, 4]),
        "q_offset": ints(0, 0),
    }


def packed():
    return {name: rows(5) for name in "qkv"} | {f"cu_seqlens_{x}": ints(0, 5) for x in "qk"}


def cache(**others):
    return {"k_cache": rows(2, 16), "v_cache": rows(2, 16), **others}


def new_tokens():
    angles = {name: torch.ones(16, 8) for name in ("rotary_cos", "rotary_sin")}
    return {"k": rows(2, 1), "v": rows(2, 1), **angles}


def sdpa():
    tensors = {name: rows(3, 2, 2) for name in ("query", "key", "value")}
    return tensors | {"attn_mask": torch.zeros(2, 2)}


def under_autocast(function):
    def call(**tensors):
        with torch.autocast(tensors["q"].device.type, torch.float16):
            return function(**tensors)

    return call


def recorded(function):
    def call(**tensors):
        with FlopCounterMode(display=False):
            return function(**tensors)

    return call


PAGING = {"seqlens_k": ints(3, 4), "page_table": ints([1], [0])}
STEP = {"cache_seqlens": ints(3, 4), "cache_batch_idx": ints(1, 0), "cache_leftpad": ints(1, 0)}
CALLS = {
    "attention": (tileattn.attention, dense() | {"out": rows(2, 5)}),
    "autocast": (under_autocast(tileattn.attention), {name: rows(2, 5) for name in "qkv"}),
    "recorded": (recorded(tileattn.attention), dense() | {"out": rows(2, 5)}),
    "varlen": (tileattn.attention_varlen, packed()),
    "paged": (tileattn.attention_paged, cache(q=rows(2, 1), out=rows(2, 1), **PAGING)),
    "append": (tileattn.append_kv, cache(**new_tokens(), **PAGING)),
    "merge": (tileattn.merge, {"outs": rows(2, 1, 5), "lses": torch.zeros(2, 1, 2, 5)}),
    "merge a list": (
        lambda outs, lses: tileattn.merge([outs, outs], [lses, lses]),
        {"outs": rows(1, 5), "lses": torch.zeros(1, 2, 5)},
    ),
    "sdpa": (scaled_dot_product_attention, sdpa()),
    "routed": (route_sdpa()(torch.nn.functional.scaled_dot_product_attention), sdpa()),
    "qkvpacked": (
        flash_attn.flash_attn_qkvpacked_func,
        {"qkv": rows(2, 5, 3), "window_size": ints(2, 0), "softmax_scale": torch.ones(())},
    ),
    "blocks": (
        lambda **tensors: flash_attn.flash_attn_varlen_func(
            **tensors, max_seqlen_q=5, max_seqlen_k=5
        ),
        packed() | {"k": rows(1, 16), "v": rows(1, 16), "block_table": ints([0])},
    ),
    "kvcache": (flash_attn.flash_attn_with_kvcache, cache(q=rows(2, 1), **new_tokens(), **STEP)),
    "unpad": (
        bert_padding.unpad_input,
        {"hidden_states": rows(1, 2), "attention_mask": ints([1, 0])},
    ),
    "pad": (
        lambda **tensors: bert_padding.pad_input(**tensors, batch=1, seqlen=3),
        {"hidden_states": rows(2), "indices": ints(0, 2)},
    ),
}


@pytest.mark.parametrize("lay_out", [with_offset, with_a_strided_last_axis])
@pytest.mark.parametrize("call", CALLS)
def test_each_argument_is_named(call, lay_out, place):
    function, arguments = CALLS[call]
    for name in arguments:
        for is_freed in (True, False):
            placed = {key: with_offset(x.to(place.device)) for key, x in arguments.items()}
            placed[name] = lay_out(placed[name])
            storage = placed[name].untyped_storage()
            storage.resize_(0 if is_freed else storage.nbytes() - 1)
            with pytest.raises(ValueError, match=rf"^{name}\S* needs \d+ bytes of storage"):
                function(**placed)


@pytest.mark.parametrize("lay_out", [with_offset, with_a_strided_last_axis])
@pytest.mark.parametrize("name", [*dense(), "out", "d_out"])
def test_a_tensor_that_is_freed_before_the_backward(name, lay_out, place):
    arguments = {key: lay_out(x.to(place.device)) for key, x in dense().items()}
    arguments["q"] = arguments["q"].detach().requires_grad_()
    out = tileattn.attention(**arguments)
    tensors = arguments | {"out": out, "d_out": lay_out(torch.ones_like(out))}
    tensors[name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=rf"^{name} needs \d+ bytes of storage"):
        out.backward(tensors["d_out"])


@pytest.mark.parametrize("name", ["outs", "lses", "d_out"])
def test_a_part_that_is_freed_before_the_backward_of_a_merge(name):
    tensors = {"outs": rows(1, 5), "lses": torch.zeros(1, 2, 5), "d_out": rows(1, 5)}
    tensors = {key: with_offset(x).detach().requires_grad_() for key, x in tensors.items()}
    out, _ = tileattn.merge([tensors["outs"]] * 2, [tensors["lses"]] * 2)
    tensors[name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=rf"^{name} needs \d+ bytes of storage"):
        out.backward(tensors["d_out"])


def test_a_storage_that_is_filled_again_serves_the_backward():
    q, k = torch.randn(1, 5, 2, 8, requires_grad=True), with_offset(torch.randn(1, 5, 2, 8))
    (expected,) = torch.autograd.grad(tileattn.attention(q, k, k).sum(), q)
    out, storage = tileattn.attention(q, k, k), k.untyped_storage()
    contents = storage.clone()
    storage.resize_(0)
    storage.resize_(contents.nbytes())
    storage.copy_(contents)
    assert torch.equal(torch.autograd.grad(out.sum(), q)[0], expected)


def test_a_view_needs_exactly_the_bytes_up_to_its_last_element():
    rng = random.Random(0)
    for _ in range(50):
        shape = [rng.randint(1, 4) for _ in range(4)]
        strides = [rng.choice([0, 1, 1, 7, 40]) for _ in range(4)]
        positions = torch.arange(1000.0).as_strided(shape, strides, rng.randint(0, 9))
        expected = tileattn.attention(*[positions.contiguous()] * 3)
        needed = 4 * (int(positions.max()) + 1)
        positions.untyped_storage().resize_(needed)
        torch.testing.assert_close(tileattn.attention(*[positions] * 3), expected)
        positions.untyped_storage().resize_(needed - 1)
        with pytest.raises(ValueError, match=f"needs {needed} bytes .* has {needed - 1}"):
            tileattn.attention(*[positions] * 3)


def test_an_empty_tensor_needs_no_storage():
    keys = with_offset(rows(1, 0))
    keys.untyped_storage().resize_(0)
    assert not tileattn.attention(rows(1, 3), keys, keys).any()
