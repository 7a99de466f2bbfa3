"""Packing reaches the self-attention of the caller's tokens by every route, and nothing else."""

import concurrent.futures
import copy
import pickle
import random
import threading
import types

import pytest
from models import (
    COMMON,
    GROUPED,
    each_alone,
    positions_of,
    random_model,
    random_tokens,
    relative_error,
    torch,
    transformers,
    with_tileattn,
)

LENGTHS, SEQ = [3, 5], 8
ROUNDING = 2e-5  # of float32, through a whole model
TOKENS, ONES = random_tokens(1, SEQ), torch.ones(1, SEQ, dtype=torch.long)
POSITIONS = positions_of(LENGTHS, [0, 0])
IDS, OFFSETS = torch.cat(POSITIONS, dim=1), torch.tensor([0, 3, SEQ], dtype=torch.int32)
BY_OFFSETS = {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS}


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def compiled(function, fullgraph=True):
    return torch.compile(function, fullgraph=fullgraph, backend="eager")


def built(config, auto=transformers.AutoModel):
    torch.manual_seed(0)
    return auto.from_config(config, attn_implementation="eager").eval()


def by_its_config(eager):
    model = copy.deepcopy(eager)
    model.config._attn_implementation = "tileattn"
    return model


def with_an_earlier_forward(eager):
    """As accelerate leaves a model that it has placed before `register` ran."""
    model = copy.deepcopy(eager)
    model._old_forward = types.MethodType(type(model).forward.__wrapped__, model)
    model.set_attn_implementation("tileattn")
    return model._old_forward


def with_a_graph_break(eager):
    model = with_tileattn(eager)
    model.get_input_embeddings().register_forward_hook(lambda *_: torch._dynamo.graph_break())
    return compiled(model, fullgraph=False)


ROUTES = {
    "forward": lambda eager: with_tileattn(eager).forward,
    "compiled forward": lambda eager: compiled(with_tileattn(eager).forward),
    "graph break": with_a_graph_break,
    "config": by_its_config,
    "pickled": lambda eager: pickle.loads(pickle.dumps(with_tileattn(eager))),
    "earlier forward": with_an_earlier_forward,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["llama", "modernbert"])
def test_every_route_into_a_base_model(name, route):
    eager = random_model(name).base_model.eval()
    model = ROUTES[route](eager)
    for positions in (POSITIONS, positions_of([6, 2], [0, 0])):
        result = model(TOKENS, ONES, position_ids=torch.cat(positions, dim=1))[0]
        assert relative_error(result, each_alone(eager, TOKENS, positions)) < ROUNDING


def test_a_mask_that_was_built_ahead_is_packed():
    eager = random_model("llama").eval()
    model = with_tileattn(eager)
    mask = transformers.masking_utils.create_causal_mask(
        model.config, torch.empty(1, SEQ, 0), ONES, None
    )
    logits = model(TOKENS, mask, position_ids=IDS).logits
    assert relative_error(logits, each_alone(eager, TOKENS, POSITIONS)) < ROUNDING
    assert relative_error(model(TOKENS, mask).logits, eager(TOKENS).logits) < ROUNDING


def test_a_checkpoint_recomputes_with_the_packing():
    def gradient(model, logits):
        return torch.autograd.grad(logits.square().sum(), model.get_input_embeddings().weight)[0]

    eager = random_model("llama")
    model = with_tileattn(eager).train()
    model.gradient_checkpointing_enable()
    with torch.enable_grad():
        result = gradient(model, model(TOKENS, ONES, position_ids=IDS).logits)
        expected = gradient(eager, each_alone(eager, TOKENS, POSITIONS))
    assert relative_error(result, expected) < ROUNDING


def test_packing_ends_with_its_call_and_stays_in_its_thread():
    eager = random_model("llama").eval()
    model, meeting = with_tileattn(eager), threading.Barrier(2, timeout=60)
    with pytest.raises(IndexError):
        model(TOKENS + 1000, position_ids=IDS)
    mask = transformers.AttentionMaskInterface()["tileattn"](1, SEQ, SEQ)
    assert relative_error(model(TOKENS, mask).logits, eager(TOKENS).logits) < ROUNDING

    def meet(*_):  # both are within their calls, and neither has made its mask
        meeting.wait()

    model.get_input_embeddings().register_forward_hook(meet)
    packings = [POSITIONS, positions_of([6, 2], [0, 0])]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda x: model(TOKENS, ONES, torch.cat(x, dim=1)).logits, packings)
    for result, positions in zip(results, packings, strict=True):
        assert relative_error(result, each_alone(eager, TOKENS, positions)) < ROUNDING


HALF = COMMON | GROUPED | {"eos_token_id": 2}
WITH_CROSS_ATTENTION = {
    "bert": lambda: built(
        transformers.BertConfig(**COMMON, is_decoder=True, add_cross_attention=True)
    ),
    "gpt2": lambda: built(transformers.GPT2Config(**COMMON, add_cross_attention=True)),
    "t5gemma": lambda: built(t5gemma_config()).decoder,
}


def t5gemma_config():
    return transformers.T5GemmaConfig(encoder=HALF, decoder=HALF, vocab_size=HALF["vocab_size"])


@pytest.mark.parametrize("name", WITH_CROSS_ATTENTION)
def test_each_document_sees_all_that_was_encoded_at_any_length(name):
    eager = WITH_CROSS_ATTENTION[name]()
    model = with_tileattn(eager)
    for length in (SEQ - 1, SEQ, SEQ + 1):
        for kept in (None, torch.ones(1, length), torch.arange(length)[None] < 6):
            states = torch.randn(1, length, COMMON["hidden_size"])
            inputs = {"encoder_hidden_states": states, "encoder_attention_mask": kept}
            result = model(TOKENS, position_ids=IDS, use_cache=False, **inputs)[0]
            expected = each_alone(eager, TOKENS, POSITIONS, use_cache=False, **inputs)
            assert relative_error(result, expected) < ROUNDING
            with pytest.raises(ValueError, match="both self-attention and cross-attention"):
                model(TOKENS, **inputs, **BY_OFFSETS)


def test_cross_attention_is_recognised_in_a_compiled_model():
    eager = WITH_CROSS_ATTENTION["bert"]()
    states = torch.randn(1, SEQ, COMMON["hidden_size"])
    model = compiled(with_tileattn(eager).forward)
    for kept in (None, ONES):
        inputs = {"encoder_hidden_states": states, "encoder_attention_mask": kept}
        result = model(TOKENS, position_ids=IDS, **inputs)[0]
        assert relative_error(result, each_alone(eager, TOKENS, POSITIONS, **inputs)) < ROUNDING


def test_packed_sources_with_packed_targets_are_refused():
    model = with_tileattn(built(t5gemma_config()))
    with pytest.raises(ValueError, match="cannot pair their documents"):
        model(TOKENS, position_ids=IDS, decoder_input_ids=TOKENS, decoder_position_ids=IDS)


@pytest.fixture(scope="module")
def qwen():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2VLConfig(
        text_config=COMMON | {"num_key_value_heads": 2, "rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2}
        | {"patch_size": 1, "temporal_patch_size": 1, "initializer_range": 0.3},
        image_token_id=2,
    )
    eager = built(config)
    return eager, with_tileattn(eager)


@pytest.mark.parametrize("axes", [3, 4])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_text_is_packed_by_positions_of_several_axes(axes, is_compiled, qwen):
    eager, model = (x.language_model for x in qwen)
    model = compiled(model) if is_compiled else model
    result = model(TOKENS, ONES, position_ids=IDS.expand(axes, 1, SEQ))[0]
    assert relative_error(result, each_alone(eager, TOKENS, POSITIONS)) < ROUNDING


def multimodal_positions(draw, begins_with_text):
    """(3, 1, seq), for text around videos whose frames may share a time."""
    parts, start = [], 0
    for index in range(not begins_with_text, draw.randint(2, 5)):
        if index % 2 == 0:
            part = torch.arange(draw.randint(1, 4)).expand(3, -1)
        else:
            times = (torch.arange(draw.randint(1, 3)) * draw.choice([0.5, 1, 4])).long()
            sides = torch.arange(draw.randint(1, 3)), torch.arange(draw.randint(2, 3))
            part = torch.cartesian_prod(times, *sides).T
        parts.append(start + part)
        start = parts[-1].max() + 1
    return torch.cat(parts, dim=1)[:, None]


@pytest.mark.parametrize("seed", range(24))
def test_random_multimodal_documents_are_kept_apart_and_whole(seed, qwen):
    (eager, model), draw = (x.language_model for x in qwen), random.Random(seed)
    positions = [multimodal_positions(draw, index > 0 or seed % 2) for index in range(seed % 3 + 1)]
    ids, padding = torch.cat(positions, dim=2), draw.choice([0, 2])
    tokens = random_tokens(1, padding + ids.shape[2])
    kept = (torch.arange(tokens.shape[1]) >= padding)[None].long()
    ids = torch.nn.functional.pad(ids, (padding, 0), value=draw.choice([0, 1]))
    result = model(tokens, kept if padding else None, ids, use_cache=draw.random() < 0.5)[0]
    expected = each_alone(eager, tokens[:, padding:], positions)
    assert relative_error(result[:, padding:], expected) < ROUNDING


def test_an_image_whose_patches_count_from_zero_is_no_document(qwen):
    """As HunYuan-VL numbers them: column, row, image."""
    ids = torch.arange(SEQ).repeat(3, 1, 1)
    ids[:, 0, 2:6] = torch.tensor([[0, 1, 0, 1], [0, 0, 1, 1], [0, 0, 0, 0]])
    expected, result = (x.language_model(TOKENS, position_ids=ids)[0] for x in qwen)
    assert relative_error(result, expected) < ROUNDING


@pytest.mark.parametrize("announcement", [{}, BY_OFFSETS], ids=["positions", "offsets"])
def test_the_packing_of_text_does_not_reach_an_image(announcement, qwen):
    (eager, model), tokens = qwen, TOKENS.clone()
    tokens[:, 4:6] = eager.config.image_token_id
    image = {"pixel_values": torch.randn(SEQ, 3), "image_grid_thw": torch.tensor([[1, 2, 4]])}
    second = torch.tensor([[0, 1, 1, 3, 4], [0, 1, 1, 3, 4], [0, 1, 2, 3, 4]])[:, None]
    ids = torch.cat([POSITIONS[0].expand(3, 1, -1), second], dim=2)
    result = model(tokens, position_ids=ids, **image, **announcement)[0]
    kinds = (tokens[:, 3:] == eager.config.image_token_id).int()
    alone = [eager(tokens[:, :3])[0], eager(tokens[:, 3:], mm_token_type_ids=kinds, **image)[0]]
    assert relative_error(result, torch.cat(alone, dim=1)) < ROUNDING
