"""What torch keeps beside a tensor's memory, with and without DLPack's exchange table."""

import numpy as np
import pytest

import tileattn

torch = pytest.importorskip("torch")


@pytest.fixture(params=["exchange", "views"])
def x(request, monkeypatch):
    if request.param == "views":
        monkeypatch.setattr("tileattn._arrays.torch_tensors.FRAMEWORK.exchange", None)
    return torch.randn(2, 9, 2, 16, generator=torch.Generator().manual_seed(0))


def test_matches_sdpa_and_is_contiguous(x):
    q = x.transpose(1, 2)
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
    out = tileattn.attention(q, q, q, causal=True)
    assert out.is_contiguous()
    torch.testing.assert_close(out, expected.transpose(1, 2))


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x: x.numpy(), TypeError, "k is a numpy.ndarray"),
        (lambda x: x.double(), TypeError, "k has dtype float64"),
        (lambda x: x.to_sparse(), TypeError, "k is a sparse_coo tensor"),
        (lambda x: x.to("meta"), ValueError, "k is on meta"),
        (lambda x: x[None], ValueError, "k must have at most 4 axes"),
        (lambda x: x.sum(), ValueError, "k must have the 4 axes"),
    ],
)
def test_bad_tensors_are_named(x, spoil, error, message):
    with pytest.raises(error, match=message):
        tileattn.attention(x, spoil(x), x)


def test_parameters_work_without_grad_mode(x):
    with torch.no_grad():
        out = tileattn.attention(torch.nn.Parameter(x), x, x)
    assert torch.equal(out, tileattn.attention(x, x, x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_dual_tensors_are_refused(x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x.clone(), x)
        with pytest.raises(ValueError, match="v carries a forward-mode tangent"):
            tileattn.attention(x, x, dual)


def test_vmap(x):
    out = torch.vmap(tileattn.attention)(x[None], x[None], x[None])
    assert torch.equal(out[0], tileattn.attention(x, x, x))


def test_lazy_negation(x):
    expected = tileattn.attention(x, x, -x)
    assert torch.equal(tileattn.attention(x, x, torch._neg_view(x)), expected)
    out = torch._neg_view(torch.empty_like(x))
    assert torch.equal(tileattn.attention(x, x, -x, out=out), expected)


@pytest.mark.parametrize("step", [1, 2])
def test_out_gets_a_new_version(x, step):
    out = torch.empty(2, 9, 2, 16 * step)[..., ::step]
    version = out._version
    assert tileattn.attention(x, x, x, out=out) is out
    assert out._version > version


def test_inference_tensor_as_out(x):
    with torch.inference_mode():
        out = tileattn.attention(x, x, x, out=torch.empty_like(x))
    np.testing.assert_array_equal(out.numpy(), tileattn.attention(x, x, x).numpy())
    with pytest.raises(ValueError, match="out is an inference tensor"):
        tileattn.attention(x, x, x, out=out)


def test_config_takes_torch_dtypes():
    assert tileattn.Config(dtype=torch.bfloat16).dtype == "bf16"
