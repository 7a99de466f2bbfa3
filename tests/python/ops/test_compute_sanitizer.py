"""NVIDIA's checkers find nothing in the kernels."""

import shutil

import programs
import pytest

from tileattn import _core

pytestmark = pytest.mark.gpu

# Each tensor is an allocation of exactly its size, so a read one row too far is seen. initcheck
# does not see what TMA stores, so the outputs of dense calls are filled beforehand.
FORWARD = """
from concurrent.futures import ThreadPoolExecutor
import features, numpy, test_hopper, test_kernel_configs
from backends import packed_inputs

gpu.of_family(FAMILY)
pool, calls = ThreadPoolExecutor(6), []  # so that the kernels compile side by side

def call(*inputs, **options):
    calls.append(pool.submit(gpu.run, *inputs, **options))

def run(dtype, config, causal=True, **shape):
    q, k, v = random_inputs(dtype, batch=1, **shape)
    *inputs, out = map(gpu.place, (q, k, v, numpy.zeros_like(q)))
    options = {"causal": causal, "return_lse": True, "config": config, "out": out}
    calls.append(pool.submit(lambda: [*map(gpu.download, tileattn.attention(*inputs, **options))]))

for config in test_kernel_configs.CONFIGS + test_hopper.CONFIGS:
    if config.family == FAMILY:
        run(config.dtype, config, seq_q=200, seq_k=267, dim=config.d_head)
for dim in (40, 128, 256):
    for seq_q, seq_k in [(5, 2), (150, 200), (1030, 1027)]:
        run("bf16", FAMILY, dim != 128, seq_q=seq_q, seq_k=seq_k, dim=dim, kv_heads=1)
run("bf16", FAMILY, seq_q=20, seq_k=30, dim=40, heads=400)

inputs = random_inputs("fp16", seq_q=131, seq_k=203, dim=128)
call(*inputs, **features.draw_options(features.ALL_FEATURES, *inputs))
decoded = random_inputs("bf16", seq_q=3, seq_k=333, heads=6, dim=40, kv_heads=2)
options = features.draw_options(features.ALL_FEATURES, *decoded)
calls.append(pool.submit(type(gpu)().run, *decoded, **options))
split = random_inputs("bf16", batch=1, seq_q=20, seq_k=3000, heads=3, kv_heads=1)
call(*split, causal=True)
for seq_q, seq_k, dim, names in [(49, 49, 32, features.ALL_FEATURES), (7, 13, 72, [])]:
    short = random_inputs("bf16", batch=3, seq_q=seq_q, seq_k=seq_k, heads=3, dim=dim)
    calls.append(pool.submit(type(gpu)().run, *short, **features.draw_options(names, *short)))
call(*inputs, bias=numpy.ones((131, 203), numpy.float32), mask=numpy.ones(203, bool))
inputs, packing = packed_inputs("bf16", [0, 150, 1, 70], [5, 200, 0, 131])
options = features.draw_options(features.ALL_PACKED_FEATURES, *inputs, batch=4)
call(*inputs, **packing, **options)
wrong = numpy.array([-7, 150, 20, 2**32 + 5, 100])
call(*inputs, cu_seqlens_q=numpy.sort(wrong), cu_seqlens_k=wrong)
for finished in calls:
    finished.result()
"""

BACKWARD = """
from concurrent.futures import ThreadPoolExecutor
import features, numpy
from backends import attention_backward, forward_and_save, packed_inputs, random_upstream

def differentiate(inputs, options):
    upstream = random_upstream(inputs[0], inputs[2])
    d_out, d_lse, out = map(gpu.place, (*upstream, numpy.zeros_like(upstream[0])))
    inputs, options = [*map(gpu.place, inputs)], gpu.place_options({"config": FAMILY} | options)
    *results, saved = forward_and_save(*inputs, out=out, **options)
    gradients = attention_backward(*inputs, *results, d_out, saved=saved, d_lse=d_lse, **options)
    return [gpu.download(gradient) for gradient in gradients if gradient is not None]

calls = []
for dim, causal, deterministic in [(40, True, False), (128, False, False), (256, True, True)]:
    for seq_q, seq_k in [(5, 2), (270, 331)]:
        inputs = random_inputs("bf16", batch=1, seq_q=seq_q, seq_k=seq_k, dim=dim, kv_heads=1)
        calls.append((inputs, {"causal": causal, "deterministic": deterministic}))
inputs = random_inputs("fp16", seq_q=131, seq_k=203, dim=128)
calls.append((inputs, features.draw_options(features.ALL_TRAINING_FEATURES, *inputs)))
inputs, packing = packed_inputs("bf16", [0, 150, 1, 70], [5, 200, 0, 131])
options = features.draw_options(features.ALL_PACKED_TRAINING_FEATURES, *inputs, batch=4)
calls.append((inputs, packing | options))
wrong = numpy.array([-7, 150, 20, 2**32 + 5, 100])
calls.append((inputs, {"cu_seqlens_q": numpy.sort(wrong), "cu_seqlens_k": wrong}))
shared_bias = {"bias": numpy.ones((3, 49, 49), numpy.float32)}
for batch, kv_heads, names in [(300, 3, []), (3, 1, features.ALL_TRAINING_FEATURES)]:
    shape = {"batch": batch, "seq_q": 49, "seq_k": 49, "heads": 3, "kv_heads": kv_heads, "dim": 32}
    short = random_inputs("bf16", **shape)
    calls.append((short, features.draw_options(names, *short) | shared_bias | {"config": None}))
calls.append((random_inputs("bf16", seq_q=21, seq_k=13, dim=72), {"config": None}))
calls.append((random_inputs("bf16", batch=9), {"bias": numpy.ones((70, 90), numpy.float32)}))
list(ThreadPoolExecutor(6).map(differentiate, *zip(*calls)))  # the kernels compile side by side
"""

PAGED = """
from concurrent.futures import ThreadPoolExecutor
import numpy
from caches import random_cache, random_queries
from test_append_kv import random_tokens, rotary_tables
from test_paged import all_features

def serve(cache, seq, group, options):
    (q, packing), (tokens, _) = random_queries(cache, seq, group), random_tokens(cache, seq)
    q, k, v, *caches = (gpu.place(x.copy()) for x in (q, *tokens, cache.k, cache.v))
    paging, options = gpu.place_options(cache.paging), gpu.place_options(options | packing)
    rotary = gpu.place_options(rotary_tables(cache.capacity, 16))
    tileattn.append_kv(*caches, k, v, cu_seqlens=options.get("cu_seqlens_q"), **paging, **rotary)
    results = tileattn.attention_paged(
        q, *caches, return_lse=True, config=FAMILY, **paging, **options
    )
    return [*map(gpu.download, results)]

lengths, mix, causal, calls = [1500, 0, 81, 7], [150, 0, 1, 5], {"causal": True}, []
for page_size, dim, group in [(None, 40, 1), (5, 256, 20), (16, 128, 4)]:
    for seq in (1, mix):
        calls.append((random_cache(lengths, page_size, dim=dim), seq, group, causal))
calls.append((random_cache(lengths, dtype="fp16"), mix, 4, all_features(8, 4)))
calls.append((random_cache([9000, 70], 1, kv_heads=1), [20, 1], 4, causal))
calls.append((random_cache(lengths, 3, kv_heads=1), 5, 12, causal))
calls.append((random_cache(lengths), [3, 0, 0, 1], 4, causal))
wrong = random_cache(lengths, dim=128)
wrong.seqlens_k[1:] = -5, 2**31 - 1, 40
wrong.page_table[0, [3, 90]] = -1, len(wrong.k)
calls += [(wrong, seq, 4, causal) for seq in (2, 20)]
list(ThreadPoolExecutor(6).map(serve, *zip(*calls)))  # the kernels compile side by side
"""

FP8 = """
from concurrent.futures import ThreadPoolExecutor
import numpy
from caches import random_cache, random_queries
from reference import DTYPES
from test_append_kv import random_tokens

def attend(dim, seq_q, seq_k):
    q, k, v = random_inputs("e4m3", batch=1, seq_q=seq_q, seq_k=seq_k, dim=dim)
    *inputs, out = map(gpu.place, (q, k, v, numpy.zeros(q.shape, DTYPES["bf16"])))
    return gpu.download(tileattn.attention(*inputs, causal=True, config=FAMILY, out=out))

def serve(page_size, seq, dtype):
    cache = random_cache([1500, 0, 81, 7], page_size, dtype="e4m3", dim=128)
    q, packing = random_queries(cache, seq, 4, dtype=dtype)
    tokens, _ = random_tokens(cache, seq, DTYPES["bf16"])
    q, k, v, *caches = (gpu.place(x.copy()) for x in (q, *tokens, cache.k, cache.v))
    options = gpu.place_options(cache.paging | {"k_scale": numpy.ones(2, numpy.float32)})
    packing = gpu.place_options(packing)
    tileattn.append_kv(*caches, k, v, cu_seqlens=packing.get("cu_seqlens_q"), **options)
    out = tileattn.attention_paged(q, *caches, causal=True, config=FAMILY, **options, **packing)
    return gpu.download(out)

mix, pool = [150, 0, 1, 5], ThreadPoolExecutor(6)  # so that the kernels compile side by side
calls = [pool.submit(attend, *shape) for shape in [(64, 150, 2300), (256, 200, 267)]]
for step in [(16, 1, "bf16"), (5, mix, "bf16"), (16, mix, "e4m3"), (16, [800, 0, 1, 5], "bf16")]:
    calls.append(pool.submit(serve, *step))
for finished in calls:
    finished.result()
"""

WIDE = """
from concurrent.futures import ThreadPoolExecutor
import numpy
from backends import attention_backward, forward_and_save, random_upstream
from caches import latent_cache, random_cache, random_queries, run_paged
from test_key_indices import random_indices

# The Hopper forward's warps arrive through their first lanes, which racecheck cannot follow.
gpu.of_family("ampere" if TOOL == "racecheck" else FAMILY)

def serve(cache, top_k):
    q, _ = random_queries(cache, 2, 20)
    options = {"causal": True}
    if top_k:
        options = {"key_indices": random_indices([[n, n] for n in lengths], top_k)}
    return run_paged(gpu, q, cache, **options)

def train():
    q, k, v = random_inputs("bf16", batch=1, seq_q=200, seq_k=267, dim=320)
    *inputs, d_out, out = map(gpu.place, (q, k, v, random_upstream(q, v)[0], numpy.zeros_like(q)))
    *results, saved = forward_and_save(*inputs, out=out, causal=True, config=gpu.family)
    options = {"config": FAMILY, "causal": True}
    gradients = attention_backward(*inputs, *results, d_out, saved=saved, **options)
    return [*map(gpu.download, gradients[:3])]

lengths, pool = [900, 0, 81, 7], ThreadPoolExecutor(6)  # so that the kernels compile side by side
calls = [(latent_cache(lengths), 0), (latent_cache(lengths, 5, dtype="e4m3"), 0)]
calls += [(latent_cache(lengths), 150), (random_cache(lengths), 150)]
for finished in [pool.submit(train), *(pool.submit(serve, *call) for call in calls)]:
    finished.result()
"""


@pytest.mark.parametrize(
    "program",
    [FORWARD, BACKWARD, PAGED, FP8, WIDE],
    ids=["forward", "backward", "paged", "fp8", "wide"],
)
@pytest.mark.parametrize("family", ["ampere", "hopper"])
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck", "synccheck"])
def test_compute_sanitizer_is_clean(tool, family, program):
    if family == "hopper" and _core.Gpu.present(0).architecture != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    sanitizer = shutil.which("compute-sanitizer")
    if sanitizer is None:
        pytest.skip("compute-sanitizer is not on the PATH")
    unless_hung = ["timeout", "--signal=KILL", "220"]  # or the program would outlive the test
    output = programs.run(
        f"TOOL, FAMILY = {tool!r}, {family!r}\n{program}",
        wrapper=[*unless_hung, sanitizer, "--tool", tool, "--error-exitcode", "1"],
    )
    assert "SUMMARY: 0 " in output
