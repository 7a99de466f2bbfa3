"""With batch_invariant, a row has the bits of a training forward in every other kind of call.

The sequences cross the 2,048 keys of a GPU's segment. Only their last rows are queries, which keeps
the emulator quick.
"""

import dataclasses
import runpy
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from backends import forward_and_save, newest_family, packed_inputs, random_inputs, random_upstream
from caches import normal, random_cache, run_paged
from reference import judge

from tileattn import _core

QUERIES = 150
SINKS = np.float32([3, -1, 0, 9])
FEATURES = {"window": (2300, 0), "softcap": 20.0, "sinks": SINKS}


def assert_same_bits(actual, expected, what):
    for name, got, wanted in zip(("out", "lse"), actual, expected, strict=True):
        bits = f"u{wanted.itemsize}"
        different = np.count_nonzero(got.view(bits) != np.ascontiguousarray(wanted).view(bits))
        assert different == 0, f"{what}: {different} of {wanted.size} entries of {name} differ"


@dataclasses.dataclass
class Sequence:
    """The last QUERIES rows of a causal sequence, and what training makes of them."""

    backend: object
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    options: dict

    def __post_init__(self):
        inputs = [x[None] for x in (self.q, self.k, self.v)]
        placed = [*map(self.backend.place, inputs)], self.backend.place_options(self.options)
        out, lse, _ = forward_and_save(*placed[0], config=self.backend.family, **placed[1])
        out, lse = map(self.backend.download, (out, lse))
        judge(*inputs, out, lse, gaussian=False, **self.options)
        self.out, self.lse = out[0], lse[0]

    def length_at(self, row):
        return len(self.k) - QUERIES + row

    def check(self, what, rows, out, lse):
        assert_same_bits((out, lse), (self.out[rows], self.lse[:, rows]), f"{what} of {rows}")

    def check_chunk(self, rows):
        keys = self.length_at(rows.stop)
        inputs = self.q[None, rows], self.k[None, :keys], self.v[None, :keys]
        out, lse = self.backend.run(*inputs, **self.options)
        self.check("a chunk", rows, out[0], lse[0])

    def check_packed(self, random):
        lengths_k = [int(random.integers(300)), len(self.k), 77]
        shape = {"heads": self.q.shape[1], "kv_heads": self.k.shape[1], "dim": self.k.shape[2]}
        inputs, offsets = packed_inputs("bf16", [9, QUERIES, 30], lengths_k, **shape)
        inputs = q, k, v = [x.astype(self.q.dtype) for x in inputs]
        rows, keys = slice(9, 9 + QUERIES), slice(lengths_k[0], -77)
        q[rows], k[keys], v[keys] = self.q, self.k, self.v
        v[-77:] = np.nan
        out, lse = self.backend.run(*inputs, **offsets, **self.options)
        self.check("a packed batch", slice(None), out[rows], lse[:, rows])

    def check_padded(self, random):
        before, after = map(int, random.integers(1, 200, 2))
        padding = [(before, after), (0, 0), (0, 0)]
        k, v = (
            np.stack([np.pad(x, padding, constant_values=np.nan)] * 2) for x in (self.k, self.v)
        )
        end = before + len(self.k)
        key_range = np.int32([[before + 5, before + 90], [before, end]])
        options = self.options | {"key_range": key_range, "q_offset": end - QUERIES}
        out, lse = self.backend.run(np.stack([self.q] * 2), k, v, **options)
        self.check("a padded batch", slice(None), out[1], lse[1])

    def cache_until(self, row, page_size, others):
        """The sequence is its last request."""
        keys = self.length_at(row)
        _, kv_heads, dim = self.k.shape
        cache = random_cache([*others, keys], page_size, kv_heads=kv_heads, dim=dim)
        cache = dataclasses.replace(
            cache, k=cache.k.astype(self.k.dtype), v=cache.v.astype(self.k.dtype)
        )
        slots = tuple(np.array([cache.slot(len(others), key) for key in range(keys)]).T)
        cache.k[slots], cache.v[slots] = self.k[:keys], self.v[:keys]
        return cache

    def check_paged(self, rows, page_size, others):
        cache = self.cache_until(rows.stop, page_size, others)
        q = np.stack([self.q[rows]] * (len(others) + 1))
        out, lse = run_paged(self.backend, q, cache, **self.options)
        self.check(f"pages of {page_size} beside {others}", rows, out[-1], lse[-1])

    def check_mixed(self, rows, page_size, others):
        cache = self.cache_until(rows.stop, page_size, others)
        counts = [1, 20, 3][: len(others)]
        q = np.concatenate([normal(self.q.dtype, sum(counts), *self.q.shape[1:]), self.q[rows]])
        offsets = np.int32([*np.cumsum([0, *counts]), len(q)])
        out, lse = run_paged(self.backend, q, cache, cu_seqlens_q=offsets, **self.options)
        self.check(
            f"a mixed batch on pages of {page_size}",
            rows,
            out[sum(counts) :],
            lse[:, sum(counts) :],
        )


def check_random_cuts(
    backend, seed, dtype, dim, options, *, kv_heads=1, deviation=None, pages=(16, 5)
):
    random = np.random.default_rng(seed)
    keys = int(random.choice([2048, 4096])) + int(random.integers(1, QUERIES))
    shape = {
        "batch": 1,
        "seq_q": QUERIES,
        "seq_k": keys,
        "heads": 4,
        "kv_heads": kv_heads,
        "dim": dim,
    }
    q, k, v = (x[0] for x in random_inputs(dtype, **shape, seed=seed))
    q = (q.astype(np.float32) * (deviation or random.choice([1, 4, 16]))).astype(q.dtype)
    sequence = Sequence(backend, q, k, v, {"causal": True, "batch_invariant": True, **options})
    sequence.check_packed(random)
    sequence.check_padded(random)

    # A decode, a speculative step and chunks, in any order.
    sizes = [1, 3, int(random.integers(9, 40))]
    for rows in pairwise(np.cumsum([0, *random.permutation([*sizes, QUERIES - sum(sizes)])])):
        rows = slice(*map(int, rows))
        page_size = random.choice(pages)
        sequence.check_chunk(rows)
        sequence.check_paged(rows, page_size, [])
        others = random.integers(110, 2500, random.integers(1, 4)).tolist()
        random.choice([sequence.check_paged, sequence.check_mixed])(rows, page_size, others)


@pytest.mark.parametrize("options", [{}, FEATURES], ids=["plain", "features"])
@pytest.mark.parametrize("seed", range(2))
def test_random_cuts(backend, seed, options):
    check_random_cuts(backend, seed, "bf16", 64, options)


@pytest.mark.parametrize("seed", range(2))
def test_random_cuts_among_the_families_that_the_library_chooses(gpu, seed):
    check_random_cuts(gpu, seed, "bf16", 128, {}, pages=[16])


@pytest.mark.parametrize(
    ("dtype", "dim", "kv_heads", "options"),
    [
        ("bf16", 32, 4, {}),
        ("bf16", 72, 2, {"sinks": SINKS}),
        ("bf16", 128, 1, FEATURES),
        ("bf16", 128, 4, {"window": (100, 0)}),
        ("bf16", 192, 2, {"alibi_slopes": np.float32([0.5, 0.1, 0.01, 0.001])}),
        ("bf16", 256, 1, {}),
        ("fp16", 128, 2, {}),
    ],
)
def test_other_heads(hardware, dtype, dim, kv_heads, options):
    check_random_cuts(hardware, dim, dtype, dim, options, kv_heads=kv_heads, pages=[16])


@pytest.mark.parametrize("options", [{}, FEATURES, {"window": (100, 0)}])
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_fp32(backend, options):
    check_random_cuts(backend, 5, "fp32", 40, options)


def test_scores_so_large_that_only_some_rows_subtract_their_max(backend):
    check_random_cuts(backend, 3, "bf16", 64, {}, deviation=200)


def test_the_families_agree_on_a_long_context(gpu):
    shape = {"batch": 1, "seq_q": QUERIES, "seq_k": 20_500, "heads": 4, "kv_heads": 1}
    inputs = (x[0] for x in random_inputs("bf16", **shape))
    sequence = Sequence(gpu.of_family("ampere"), *inputs, {"causal": True, "batch_invariant": True})

    def kernels_of(family, rows):
        gpu.of_family(family)
        (plan,) = _core.logged_plans(lambda: sequence.check_chunk(rows))
        return " ".join(plan.kernels)

    assert "combine" in kernels_of(None, slice(7, 8))
    if newest_family() == "hopper":
        assert "hopper_combine" in kernels_of("hopper", slice(100, 132))


@pytest.mark.parametrize("rows", [slice(70, 71), slice(100, 140)], ids=["decode", "chunk"])
@pytest.mark.parametrize("family", [None, "ampere"])
def test_keys_behind_a_window_may_be_dropped_2048_at_a_time(gpu, family, rows):
    """The keys that are left before the window may hold anything, or be masked."""
    shape = {"batch": 1, "seq_q": QUERIES, "seq_k": 4096 + QUERIES, "heads": 4, "kv_heads": 1}
    options = {"causal": True, "window": (300, 0), "batch_invariant": True}
    whole = Sequence(
        gpu.of_family(family), *(x[0] for x in random_inputs("bf16", **shape)), options
    )
    k, v = (x[None, 2048 - 9 : whole.length_at(rows.stop)].copy() for x in (whole.k, whole.v))
    hidden = k.shape[1] - (rows.stop - rows.start) - 300
    k[:, :hidden] = v[:, :hidden] = np.nan
    key_range = np.int32([[9, k.shape[1]]])
    for mask in {}, {"mask": np.arange(k.shape[1]) >= hidden}:
        out, lse = gpu.run(whole.q[None, rows], k, v, key_range=key_range, **options, **mask)
        whole.check(f"a sliding cache with {list(mask)}", rows, out[0], lse[0])


def test_the_example(place, monkeypatch, capsys):
    example = Path(__file__).parents[3] / "examples" / "same_bits.py"
    small = ["--prompt", "750", "--steps", "9"] if place.device == "cpu" else []
    monkeypatch.setattr("sys.argv", [str(example), "--device", place.device, *small])
    runpy.run_path(str(example), run_name="__main__")
    assert "batch_invariant=True: 0 of" in capsys.readouterr().out


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_sequences_gradients_do_not_depend_on_its_batch(hardware, dim):
    check_gradients(hardware, dim)


def test_gradients_in_the_family_that_the_library_chooses(gpu):
    check_gradients(gpu, 64)


@pytest.mark.parametrize(
    ("dim", "options"), [(64, {}), (128, {"window": (127, 0)}), (256, {})], ids=str
)
def test_nor_on_the_padding_at_its_end(backend, dim, options):
    """Only a padded batch has a key_range."""
    options = options | {"causal": True, "batch_invariant": True, "deterministic": True}
    dtype = backend.dtypes[-1]
    padded = random_inputs(dtype, batch=1, seq_q=530, seq_k=530, heads=2, kv_heads=1, dim=dim)
    padded.append(random_upstream(padded[0], padded[2])[0])
    for length in 390, 200, 20:
        padded[3][:, length:] = 0
        together = backend.run_backward(*padded, key_range=np.int32([[0, length]]), **options)
        for name, alone in backend.check_backward(
            *(x[:, :length] for x in padded), **options
        ).items():
            np.testing.assert_array_equal(alone, together[name][:, :length], err_msg=name)


def check_gradients(backend, dim, **options):
    options |= {"causal": True, "batch_invariant": True, "deterministic": True}
    shape = {"heads": 4, "kv_heads": 1, "dim": dim}
    dense = random_inputs("bf16", batch=5, seq_q=300, seq_k=300, **shape)
    dense.append(random_upstream(dense[0], dense[2])[0])
    together = backend.check_backward(*dense, **options)
    for name, alone in backend.run_backward(*(x[3:4] for x in dense), **options).items():
        np.testing.assert_array_equal(alone, together[name][3:4], err_msg=name)

    packed, offsets = packed_inputs("bf16", [41, 300, 700], **shape)
    packed.append(random_upstream(packed[0], packed[2])[0])
    together = backend.check_backward(*packed, **offsets, **options)
    options |= dict.fromkeys(offsets, np.int32([0, 300]))
    for name, alone in backend.run_backward(*(x[41:341] for x in packed), **options).items():
        np.testing.assert_array_equal(alone, together[name][41:341], err_msg=name)
