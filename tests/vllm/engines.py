"""Small random models, and vLLM's engine on them."""

import collections
import functools
import importlib
import multiprocessing
import os
import traceback

import pytest
import stand_ins
import tokenizers
import torch
import transformers
import vllm
import vllm.v1.worker.gpu_worker  # once, and not in each fork
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import tileattn

ON_GPU = "TRITON_INTERPRET" not in os.environ
if not ON_GPU:
    stand_ins.install()

BACKEND = "TILEATTN" if hasattr(AttentionBackendEnum, "register") else "CUSTOM"
VOCABULARY, CHUNK, STEPS = 128, 48, 8

COMMON = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2}
COMMON |= {"num_attention_heads": 4, "initializer_range": 0.3, "tie_word_embeddings": False}
COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
COMMON |= {"max_position_embeddings": 8192}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 64}
SETTINGS = {
    "llama": GROUPED,
    "gemma2": GROUPED
    | {"sliding_window": 20, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16}
    | {"tie_word_embeddings": True},
    "gpt_oss": GROUPED
    | {"head_dim": 64, "sliding_window": 20, "num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": {"num_key_value_heads": 4, "q_lora_rank": 32, "intermediate_size": 64}
    | {"first_k_dense_replace": 2},
    "bloom": {"tie_word_embeddings": True},  # for ALiBi
    "bert": {"intermediate_size": 64},
}


def report(pipe, module, name, arguments):
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
        pipe.send(None)
    except BaseException:
        pipe.send(traceback.format_exc())


def isolated(test):
    """An engine leaves global state behind. Importing vLLM again is slow, but CUDA cannot fork."""

    @functools.wraps(test)
    def run(**arguments):
        reader, writer = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("spawn" if ON_GPU else "fork").Process(
            target=report, args=(writer, test.__module__, test.__name__, arguments)
        )
        child.start()
        writer.close()
        failure = reader.recv()
        child.kill()
        child.join()
        if failure:
            pytest.fail(failure, pytrace=False)

    return run


def saved_model(name, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **COMMON | SETTINGS[name])
    auto = transformers.AutoModel if name == "bert" else transformers.AutoModelForCausalLM
    model = auto.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="2")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)
    return model


def engine(folder, **settings):
    usual = {"dtype": "float32", "attention_backend": BACKEND, "enable_prefix_caching": True}
    usual |= {"max_model_len": 256, "max_num_batched_tokens": CHUNK, "max_num_seqs": 4}
    usual |= {"block_size": 16, "kv_cache_memory_bytes": 1 << 24, "gpu_memory_utilization": 0.05}
    if ON_GPU:  # with whole steps in graphs, and no wait for torch.compile
        usual |= {"dtype": "bfloat16", "compilation_config": {"mode": 0, "cudagraph_mode": "FULL"}}
    else:
        usual |= {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    return vllm.LLM(str(folder), **usual | settings)


NGRAM_DRAFTS = {"method": "ngram", "num_speculative_tokens": 3}
NGRAM_DRAFTS |= {"prompt_lookup_min": 1, "prompt_lookup_max": 2}


def random_prompts(*lengths):
    random = torch.Generator().manual_seed(1)
    return [torch.randint(3, VOCABULARY, (n,), generator=random).tolist() for n in lengths]


def generate(llm, prompts, steps=STEPS, **settings):
    greedy = vllm.SamplingParams(temperature=0, max_tokens=steps, detokenize=False, **settings)
    return llm.generate([{"prompt_token_ids": each} for each in prompts], greedy, use_tqdm=False)


def embed(llm, prompts):
    results = llm.embed([{"prompt_token_ids": each} for each in prompts], use_tqdm=False)
    return torch.tensor([result.outputs.embedding for result in results])


def first_states(model, prompts):
    states = [model(torch.tensor([each])).last_hidden_state[0, 0] for each in prompts]
    return torch.nn.functional.normalize(torch.stack(states).float(), dim=1)


def tokens_of(results):
    return [list(result.outputs[0].token_ids) for result in results]


def greedy_tokens(model, prompts):
    return [
        model.generate(torch.tensor([each]), max_new_tokens=STEPS)[0, len(each) :].tolist()
        for each in prompts
    ]


def recorded_calls():
    """From now on: for each function of tileattn, the arguments and options of its calls."""
    calls = collections.defaultdict(list)

    def record(name, function, *arguments, **options):
        kept = {key: x.clone() if torch.is_tensor(x) else x for key, x in options.items()}
        calls[name].append((arguments, kept))
        return function(*arguments, **options)

    for name in ("attention_paged", "attention_varlen", "append_kv"):
        setattr(tileattn, name, functools.partial(record, name, getattr(tileattn, name)))
    return calls
