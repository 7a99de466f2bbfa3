"""A vision tower attends to all its windows in one call a layer."""

import inspect

import pytest
from models import COMMON, kernel_calls, relative_error, torch, transformers, with_tileattn

ROUNDING = 2e-5  # of float32, through a whole model
IMAGE, DEPTH = 127, 3
GRIDS = torch.tensor([[1, 6, 8], [1, 4, 2]])
PATCHES = int(GRIDS.prod(1).sum())


@pytest.fixture(scope="module")
def eager():
    torch.manual_seed(0)
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    vision = {"depth": DEPTH, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "patch_size": 2, "window_size": 8, "initializer_range": 0.2}
    config = transformers.Qwen2_5_VLConfig(
        text_config=COMMON | {"num_key_value_heads": 2, "rope_parameters": rope},
        vision_config=vision | {"fullatt_block_indexes": [1]},
        image_token_id=IMAGE,
    )
    return transformers.AutoModel.from_config(config, attn_implementation="eager")


def inputs(device="cpu"):
    tokens = torch.tensor([[5, *[IMAGE] * 12, 6, 7, *[IMAGE] * 2, 8]])
    pixels = torch.randn(PATCHES, 24, generator=torch.Generator().manual_seed(1))
    given = {"input_ids": tokens, "pixel_values": pixels, "image_grid_thw": GRIDS}
    given["mm_token_type_ids"] = (tokens == IMAGE).int()
    return {name: x.to(device) for name, x in given.items()}


@pytest.mark.parametrize("checkpoints", [False, True])
def test_results_and_gradients_are_those_of_eager_attention(eager, checkpoints):
    model = with_tileattn(eager).train()
    if checkpoints:
        model.gradient_checkpointing_enable()
    with kernel_calls() as calls:
        out = model(**inputs(), use_cache=False)[0]
    assert calls == {"attention_varlen": DEPTH, "attention": COMMON["num_hidden_layers"]}
    expected = eager(**inputs())[0]
    assert relative_error(out, expected) < ROUNDING
    gradients = [
        torch.autograd.grad(result.sin().sum(), each.visual.blocks[0].attn.qkv.weight)[0]
        for each, result in [(model, out), (eager, expected)]
    ]
    assert relative_error(*gradients) < ROUNDING


@pytest.mark.parametrize("text", ["tileattn", "eager"])
def test_the_packing_of_the_text_does_not_reach_the_tower(eager, text):
    model = with_tileattn(eager)
    model.set_attn_implementation({"": text, "text_config": text, "vision_config": "tileattn"})
    offsets = torch.tensor([0, 18], dtype=torch.int32)
    packing = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    with kernel_calls(allows_full_masks=text == "eager") as calls:
        out = model(**inputs(), **packing, max_length_q=18, max_length_k=18)[0]
    assert calls["attention_varlen"] >= DEPTH
    assert relative_error(out, eager(**inputs())[0]) < ROUNDING


def test_the_rest_of_the_file_gets_the_answer_of_transformers(eager):
    model = with_tileattn(eager)
    source = inspect.getmodule(type(model))
    assert not source.is_flash_attention_requested(model.config.vision_config)
    assert "cu_seqlens" in inspect.signature(model.visual.blocks[0].attn.forward).parameters


def test_a_layer_compiles_to_one_graph(eager):
    layer = with_tileattn(eager).visual.blocks[0].attn
    angles = torch.randn(9, 16)
    arguments = torch.randn(9, 32), torch.tensor([0, 4, 9]), (angles.cos(), angles.sin())
    out = torch.compile(layer, fullgraph=True, backend="eager")(*arguments)
    assert relative_error(out, eager.visual.blocks[0].attn(*arguments)) < ROUNDING


@pytest.mark.gpu
def test_on_a_gpu(eager):
    model = with_tileattn(eager).to("cuda", torch.float16)
    with kernel_calls() as calls:
        out = model(**inputs("cuda"))[0]
    assert calls["attention_varlen"] == DEPTH
    assert relative_error(out.float().cpu(), eager(**inputs())[0]) < 2e-2
