"""The error beside FlashAttention-2's, and the exactness of a dominant key that it rests on."""

import math

import numpy as np
import pytest
import reference
from backends import random_inputs, random_upstream

import tileattn
from tileattn import _core

KEYS = 3000


@pytest.mark.gpu
@pytest.mark.parametrize("config", [None, "ampere"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_no_error_is_more_than_3_percent_above_flash_attention_2s(cuda, dtype, config):
    from tileattn._bench import accuracy, accuracy_cases

    for case in accuracy_cases.synthetic_cases(getattr(cuda.torch, dtype), "cuda"):
        if config and case.q.shape[1] == 1:
            continue  # every GPU gives this to the decode kernel, unless a family is named
        for name, (own, peer) in accuracy.errors(case, {"config": config}).items():
            assert own <= 1.03 * peer or not math.isfinite(peer), f"{name} of {case.name}"


@pytest.mark.parametrize("dim", [64, 96, 128, 192, 256, 512])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_gradients_are_as_if_each_operand_were_rounded_once(gpu, family, dtype, dim):
    """One more rounding would add a fifth to the error."""
    q, k, v = random_inputs(dtype, batch=1, seq_q=128, seq_k=128, heads=1, dim=dim)
    d_out, _ = random_upstream(q, v)
    exact = reference.gradients(q, k, v, d_out)
    ideal = reference.gradients(q, k, v, d_out, round_results=q.dtype.type)
    for name, own in gpu.of_family(family).run_backward(q, k, v, d_out).items():
        own_error, ideal_error = (
            np.linalg.norm(each.astype(q.dtype).astype(float) - exact[name])
            for each in (own, ideal[name])
        )
        assert own_error <= 1.03 * ideal_error, name


@pytest.mark.parametrize("seq_q", [1, 130])
@pytest.mark.parametrize("key", [0, 1111, KEYS - 1])
@pytest.mark.parametrize("level", [0, -40], ids=["positive", "negative"])
@pytest.mark.parametrize("family", [None, "ampere"])
def test_a_dominant_key_among_flat_ones_gives_its_value_exactly(gpu, family, seq_q, key, level):
    """A P that was not 1 would round, and move some entries by a last place."""
    q, k, v = random_inputs("bf16", batch=1, seq_q=seq_q, seq_k=KEYS, heads=4, kv_heads=4)
    q[..., 0], k[..., 0] = 8, level
    k[:, key, :, 0] += 25
    v[:, key] = np.resize(np.linspace(1.5, 2, 64), v[:, key].shape)
    out, _ = gpu.of_family(family).run(q, k, v)
    np.testing.assert_array_equal(out, np.broadcast_to(v[:, key : key + 1], out.shape))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_rows_that_grow_sharp_after_a_flat_start(gpu, dtype):
    """Keys are walked backwards."""
    q, k, v = random_inputs(dtype, batch=1, seq_q=130, seq_k=KEYS)
    growth = np.clip((1500 - np.arange(KEYS, dtype=np.float32)) / 50, 1, None)
    gpu.check(q, (k * growth[:, None, None]).astype(k.dtype), v, gaussian=False)


@pytest.mark.parametrize("causal", [False, True])
def test_the_ampere_family_adds_long_fp16_rows_in_segments(gpu, causal):
    inputs = random_inputs("fp16", batch=1, seq_q=20, seq_k=17000, heads=1, dim=32)
    gpu.of_family("ampere")
    plans = _core.logged_plans(lambda: gpu.check_backward(*inputs, causal=causal))
    assert [sum("_long_" in name for name in plan.kernels) for plan in plans] == [1, 1]
    gpu.check(*inputs, causal=causal)


def test_the_hopper_family_adds_a_long_fp16_d_q_of_wide_heads_in_parts(gpu):
    inputs = random_inputs("fp16", batch=1, seq_q=4, seq_k=16500, heads=1, dim=192)
    gpu.of_family("hopper")
    plans = _core.logged_plans(lambda: gpu.check_backward(*inputs))
    assert any("queries_long_" in name for name in plans[-1].kernels)


@pytest.mark.gpu
def test_a_large_group_does_not_lengthen_the_sums_of_d_k_and_d_v(cuda):
    """Its 262,144 queries would cost them a third more error than a single head's."""
    torch = cuda.torch
    generator = torch.Generator("cuda").manual_seed(0)
    q, d_out, k, v = (
        torch.randn(1, 16384, heads, 64, device="cuda", generator=generator).half()
        for heads in (16, 16, 1, 1)
    )

    def gradients(heads):
        leaves = [each.detach().requires_grad_() for each in (k, v)]
        out = tileattn.attention(q[:, :, heads], *leaves)
        return torch.stack(torch.autograd.grad(out, leaves, d_out[:, :, heads])).double()

    by_head = sum(gradients(slice(head, head + 1)) for head in range(16))
    two_roundings_and_a_little = 3.6e-4
    assert (gradients(slice(None)) - by_head).norm() < two_roundings_and_a_little * by_head.norm()


def test_the_splits_of_d_v_are_rounded_once(gpu):
    """Queries whose terms nearly cancel would magnify the rounding of each split."""
    q, k, v = random_inputs("bf16", batch=1, seq_q=2048, seq_k=128, heads=1)
    q[:] = 0  # so that P is exactly 1/128
    d_out, _ = random_upstream(q, v)
    d_out[:, 1024:] = -d_out[:, 1023::-1]
    d_out[:, 0] = 0
    expected = d_out.astype(np.float64).sum(axis=1, keepdims=True) / 128
    d_v = gpu.run_backward(q, k, v, d_out)["d_v"].astype(np.float64)
    np.testing.assert_allclose(d_v, np.broadcast_to(expected, d_v.shape), rtol=2**-8, atol=1e-6)
