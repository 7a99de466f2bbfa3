"""Models give with tileattn what they give with eager attention."""

import copy
import random

import pytest
from models import (
    DECODERS,
    SETTINGS,
    kernel_calls,
    padding_mask,
    random_model,
    random_tokens,
    relative_error,
    torch,
    transformers,
    with_tileattn,
)

SEQ = 40
ROUNDING = 2e-5  # of float32, through a whole model


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def logits_and_gradients(model, kept=None, **inputs):
    """Padded positions hold anything, and are left out."""
    inputs = {name: x.to(model.device) if torch.is_tensor(x) else x for name, x in inputs.items()}
    logits = model(**inputs).logits.float().cpu()
    logits = logits if kept is None else logits[kept.bool()]
    upstream = torch.randn(logits.shape, generator=torch.Generator().manual_seed(2))
    named = {name: x for name, x in model.named_parameters() if x.requires_grad}
    gradients = torch.autograd.grad(logits, list(named.values()), upstream)
    return {"logits": logits, **dict(zip(named, gradients, strict=True))}


def assert_like_eager(model, device="cpu", allows_full_masks=False, **inputs):
    """On a GPU, bfloat16 may be twice as far from float32 as eager attention in it is."""
    limits = {}
    if device == "cuda":
        rounded = copy.deepcopy(model).to(device, torch.bfloat16)
        model.load_state_dict(rounded.state_dict())
    expected = logits_and_gradients(model, **inputs)
    if device == "cuda":
        model, yardstick = rounded, logits_and_gradients(rounded, **inputs)
        errors = {name: relative_error(yardstick[name], expected[name]) for name in expected}
        # A gradient of a few numbers can be nearly right by chance.
        limits = {name: 2 * max(error, errors["logits"]) for name, error in errors.items()}
    with kernel_calls(allows_full_masks) as calls:
        results = logits_and_gradients(with_tileattn(model), **inputs)
    for name, result in results.items():
        assert relative_error(result, expected[name]) <= limits.get(name, ROUNDING), name
    return calls


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("name", SETTINGS)
def test_outputs_and_gradients(name, padding, device):
    kept = padding_mask(padding, [SEQ, 23, 7], SEQ)
    calls = assert_like_eager(
        random_model(name), device, kept=kept, input_ids=random_tokens(3, SEQ), attention_mask=kept
    )
    assert calls == {"attention": 2}


@pytest.mark.parametrize("name", ["mistral", "modernbert"])
def test_padding_with_holes(name):
    kept = padding_mask("holes", [SEQ, 23], SEQ)
    inputs = {"input_ids": random_tokens(2, SEQ), "attention_mask": kept}
    assert_like_eager(random_model(name), kept=kept, **inputs)


def packed_positions(*rows):
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_packed_rows(name, device):
    inputs = {
        "input_ids": random_tokens(2, SEQ),
        "position_ids": packed_positions([25, 1, 14], [SEQ]),
        "use_cache": False,
    }
    assert assert_like_eager(random_model(name), device, **inputs) == {"attention_varlen": 2}


@pytest.mark.parametrize("with_offsets", [False, True])
def test_a_flattened_batch_is_packed_even_with_a_cache(with_offsets):
    model, tokens = random_model("mistral"), random_tokens(1, SEQ)[0]
    documents = tokens.split([25, 15])
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_offsets)
    with kernel_calls():
        batch = collate([{"input_ids": document.tolist()} for document in documents])
        logits = with_tileattn(model)(**batch, use_cache=True).logits
    expected = torch.cat([model(document[None]).logits for document in documents], dim=1)
    assert relative_error(logits, expected) < ROUNDING


@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_of_four_axes_is_obeyed(additive):
    model, tokens = random_model("llama"), random_tokens(2, SEQ)
    kept = (torch.rand(2, 1, SEQ, SEQ) < 0.5) | torch.eye(SEQ, dtype=torch.bool)
    bias = torch.where(kept, 0, torch.finfo(torch.float32).min)
    with kernel_calls():
        logits = with_tileattn(model)(tokens, attention_mask=bias if additive else kept).logits
    assert relative_error(logits, model(tokens, attention_mask=bias).logits) < ROUNDING


def test_an_overlay_is_obeyed():
    def logits(model):
        blocks = torch.where((torch.arange(SEQ) // 10) == 1, 0, -1).expand(2, -1)
        mask = transformers.masking_utils.create_causal_mask(
            model.config, torch.empty(2, SEQ, 0), None, None, block_sequence_ids=blocks
        )
        return model(random_tokens(2, SEQ), attention_mask=mask).logits

    model = random_model("llama")
    with kernel_calls():
        result = logits(with_tileattn(model))
    assert relative_error(result, logits(model)) < ROUNDING
    assert relative_error(result, model(random_tokens(2, SEQ)).logits) > 0.01


def test_a_model_that_computes_with_its_mask_gets_a_tensor():
    kept = padding_mask("left", [SEQ, 23], SEQ)
    model = random_model("doge", num_key_value_heads=2)
    inputs = {"input_ids": random_tokens(2, SEQ), "attention_mask": kept}
    with kernel_calls(allows_full_masks=True):
        logits = with_tileattn(model)(**inputs).logits
    assert relative_error(logits[kept.bool()], model(**inputs).logits[kept.bool()]) < ROUNDING


def test_an_encoder_decoder_with_a_learned_position_bias():
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=128, d_model=32, d_kv=16, d_ff=32, num_layers=2, dropout_rate=0
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager")
    assert_like_eager(
        model,
        input_ids=random_tokens(2, SEQ),
        attention_mask=padding_mask("right", [SEQ, 23], SEQ),
        decoder_input_ids=random_tokens(2, 17),
    )


def test_gradient_checkpointing():
    model, kept = random_model("gemma2"), padding_mask("left", [SEQ, 23], SEQ)
    model.gradient_checkpointing_enable()
    inputs = {"input_ids": random_tokens(2, SEQ), "attention_mask": kept, "use_cache": False}
    assert assert_like_eager(model.train(), kept=kept, **inputs) == {"attention": 4}


def test_dropout_is_drawn_only_in_training():
    model = with_tileattn(random_model("llama", attention_dropout=0.5))
    tokens = random_tokens(1, SEQ)
    assert not torch.equal(model.train()(tokens).logits, model(tokens).logits)
    assert torch.equal(model.eval()(tokens).logits, model(tokens).logits)


def generated(model, padding, **options):
    kept = padding_mask(padding, [10, 6], 10)
    kept = torch.ones(2, 10, dtype=torch.long) if kept is None else kept
    return model.eval().generate(
        random_tokens(2, 10).to(model.device),
        attention_mask=kept.to(model.device),
        max_new_tokens=8,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("name", DECODERS)
def test_generation(name, padding, cache):
    model = random_model(name)
    with kernel_calls() as calls:
        result = generated(with_tileattn(model), padding, cache_implementation=cache)
    expected = generated(model, padding, cache_implementation=cache)
    assert torch.equal(result.sequences, expected.sequences)
    assert relative_error(torch.stack(result.logits), torch.stack(expected.logits)) < ROUNDING
    assert calls == {"attention": 16}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_with_top_k_indices(cache):
    if "deepseek_v32" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no DeepSeek-V3.2")
    indexer = {"index_topk": 6, "index_head_dim": 32, "index_n_heads": 8}
    model = random_model("deepseek_v32", **SETTINGS["deepseek_v3"], **indexer)
    with kernel_calls(allows_full_masks=True):  # its indexer needs one
        result = generated(with_tileattn(model), "left", cache_implementation=cache)
    expected = generated(model, "left", cache_implementation=cache)
    assert torch.equal(result.sequences, expected.sequences)


def test_generation_after_right_padding():
    model = random_model("llama")
    with kernel_calls():
        result = generated(with_tileattn(model), "right")
    assert torch.equal(result.sequences[0], generated(model, "right").sequences[0])
    assert relative_error(result.logits[-1], generated(model, "right").logits[-1]) < ROUNDING


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
def test_generation_on_a_gpu(padding, cache):
    """Rounding may change a token, so eager attention scores the tokens that were generated.

    With a static cache, `generate` compiles its steps and replays them as a CUDA graph.
    """
    model = random_model("llama").to("cuda", torch.bfloat16)
    twin = with_tileattn(model)
    with kernel_calls():
        generated(twin, padding, cache_implementation=cache, disable_compile=True)
    result = generated(twin, padding, cache_implementation=cache)
    kept = torch.ones_like(result.sequences)
    if padding == "left":
        kept[1, :4] = 0
    inputs = {"attention_mask": kept, "position_ids": (kept.cumsum(1) - 1).clamp(min=0)}
    yardstick = model(result.sequences, **inputs).logits[:, 9:-1]
    expected = model.float()(result.sequences, **inputs).logits[:, 9:-1]
    error = relative_error(torch.stack(result.logits, dim=1), expected)
    assert error <= 2 * relative_error(yardstick, expected)


@pytest.mark.parametrize(
    ("name", "is_invariant"), [("llama", False), ("gemma2", False), ("gemma2", True)]
)
def test_continuous_batching(name, is_invariant, monkeypatch):
    monkeypatch.setattr("tileattn.transformers._invariance.is_on", is_invariant)
    if "paged|sdpa" not in transformers.AttentionInterface():
        pytest.skip("this version of transformers batches only with its own implementations")
    model, tokens = random_model(name).eval(), random_tokens(3, 20)
    prompts = [row[:length].tolist() for row, length in zip(tokens, [20, 3, 11], strict=True)]
    settings = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    limits = transformers.ContinuousBatchingConfig(num_blocks=16, block_size=8, max_batch_tokens=16)
    with kernel_calls() as calls:
        results = with_tileattn(model).generate_batch(
            prompts, settings, continuous_batching_config=limits, progress_bar=False
        )
    assert set(calls) == {"attention_varlen"}
    assert len(results) == 3
    for result in results.values():
        expected = model.generate(torch.tensor([result.prompt_ids]), max_new_tokens=6)
        assert result.generated_tokens == expected[0, -6:].tolist()


def test_a_mask_for_other_keys_is_refused():
    mask = transformers.AttentionMaskInterface()["tileattn"](1, 4, 4)
    q, k = torch.zeros(1, 1, 4, 8), torch.zeros(1, 1, 6, 8)
    with pytest.raises(ValueError, match="4 queries to 6 keys"):
        transformers.AttentionInterface()["tileattn"](None, q, k, k, mask)


@pytest.mark.parametrize("seed", range(40))
def test_random_masks_are_those_of_transformers(seed):
    masking, draw = transformers.masking_utils, random.Random(seed)
    seq_q, width, kv_offset = draw.choice([1, 3, 20]), draw.randint(1, 9), draw.choice([0, 5])
    seq_k = seq_q + draw.choice([0, 11])
    written = draw.randint(seq_q, seq_k)
    kept = padding_mask(
        draw.choice(["none", "left", "right", "holes"]), [30, 4], written + kv_offset
    )
    q_offset = kv_offset + written - seq_q
    functions = [
        masking.causal_mask_function,
        masking.bidirectional_mask_function,
        masking.sliding_window_causal_mask_function(width),
        masking.sliding_window_bidirectional_mask_function(width),
        masking.chunked_causal_mask_function(width, torch.tensor([0, 2])),
    ]
    arguments = (
        *(2, seq_q, seq_k, draw.choice([q_offset, torch.tensor(q_offset)]), kv_offset),
        *(functions[seed % 5], None if kept is None else kept.bool()),
    )
    q, k, v = (torch.randn(2, 2, seq, 16) for seq in (seq_q, seq_k, seq_k))
    with torch.no_grad(), kernel_calls():
        mask = transformers.AttentionMaskInterface()["tileattn"](*arguments)
        out, _ = transformers.AttentionInterface()["tileattn"](None, q, k, v, mask)
    full = masking.sdpa_mask(*arguments, allow_is_causal_skip=False)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, full)
    torch.testing.assert_close(out.transpose(1, 2), expected)


def test_asking_for_the_weights_gives_a_warning():
    with pytest.warns(UserWarning, match="never forms the attention weights"):
        with_tileattn(random_model("llama"))(random_tokens(1, 4), output_attentions=True)


def test_without_a_mask_the_keywords_decide():
    q, k, v = torch.randn(3, 1, 2, SEQ, 16)
    attend = transformers.AttentionInterface()["tileattn"]
    out, _ = attend(torch.nn.Module(), q, k, v, None, is_causal=False, sliding_window=4)
    near = (torch.arange(SEQ) - torch.arange(SEQ)[:, None]).abs() < 4
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, near)
    assert relative_error(out.transpose(1, 2), expected) < ROUNDING
