"""KV caches for cases, and how the calls on them are run and judged."""

import dataclasses
from itertools import pairwise

import numpy as np
from backends import guarded
from reference import INPUT_DTYPES, judge, result_dtype

import tileattn

# What a table holds past a request's length. Page 0 exists, and is all NaN.
GARBAGE_PAGES = [0, -1, 2**31 - 1, -(2**31)]


@dataclasses.dataclass
class Cache:
    k: np.ndarray
    v: np.ndarray
    seqlens_k: np.ndarray
    page_table: np.ndarray | None
    key_starts: np.ndarray | None = None

    @property
    def page_size(self):
        return self.k.shape[1]

    @property
    def capacity(self):
        return self.page_size * (1 if self.page_table is None else self.page_table.shape[1])

    @property
    def paging(self):
        paging = {"seqlens_k": self.seqlens_k, "page_table": self.page_table}
        return paging if self.key_starts is None else paging | {"key_starts": self.key_starts}

    def left_padded(self, starts):
        """Fills the padding with NaN, and takes away the pages that hold nothing else."""
        for request, start in enumerate(np.clip(starts, 0, self.seqlens_k)):
            for position in range(start):
                self.k[self.slot(request, position)] = np.nan
                self.v[self.slot(request, position)] = np.nan
            if self.page_table is not None:
                self.page_table[request, : start // self.page_size] = -1
        return dataclasses.replace(self, key_starts=np.asarray(starts))

    def slot(self, request, position):
        """(page, row) of a token, or None if it has no place."""
        if not 0 <= position < self.capacity:
            return None
        entry, row = divmod(position, self.page_size)
        page = request if self.page_table is None else self.page_table[request, entry]
        return (page, row) if 0 <= page < len(self.k) else None

    def gathered(self):
        """(k, v, cu_seqlens_k), as `attention_varlen` takes them."""
        lengths = self.seqlens_k.clip(0, self.capacity)
        starts = np.clip(0 if self.key_starts is None else self.key_starts, 0, lengths)
        slots = [self.slot(r, p) for r, end in enumerate(lengths) for p in range(starts[r], end)]
        k, v = (np.zeros((len(slots), *x.shape[2:]), x.dtype) for x in (self.k, self.v))
        for token, slot in enumerate(slots):
            if slot is not None:
                k[token], v[token] = self.k[slot], self.v[slot]
        return k, v, np.cumsum([0, *(lengths - starts)])

    def of_requests(self, requests):
        """The same pages, with only these requests."""
        return Cache(self.k, self.v, self.seqlens_k[requests], self.page_table[requests])


def normal(dtype, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype)


def random_cache(
    lengths, page_size=16, *, dtype="bf16", kv_heads=2, dim=64, dim_v=None, fused=False
):
    """Shuffled pages between guard zones, with NaN wherever no token is.

    A `page_size` of None makes it contiguous, and `fused` makes K and V share an allocation.
    """
    dtype, room = INPUT_DTYPES[dtype], max(lengths, default=0) + 1
    if page_size is None:
        pages, page_size, table = len(lengths), room + -room % 16, None
    else:
        counts = [-(-length // page_size) for length in lengths]
        pages = sum(counts) + 1
        table = np.resize(np.int32(GARBAGE_PAGES), (len(lengths), -(-room // page_size)))
        shuffled = np.random.default_rng(0).permutation(pages - 1) + 1
        for entries, (first, end) in zip(table, pairwise(np.cumsum([0, *counts])), strict=True):
            entries[: end - first] = shuffled[first:end]
    if fused:
        k, v = guarded((pages, 2, kv_heads, page_size, dim), dtype).transpose(1, 0, 3, 2, 4)
    else:
        k, v = (guarded((pages, page_size, kv_heads, d), dtype) for d in (dim, dim_v or dim))

    cache = Cache(k, v, np.int32(lengths), table)
    slots = [cache.slot(r, p) for r, length in enumerate(lengths) for p in range(length)]
    used = tuple(np.array(slots, int).reshape(-1, 2).T)
    for seed, array in enumerate((k, v), start=1):
        array[used] = normal(dtype, len(slots), *array.shape[2:], seed=seed)
    return cache


def latent_cache(lengths, page_size=64, *, dim=576, dim_v=512, kv_heads=1, dtype="bf16"):
    cache = random_cache(lengths, page_size, dtype=dtype, kv_heads=kv_heads, dim=dim, dim_v=8)
    return dataclasses.replace(cache, v=cache.k[..., :dim_v])


def random_queries(cache, seq_q, group=4, dtype=None):
    """(batch, seq_q, heads, dim) or, for a list of lengths, packed; and the options for that."""
    *_, kv_heads, dim = cache.k.shape
    dtype = result_dtype(cache.k) if dtype is None else INPUT_DTYPES[dtype]
    if isinstance(seq_q, int):
        return normal(dtype, len(cache.seqlens_k), seq_q, kv_heads * group, dim), {}
    offsets = np.cumsum([0, *seq_q], dtype=np.int32)
    return normal(dtype, offsets[-1], kv_heads * group, dim), {"cu_seqlens_q": offsets}


def place_cache(backend, cache):
    return backend.place_together(cache.k, cache.v)


def run_paged(backend, q, cache, *, out=None, **options):
    """(out, lse) of attention_paged, into NaN. Checks the memory around `out`."""
    if out is None:
        out = guarded((*q.shape[:-1], cache.v.shape[-1]), result_dtype(q))
    (memory, placed_out), placed_q = backend.place_with_memory(out), backend.place(q)
    _, caches = place_cache(backend, cache)
    placed = backend.place_options(cache.paging | options)
    returned, lse = tileattn.attention_paged(
        placed_q, *caches, return_lse=True, out=placed_out, config=backend.family, **placed
    )
    assert returned is placed_out
    return backend.download_guarded(placed_out, memory), backend.download(lse)


def judge_paged(q, cache, out, lse, *, cu_seqlens_q=None, **options):
    """Asserts that the results are those of attention on the gathered keys."""
    if cu_seqlens_q is None:
        batch, seq_q, heads, _ = q.shape
        assert (out.shape[:-1], lse.shape) == (q.shape[:-1], (batch, heads, seq_q))
        cu_seqlens_q = np.arange(batch + 1) * seq_q
        q, out = (x.reshape(batch * seq_q, *x.shape[2:]) for x in (q, out))
        if (indices := options.get("key_indices")) is not None:
            options["key_indices"] = indices.reshape(batch * seq_q, indices.shape[-1])
        lse = lse.swapaxes(0, 1).reshape(heads, batch * seq_q)
    k, v, cu_seqlens_k = cache.gathered()
    judge(q, k, v, out, lse, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, **options)


def check_paged(backend, cache, seq_q, group=4, *, causal=True, dtype=None, **options):
    """Runs attention_paged on random queries and judges the result."""
    q, packing = random_queries(cache, seq_q, group, dtype)
    options |= packing | {"causal": causal}
    results = run_paged(backend, q, cache, **options)
    judge_paged(q, cache, *results, fp8_mma=backend.may_use_fp8_mma(q), **options)
