"""The GPU's gradient of a table that a score function reads, against that of the same bias."""

import numpy as np
import pytest
import reference
from backends import Results, call_of, find_framework, kernels, packed_inputs, random_upstream

import tileattn
from tileattn._ops.functions import with_traces

REACH = 20


def gradient_of_table(backend, inputs, d_out, table, **options):
    entries = tileattn.captured(backend.place(table))
    call = call_of(
        *map(backend.place, inputs),
        score_mod=lambda x, b, h, p, j: x + 2 * entries[h, (j - p).clip(-REACH, REACH) + REACH],
        mask_mod=lambda b, h, p, j: p - j < 70,
        **backend.place_options(options),
    )
    framework, call = find_framework("q", call.q), with_traces(call)
    results = Results(*kernels.forward(framework, call, saves=True), backend.place(d_out))
    gradients = kernels.staged_backward(framework, call, results, False, False, [True])
    return backend.download(gradients.d_captured[0])


def exact_gradient(inputs, d_out, table, offsets):
    sums = np.zeros(table.shape)
    for rows in map(slice, offsets, offsets[1:]):
        index = np.arange(rows.stop - rows.start)
        distance = index - index[:, None]
        places = slice(None), distance.clip(-REACH, REACH) + REACH
        arrays = (each[None, rows] for each in (*inputs, d_out))
        d_bias = reference.gradients(*arrays, bias=2 * table[places], mask=distance > -70)["d_bias"]
        np.add.at(sums, places, 2 * d_bias)
    return sums


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_a_packed_batch_of_any_magnitude(gpu, size):
    inputs, offsets = packed_inputs("bf16", [150, 7, 200], heads=2, kv_heads=1)
    d_out = random_upstream(inputs[0], inputs[2])[0]
    d_out = (size * d_out.astype(np.float32)).astype(d_out.dtype)
    table = np.random.default_rng(0).standard_normal((2, 2 * REACH + 1), np.float32)
    exact = exact_gradient(inputs, d_out, table, offsets["cu_seqlens_q"])
    loose, first, second = (
        gradient_of_table(gpu, inputs, d_out, table, deterministic=is_asked, **offsets)
        for is_asked in (False, True, True)
    )
    assert first.tobytes() == second.tobytes()
    assert np.linalg.norm(first - exact) < 2e-3 * np.linalg.norm(exact)
    assert np.linalg.norm(np.float64(first) - loose) < 1e-6 * np.linalg.norm(exact)
