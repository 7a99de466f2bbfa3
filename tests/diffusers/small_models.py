"""Small random transformers of diffusers, each with the arguments of one call."""

import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel

BATCH, TEXT_TOKENS, IMAGE_TOKENS = 2, 6, 16


def flux():
    torch.manual_seed(0)
    model = FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=8, pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )  # fmt: skip
    return model, {
        "hidden_states": torch.randn(BATCH, IMAGE_TOKENS, 4),
        "encoder_hidden_states": torch.randn(BATCH, TEXT_TOKENS, 8),
        "pooled_projections": torch.randn(BATCH, 8),
        "timestep": torch.rand(BATCH),
        "img_ids": torch.randint(8, (IMAGE_TOKENS, 3)).float(),
        "txt_ids": torch.zeros(TEXT_TOKENS, 3),
    }


def padded_flux():
    model, inputs = flux()
    keep = torch.ones(BATCH, TEXT_TOKENS + IMAGE_TOKENS, dtype=torch.bool)
    keep[0, 2:TEXT_TOKENS] = False
    return model, inputs | {"joint_attention_kwargs": {"attention_mask": keep}}


def wan():
    torch.manual_seed(0)
    model = WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=24, in_channels=4, out_channels=4, text_dim=8,
        freq_dim=16, ffn_dim=32, num_layers=2, rope_max_seq_len=16,
    )  # fmt: skip
    return model, {
        "hidden_states": torch.randn(BATCH, 4, 3, 4, 8),
        "encoder_hidden_states": torch.randn(BATCH, TEXT_TOKENS, 8),
        "timestep": torch.tensor([10, 700]),
    }


def step(model, inputs, run=None):
    """The output, and all gradients of the parameters in one vector."""
    model.zero_grad()
    out = (model if run is None else run)(**inputs, return_dict=False)[0]
    out.float().square().sum().backward()
    return out.detach(), torch.cat([x.grad.flatten() for x in model.parameters()])


def error_of(actual, expected):
    return float((actual.cpu().float() - expected).norm() / expected.norm())


def assert_agree(actual, expected):
    errors = [error_of(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(error < 1e-5 for error in errors), errors
