"""Tokens a second of vLLM with tileattn and with FlashAttention, on one GPU of 80 GB.

The model has the shape of Llama 3.1 8B and random weights. Both engines are up at once, with vLLM's
defaults for compiling and CUDA graphs. They take turns, and the mean counts.
"""

import argparse
import multiprocessing
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

LLAMA_3_8B: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 128 * 1024,
}


class Workload(NamedTuple):
    name: str
    lengths: list[tuple[int, int]]  # of each request's prompt and answer
    keeps_prefixes: bool = False  # of the workload before it, whose prompts then do not count


def workloads(kv_cache_dtype: str) -> list[Workload]:
    if kv_cache_dtype == "fp8":
        return [
            Workload("32k prompts", [(32768, 1)] * 8),
            Workload("answers on cached 32k contexts", [(32768, 256)] * 8, keeps_prefixes=True),
            Workload("128k contexts", [(128 * 1024 - 256, 256)] * 2),
        ]
    draw = random.Random(0).randint
    return [
        Workload("short chats", [(draw(32, 512), draw(32, 256)) for _ in range(384)]),
        Workload("32k prompts", [(32768, 64)] * 3),
    ]


class RandomWeights:
    """Extends vLLM's worker. Its own dummy weights are so small that an FP8 cache is all zeros."""

    model_runner: Any

    def randomise(self) -> None:
        import torch

        torch.manual_seed(0)
        for weight in self.model_runner.model.parameters():
            weight.data.normal_(*((0, 0.02) if weight.ndim > 1 else (1, 0)))


engine: Any  # each back end has a process of its own


def start(is_ours: bool, kv_cache_dtype: str, folder: str) -> None:
    import transformers
    import vllm
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    global engine
    ours = "TILEATTN" if hasattr(AttentionBackendEnum, "register") else "CUSTOM"
    folder = tempfile.mkdtemp(dir=folder)
    transformers.LlamaConfig(**LLAMA_3_8B).save_pretrained(folder)
    engine = vllm.LLM(
        folder,
        attention_backend=ours if is_ours else "FLASH_ATTN",
        dtype="bfloat16",
        kv_cache_dtype=kv_cache_dtype,
        load_format="dummy",
        skip_tokenizer_init=True,
        max_num_seqs=256,
        gpu_memory_utilization=0.1,  # only a check, because the next line fixes the cache
        kv_cache_memory_bytes=17 << 30,
        worker_extension_cls=f"{__name__}.RandomWeights",
    )
    engine.collective_rpc("randomise")


def tokens_per_second(workload: Workload) -> float:
    import vllm

    tokens = random.Random(1)
    prompts = [{"prompt_token_ids": tokens.choices(range(9999), k=n)} for n, _ in workload.lengths]
    greedy = [
        vllm.SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, detokenize=False)
        for _, n in workload.lengths
    ]
    if not workload.keeps_prefixes:
        engine.reset_prefix_cache()
    begin = time.perf_counter()
    engine.generate(prompts, greedy, use_tqdm=False)
    seconds = time.perf_counter() - begin
    return (
        sum(new + (0 if workload.keeps_prefixes else old) for old, new in workload.lengths)
        / seconds
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8"], default="auto")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn) as ours,
        ProcessPoolExecutor(1, spawn) as theirs,
    ):
        pools = [ours, theirs]
        for started in [p.submit(start, p is ours, options.kv_cache_dtype, folder) for p in pools]:
            started.result()
        for workload in workloads(options.kv_cache_dtype):
            speeds: dict[ProcessPoolExecutor, list[float]] = {ours: [], theirs: []}
            for _ in range(options.rounds):
                for pool in pools:
                    speeds[pool].append(pool.submit(tokens_per_second, workload).result())
                pools.reverse()
            our, their = map(statistics.harmonic_mean, speeds.values())
            print(f"{workload.name}: {our:.0f} with tileattn, {their:.0f} with FlashAttention")


if __name__ == "__main__":
    main()
