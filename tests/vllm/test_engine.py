"""vLLM's engine on the CPU, with tileattn as its attention back end."""

import sys
from types import SimpleNamespace

import pytest
import torch
from engines import (
    BACKEND,
    CHUNK,
    NGRAM_DRAFTS,
    embed,
    engine,
    first_states,
    generate,
    greedy_tokens,
    isolated,
    random_prompts,
    recorded_calls,
    saved_model,
    tokens_of,
)
from vllm.config import CompilationConfig
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend


def queries_of(calls):
    """For each packed call on the cache, each request's number of queries."""
    offsets = [options.get("cu_seqlens_q") for _, options in calls["attention_paged"]]
    return [each.diff().tolist() for each in offsets if each is not None]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", []),
        ("gemma2", ["window", "softcap"]),
        ("gpt_oss", ["window", "sinks"]),
        ("bloom", ["alibi_slopes"]),
        ("deepseek_v3", []),
    ],
)
@isolated
def test_greedy_tokens_with_chunks_and_a_cached_prefix(name, options, tmp_path):
    model, llm = saved_model(name, tmp_path), engine(tmp_path)
    prompts = random_prompts(5, 2 * CHUNK + 9, 30)
    again = [prompts[1] + prompts[0]]
    calls = recorded_calls()
    first, second = generate(llm, prompts), generate(llm, again)

    assert tokens_of(first + second) == greedy_tokens(model, prompts + again)
    assert second[0].num_cached_tokens == 96
    for option in options:
        assert any(given[option] is not None for _, given in calls["attention_paged"])
    if name == "deepseek_v3":  # whose prefills are expanded, with the context as a call of its own
        assert {inputs[1].shape[-1] for inputs, _ in calls["attention_paged"]} == {576}
        assert {"causal" in given for _, given in calls["attention_varlen"]} == {False, True}
    else:
        assert any(1 in queries and max(queries) > 1 for queries in queries_of(calls))


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
@isolated
def test_speculative_decoding(name, tmp_path):
    model = saved_model(name, tmp_path)
    llm = engine(tmp_path, speculative_config=NGRAM_DRAFTS)
    prompts = random_prompts(200, 190)  # in which most tokens have occurred
    calls = recorded_calls()
    assert tokens_of(generate(llm, prompts)) == greedy_tokens(model, prompts)
    assert any(4 in queries for queries in queries_of(calls))


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
@isolated
def test_an_fp8_cache(name, tmp_path):
    model, [prompt] = saved_model(name, tmp_path), random_prompts(40)
    llm, calls = engine(tmp_path, kv_cache_dtype="fp8"), recorded_calls()
    [result] = generate(llm, [prompt], logprobs=0)
    assert {inputs[1].dtype for inputs, _ in calls["attention_paged"]} == {torch.float8_e4m3fn}

    tokens = list(result.outputs[0].token_ids)
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    # Rounding may swap two likely tokens, but a cache that is misread would give any.
    ranks = (logits > logits[range(len(tokens)), tokens][:, None]).sum(1)
    assert ranks.max() <= 2


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
@isolated
def test_batch_invariance_reaches_every_call(name, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    model, llm = saved_model(name, tmp_path), engine(tmp_path)
    prompts, calls = random_prompts(5, 2 * CHUNK + 9), recorded_calls()
    assert tokens_of(generate(llm, prompts)) == greedy_tokens(model, prompts)
    assert {given["batch_invariant"] for _, given in calls["attention_paged"]} == {True}
    assert not calls["attention_varlen"]


@isolated
def test_an_encoder(tmp_path):
    model, prompts = saved_model("bert", tmp_path), random_prompts(5, 100, 30)
    llm = engine(
        tmp_path, runner="pooling", enable_prefix_caching=False, max_num_batched_tokens=256
    )
    calls = recorded_calls()
    torch.testing.assert_close(embed(llm, prompts), first_states(model, prompts))
    assert calls.keys() == {"attention_varlen"}


@isolated
def test_a_scale_that_a_model_sets_later(tmp_path):
    model, llm = saved_model("llama", tmp_path), engine(tmp_path)
    for layer in llm.llm_engine.vllm_config.compilation_config.static_forward_context.values():
        layer.impl.scale = 0.5
    for layer in model.model.layers:
        layer.self_attn.scaling = 0.5
    prompts = random_prompts(30)
    assert tokens_of(generate(llm, prompts)) == greedy_tokens(model, prompts)


@isolated
def test_a_graph_has_the_whole_table_and_the_changes_of_a_wrapper():
    from tileattn.vllm._attention import StepBuilder

    class NotCausal(StepBuilder):
        def build(self, common_prefix_len, common, fast_build=False):
            common.causal = False
            return super().build(common_prefix_len, common, fast_build)

    config = SimpleNamespace(compilation_config=CompilationConfig())
    builder = NotCausal(SimpleNamespace(block_size=16), [], config, torch.device("cpu"))
    common = SimpleNamespace(causal=True, block_table_tensor=torch.zeros(1, 100), num_reqs=1)
    common.num_actual_tokens = common.max_query_len = common.max_seq_len = 8
    common.query_start_loc = common.seq_lens = common.slot_mapping = None
    step = builder.build_for_cudagraph_capture(common)
    assert (step.causal, step.block_table.shape) == (False, (1, 100))


@isolated
def test_vllm_refuses_what_is_not_declared(tmp_path):
    saved_model("llama", tmp_path)
    with pytest.raises(ValueError, match="kv_cache_dtype not supported"):
        engine(tmp_path, kv_cache_dtype="fp8_e5m2")


@isolated
def test_registering_loads_no_back_end():
    load_general_plugins()
    assert AttentionBackendEnum[BACKEND].get_path() == "tileattn.vllm.Backend"
    assert not [name for name in sys.modules if name.startswith("tileattn.vllm.")]


@isolated
def test_another_plug_in_keeps_its_name():
    register_backend(AttentionBackendEnum.CUSTOM, "other.Backend")
    load_general_plugins()
    assert AttentionBackendEnum.CUSTOM.get_path() == "other.Backend"
