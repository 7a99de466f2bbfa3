"""vLLM's engine on a GPU, with CUDA graphs. No request may compile or load a kernel."""

import contextlib
import copy
import itertools
import os
import shutil

import pytest
import torch
from engines import (
    NGRAM_DRAFTS,
    embed,
    engine,
    first_states,
    generate,
    isolated,
    random_prompts,
    saved_model,
)

pytestmark = pytest.mark.gpu

LONG = {"max_model_len": 8192, "max_num_batched_tokens": 1024, "max_num_seqs": 16}
LONG |= {"kv_cache_memory_bytes": 1 << 28}


@contextlib.contextmanager
def warm_engine(folder, **settings):
    """Whatever loaded a kernel after the start would have to write it to the cache again."""
    kernels = folder / "kernels"
    os.environ["TILEATTN_CACHE_DIR"] = str(kernels)
    llm = engine(folder, **LONG | settings)
    shutil.rmtree(kernels)
    yield llm
    assert not kernels.exists(), [*kernels.iterdir()]


def in_bf16(model):
    """`model.bfloat16()` would also round the frequencies of RoPE."""
    rounded = copy.deepcopy(model)
    for weight in rounded.parameters():
        weight.data = weight.data.bfloat16()
    return rounded


@torch.no_grad()
def assert_is_as_close_as_bf16(model, results, slack):
    """Rounding changes greedy tokens, so this compares the log-probabilities of the likely ones."""
    model = model.cuda()
    rounded, errors = in_bf16(model), []
    for result in results:
        prompt, output = result.prompt_token_ids, result.outputs[0]
        tokens = torch.tensor([[*prompt, *output.token_ids]], device="cuda")
        exact, plain = (
            each(tokens).logits[0, len(prompt) - 1 : -1].float().log_softmax(1).tolist()
            for each in (model, rounded)
        )
        for step, likely in enumerate(output.logprobs):
            for token, entry in likely.items():
                errors.append([x - exact[step][token] for x in (entry.logprob, plain[step][token])])
    ours, theirs = torch.tensor(errors).square().mean(0).sqrt().tolist()
    assert ours <= slack * theirs


def serve(llm):
    """Long and short prefills beside decodes, then a cached prefix, then a few short requests."""
    prompts = random_prompts(5, 3000, 30, 700, 1, 130, 1500)
    batches = prompts, [prompts[1] + prompts[0]], random_prompts(3, 9, 4)
    results = [result for batch in batches for result in generate(llm, batch, 24, logprobs=10)]
    assert results[len(prompts)].num_cached_tokens > 2900
    return results


SETUPS = {
    "full graphs": {},
    "piecewise graphs": {"compilation_config": None},
    "speculation": {"speculative_config": NGRAM_DRAFTS},
    "fp8 cache": {
        "kv_cache_dtype": "fp8",
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    },
}


@pytest.mark.parametrize(
    ("name", "setup"),
    [
        *itertools.product(["llama", "deepseek_v3"], SETUPS),
        *itertools.product(["gemma2", "gpt_oss", "bloom"], ["full graphs"]),
        ("gpt_oss", "fp8 cache"),
    ],
)
@isolated
def test_log_probabilities(name, setup, tmp_path):
    model = saved_model(name, tmp_path)
    slack = 16 if setup == "fp8 cache" else 2  # e4m3 has 4 bits fewer
    with warm_engine(tmp_path, **SETUPS[setup]) as llm:
        assert_is_as_close_as_bf16(model, serve(llm), slack)


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
@isolated
def test_a_prompt_gives_the_same_bits_alone_and_under_load(name, tmp_path):
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    saved_model(name, tmp_path)
    prompts = random_prompts(40, 5000, 700, 1, 2500, *[90] * 14)
    with warm_engine(tmp_path, enable_prefix_caching=False) as llm:
        together = generate(llm, prompts, 24, logprobs=10)
        for prompt, result in zip(prompts[:5], together, strict=False):
            [alone] = generate(llm, [prompt], 24, logprobs=10)
            assert alone.outputs[0].logprobs == result.outputs[0].logprobs


@isolated
def test_an_encoder(tmp_path):
    model, prompts = saved_model("bert", tmp_path), random_prompts(5, 900, 30)
    settings = {"runner": "pooling", "enable_prefix_caching": False, "max_model_len": 1024}
    with warm_engine(tmp_path, compilation_config=None, **settings) as llm:
        exact = first_states(model, prompts)
        plain = first_states(in_bf16(model), prompts)
        assert (embed(llm, prompts) - exact).norm() <= 2 * (plain - exact).norm()
