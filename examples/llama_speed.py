"""Times a Llama-shaped model with random weights under "sdpa" and "tileattn". Needs a GPU."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import transformers

import tileattn

IMPLEMENTATIONS = ["sdpa", "tileattn"]
NEW_TOKENS = 32
ROUNDS = 5


def llama_3b(layers: int) -> transformers.PreTrainedModel:
    config = transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=3072,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_attention_heads=24,
        num_key_value_heads=8,
        max_position_embeddings=16_384,
        pad_token_id=0,
        eos_token_id=None,
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def prompts(lengths: list[int]) -> dict[str, torch.Tensor]:
    """Returns random prompts, padded on the left."""
    longest = max(lengths)
    kept = torch.arange(longest) >= longest - torch.tensor(lengths)[:, None]
    tokens = torch.randint(1, 128_256, kept.shape) * kept
    return {"input_ids": tokens.cuda(), "attention_mask": kept.long().cuda()}


def tasks_of(model: transformers.PreTrainedModel) -> dict[str, Callable[[], object]]:
    document = prompts([8192])["input_ids"]
    padded, level = prompts([512 * n for n in range(1, 9)]), prompts([4096] * 8)

    def train() -> None:
        model.zero_grad()
        model(document, labels=document, use_cache=False).loss.backward()

    def generate(batch: dict[str, torch.Tensor]) -> object:
        return model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False)

    return {
        "forward and backward, 8,192 tokens": train,
        "prefill, 8 x 512 to 4,096": torch.no_grad()(lambda: model(**padded, logits_to_keep=1)),
        f"generate {NEW_TOKENS}, 8 x 512 to 4,096": lambda: generate(padded),
        f"generate {NEW_TOKENS}, 8 x 4,096": lambda: generate(level),
    }


def milliseconds(task: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    task()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=28, help="fewer need less memory")
    tileattn.transformers.register()
    torch.manual_seed(0)
    model = llama_3b(parser.parse_args().layers)

    print(f"{torch.cuda.get_device_name()}, median ms of {ROUNDS} rounds after one to warm up")
    print(f"{'':36}", *(f"{name:>9}" for name in IMPLEMENTATIONS))
    for label, task in tasks_of(model).items():
        times: dict[str, list[float]] = {name: [] for name in IMPLEMENTATIONS}
        for _ in range(1 + ROUNDS):
            for name in IMPLEMENTATIONS:
                model.set_attn_implementation(name)
                times[name].append(milliseconds(task))
        print(f"{label:36}", *(f"{statistics.median(own[1:]):9.1f}" for own in times.values()))


if __name__ == "__main__":
    main()
