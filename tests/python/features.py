"""Random values for the options of attention.

Each set of features is a kernel of its own, which the emulator takes seconds to compile. So cases
on the `backend` fixture keep to bf16 at d = 64 and to lengths from 65 to 1,024, and combine
features only as the two sets below do: the first in fp16 and the second in bf16, both at d = 128.

A backward is several kernels, so its cases on `backend` keep to seven sets: bf16 at d = 64, full,
causal or with a bias; the two sets below with dropout, of which the first is deterministic; and,
causal and deterministic in bf16, d = 256 and packed d = 64.
"""

import numpy as np
from mods import Mod
from reference import E4M3, result_dtype

ALL_PACKED_FEATURES = ["left", "right", "softcap", "alibi", "sinks", "q_offsets"]
ALL_FEATURES = [*ALL_PACKED_FEATURES, "bias", "mask", "key_range"]
ALL_PACKED_TRAINING_FEATURES = [*ALL_PACKED_FEATURES, "dropout"]
ALL_TRAINING_FEATURES = [*ALL_FEATURES, "dropout", "deterministic"]


def draw_scales(q, batch, kv_heads, form=None, seed=0):
    """Scales for e4m3 keys and values, and for `q` if it is e4m3. By default their forms vary."""
    random = np.random.default_rng([seed, 3])
    shapes = {"number": (), "scalar": (), "heads": kv_heads, "sequences": (batch, kv_heads)}
    scales = {}
    for name in "qkv" if q.dtype == E4M3 else "kv":
        own_form = form or random.choice(list(shapes))
        values = random.uniform(0.5, 1.5, shapes[own_form]).astype(np.float32)
        scales[f"{name}_scale"] = float(values) if own_form == "number" else values
    return scales


def draw_options(features, q, k, _v, *, batch=None, seed=0):
    """Options that turn on the named features. Packed inputs need their `batch`."""
    random = np.random.default_rng(seed)
    (seq_q, heads, _), seq_k = q.shape[-3:], k.shape[-3]
    if batch is None:
        batch = len(q)
    else:
        seq_q, seq_k = seq_q // batch, seq_k // batch

    def one_of(*choices):
        return choices[random.integers(len(choices))]

    def per_head(low, high, shape):
        return random.uniform(low, high, shape).astype(one_of(np.float32, result_dtype(q)))

    def per_score():
        shape = [one_of(size, size, size, 1) for size in (batch, heads, seq_q, seq_k)]
        return random.standard_normal(shape[one_of(0, 0, 1, 2) :], np.float32)

    def whole(low, high, shape):
        return random.integers(low, high, shape, one_of(np.int32, np.int64), endpoint=True)

    def offsets(shape):
        return whole(-seq_q // 4, max(seq_k - seq_q // 2, 0), shape)

    def side():
        return int(whole(0, seq_k // 2, ()))

    def any_seed():
        return random.integers(-(2**63), 2**63 - 1, 1)

    def blocks_and_band(by_head):
        """Its numbers and its table are no part of the kernel."""
        size, reach = one_of(16, 50, 64, 128), one_of(0, 0, 5, 70)
        table = random.random((3, 5, 7, 7)) < one_of(0.1, 0.3, 0.9)

        def is_kept(b, h, p, j, table):
            block = b % 3, h % 5 if by_head else 0, p // size % 7, j // size % 7
            return table[block] | (abs(p - j) < reach)

        return Mod(is_kept, table)

    def bent(score, b, h, p, j, table):
        return 4 * np.tanh(score / 4) + table[(p - j + h) % 9]

    draws = {
        "mask_mod": lambda: {"mask_mod": blocks_and_band(by_head=False)},
        "mask_mod by head": lambda: {"mask_mod": blocks_and_band(by_head=True)},
        "score_mod": lambda: {"score_mod": Mod(bent, random.standard_normal(9, np.float32))},
        "causal": lambda: {"causal": True},
        "softcap": lambda: {"softcap": random.uniform(0.5, 5)},
        "alibi": lambda: {"alibi_slopes": per_head(0.005, 0.05, one_of(heads, (batch, heads)))},
        "sinks": lambda: {"sinks": per_head(-1, 6, heads)},
        "bias": lambda: {"bias": per_score().astype(result_dtype(q))},
        "fp32 bias": lambda: {"bias": per_score()},
        "mask": lambda: {"mask": per_score() > -0.7},
        "dropout": lambda: {"dropout": random.uniform(0.1, 0.5), "seed": any_seed()},
        "deterministic": lambda: {"deterministic": True},
        "q_offset": lambda: {"q_offset": int(offsets(()))},
        "q_offsets": lambda: {"q_offset": offsets(batch)},
        "key_range": lambda: {"key_range": whole([0, seq_k // 2], [seq_k // 2, seq_k], (batch, 2))},
    }
    options = {}
    if "left" in features or "right" in features:
        options["window"] = tuple(side() if x in features else None for x in ("left", "right"))
    for feature in features:
        if feature not in ("left", "right"):
            options |= draws[feature]()
    return options
