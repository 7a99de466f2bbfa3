"""The inputs on which rounding matters: synthetic ones, and those of a pretrained model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from tileattn import _optional

_DIM = 128
_DEVIATIONS = (1, 1.25, 1.5, 2, 3, 5, 10, 30)
_MODEL_TOKENS = 1024
_MODEL_LAYERS = 3

Shaping = Callable[[Tensor, Tensor, Tensor], object]


@dataclass(frozen=True)
class Case:
    name: str
    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool


def synthetic_cases(dtype: torch.dtype, device: str) -> Iterator[Case]:
    """Normal inputs with one change each. On a CPU they have an eighth of the keys."""
    generator = torch.Generator(device).manual_seed(0)
    shrink = 8 if device == "cpu" else 1

    def case(
        name: str,
        shaping: Shaping = lambda *_: None,
        *,
        batch: int = 2,
        queries: int | None = None,
        keys: int = 2048,
        kv_heads: int = 8,
        causal: bool = False,
    ) -> Case:
        keys //= shrink
        sizes = [(queries or keys, 8), (keys, kv_heads), (keys, kv_heads)]
        q, k, v = (
            torch.randn(batch, *size, _DIM, generator=generator, device=device) for size in sizes
        )
        shaping(q, k, v)
        return Case(name, q.to(dtype), k.to(dtype), v.to(dtype), causal)

    for deviation in _DEVIATIONS:
        yield case(f"deviation {deviation}", _deviating(deviation))
        yield case(f"deviation {deviation}, causal", _deviating(deviation), causal=True)
    yield case("sink first, causal", _with_sink(0, 8), causal=True)
    yield case("sink last", _with_sink(-1, 8))
    yield case("outlier channels, causal", _with_outliers, causal=True)
    yield case("huge values", lambda _q, _k, v: v.mul_(torch.finfo(dtype).max ** 0.85))
    yield case("short sequences", _deviating(3), batch=64, keys=64 * shrink)
    yield case("small batch, causal", batch=1, kv_heads=1, causal=True)
    yield case("few keys", batch=1, queries=4096 // shrink, keys=128 * shrink, kv_heads=2)
    yield case("decode", _deviating(3), batch=32, queries=1, kv_heads=2)
    long = {"batch": 1, "queries": 128, "keys": 2**17, "kv_heads": 1}
    for name, shaping in [("", _deviating(1)), (", sink last", _with_sink(-1, 17))]:
        yield case(f"long context{name}", shaping, causal=False, **long)


def _deviating(deviation: float) -> Shaping:
    return lambda q, _k, _v: q.mul_(deviation)


def _with_sink(key: int, lead: float) -> Shaping:
    """Every query gives that key a logit higher by `lead`."""

    def shape(q: Tensor, k: Tensor, _v: Tensor) -> None:
        q[..., 0], k[..., 0] = _DIM**0.5, 0
        k[:, key, :, 0] = lead

    return shape


def _with_outliers(q: Tensor, k: Tensor, v: Tensor) -> None:
    for tensor, factor in (q, 4), (k, 4), (v, 30):
        tensor[..., ::32] *= factor


def model_cases(name: str) -> list[Case]:
    """Those of a few layers of a causal language model that reads Python's own manual."""
    transformers = _optional.require("--model", "transformers")
    sdpa = transformers.AttentionInterface()["sdpa"]
    layers: list[Case] = []

    def record(module: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
        # The cases have the default scale.
        factor = (options.get("scaling") or q.shape[-1] ** -0.5) * q.shape[-1] ** 0.5
        own_q, own_k, own_v = (each.transpose(1, 2).contiguous() for each in (q * factor, k, v))
        layers.append(Case(f"layer {len(layers)}, causal", own_q, own_k, own_v, causal=True))
        return sdpa(module, q, k, v, *rest, **options)

    transformers.AttentionInterface.register("tileattn-recorder", record)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation="tileattn-recorder", dtype=torch.float32
        )
    except (OSError, ValueError) as error:
        raise RuntimeError(f"--model {name} cannot be loaded: {error}") from error
    text = topics["specialnames"]
    with torch.no_grad():
        model(
            tokenizer(
                text, truncation=True, max_length=_MODEL_TOKENS, return_tensors="pt"
            ).input_ids
        )
    if not layers:
        raise RuntimeError(f"--model {name} does not use transformers' attention interface")
    return layers[:: -(-len(layers) // _MODEL_LAYERS)]
