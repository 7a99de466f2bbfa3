"""Seeded random problems over all passes, features, layouts and families.

Each set of features is a kernel of its own. So a test draws one kind of problem, and then several
problems of that kind, with other shapes, layouts and distributions of values.
"""

import ml_dtypes
import numpy as np
import pytest
from backends import made_alike, packed_inputs, random_inputs, random_upstream
from caches import judge_paged, random_cache, random_queries, run_paged
from features import ALL_FEATURES, ALL_PACKED_FEATURES, draw_options, draw_scales
from test_layouts import LAYOUTS

KINDS = 50
PASSES = ["forward", "backward", "cache"]
HEAD_DIMS = [(d, d) for d in (32, 40, 64, 64, 72, 96, 128, 128, 128, 192, 256)]
HEAD_DIMS += [(192, 128), (64, 128), (512, 320)]
DISTRIBUTIONS = ["gaussian", "gaussian", "sharp rows", "shared offsets", "alike tokens"]


class Kind:
    is_left_padded = False

    def __init__(self, backend, number, seed, has_few_queries=False, is_short=False, is_fp8=False):
        self.backend, self.has_few_queries, self.is_short = backend, has_few_queries, is_short
        self.random = np.random.default_rng([number, backend.family == "ampere", seed])
        self.name = PASSES[number % len(PASSES)]
        self.is_packed = self.random.random() < 0.4 and not has_few_queries
        if has_few_queries and self.name == "cache":
            self.name = "forward"
        self.dtype, self.group = self.one_of(*backend.dtypes), self.one_of(1, 1, 2, 3, 4, 20)
        self.dim, self.dim_v = self.one_of(*HEAD_DIMS)
        self.is_invariant = self.random.random() < 0.3
        if self.name != "cache" and self.random.random() < 0.1:
            self.dim = self.dim_v = 59

        if is_short:  # a backward pass runs the forward too
            self.name, self.is_packed = "backward", False
            self.dim, self.dim_v = (min(dim, 128) for dim in (self.dim, self.dim_v))

        self.kv_dtype = "e4m3" if is_fp8 else self.dtype
        if is_fp8:
            self.name = self.one_of("forward", "cache", "cache")
            self.dtype = self.one_of(self.dtype, "e4m3")
            if self.name == "cache":  # which is never padded
                self.dim, self.dim_v = (dim + -dim % 16 for dim in (self.dim, self.dim_v))

        has_operands = self.name != "cache" and not self.is_packed
        offered = [*ALL_FEATURES, "fp32 bias"] if has_operands else [*ALL_PACKED_FEATURES]
        if self.name != "cache" and not is_fp8:
            offered += ["dropout", "deterministic"] if self.name == "backward" else ["dropout"]
        chance = self.one_of(0.1, 0.3, 0.5)
        self.features = [name for name in ["q_offset", *offered] if self.random.random() < chance]
        self.features += self.one_of([], ["causal"])

    def one_of(self, *choices):
        return choices[self.random.integers(len(choices))]

    def check_next(self):
        self.seed = int(self.random.integers(2**31))
        self.longest = self.one_of(8, 64, 150, 300, 300, 600)
        if self.is_short:
            self.longest = self.one_of(16, 32, 64, 64)
        if self.group > 4 or self.dim > 256:
            self.longest = min(self.longest, 150)
        self.batch, self.kv_heads = self.random.integers(1, 3 if self.longest > 300 else [5, 3], 2)
        if self.is_short and self.group <= 4:
            self.batch *= self.one_of(1, 5)
        self.scale = self.random.uniform(0.5, 1.5) * self.dim**-0.5
        self.distribution = self.one_of(*DISTRIBUTIONS)
        if self.dtype == "e4m3" and self.backend.family == "hopper":
            self.distribution = "gaussian"  # the only one for which FP8 tensor cores have a limit
        self.gaussian = self.distribution == "gaussian"
        getattr(self, f"check_{self.name}")()

    def check_forward(self):
        inputs, options = self.inputs_and_options()
        self.backend.check(*inputs, gaussian=self.gaussian, **options)

    def check_backward(self):
        (q, k, v), options = self.inputs_and_options()
        d_out, d_lse = random_upstream(q, v, self.seed)
        d_lse = self.one_of(d_lse, None)
        self.backend.check_backward(
            q, k, v, self.laid_out(d_out), d_lse=d_lse, gaussian=self.gaussian, **options
        )

    def check_cache(self):
        lengths = self.random.integers(3 * self.longest, size=self.batch).tolist()
        shape = {"kv_heads": self.kv_heads, "dim": self.dim, "dim_v": self.dim_v}
        is_fused = self.dim == self.dim_v and self.one_of(False, True)
        page_size = self.one_of(None, 1, 7, 16, 16, 64)
        cache = random_cache(lengths, page_size, dtype=self.kv_dtype, fused=is_fused, **shape)
        if self.is_left_padded:
            cache = cache.left_padded(self.random.integers(np.add(lengths, 1)))
        seq_q = [self.one_of(1, 1, 3, 8, 9, self.longest) for _ in lengths]
        seq_q = seq_q if self.is_packed else seq_q[0]
        q, options = random_queries(cache, seq_q, self.group, self.dtype)
        self.redistribute(q, cache.k, cache.v)
        rows = q.reshape(-1, *q.shape[-2:])
        keys = np.empty((sum(lengths), 0, 0))
        options |= draw_options(self.features, rows, keys, None, batch=self.batch, seed=self.seed)
        options |= self.scales(q)
        results = run_paged(
            self.backend, self.laid_out(q), cache, batch_invariant=self.is_invariant, **options
        )
        rule = {"gaussian": self.gaussian, "fp8_mma": self.backend.may_use_fp8_mma(q)}
        judge_paged(q, cache, *results, **rule, **options)

    def inputs_and_options(self):
        shape = {"heads": self.kv_heads * self.group, "kv_heads": self.kv_heads}
        shape |= {"dim": self.dim, "dim_v": self.dim_v, "seed": self.seed}
        shape["kv_dtype"] = self.kv_dtype
        if self.is_packed:
            lengths = self.random.integers(self.longest + 1, size=(2, self.batch))
            inputs, options = packed_inputs(self.dtype, *lengths, **shape)
        else:
            seq_q, seq_k = self.random.integers(self.longest // 2, self.longest + 1, 2)
            if self.has_few_queries:
                seq_q, seq_k = 1 + seq_q % 8, 250 + 3 * seq_k
            inputs = random_inputs(self.dtype, batch=self.batch, seq_q=seq_q, seq_k=seq_k, **shape)
            options = {}
        batch = self.batch if self.is_packed else None
        options |= draw_options(self.features, *inputs, batch=batch, seed=self.seed)
        self.redistribute(*inputs)
        if "bias" in options and self.one_of(False, True):
            options["bias"], self.gaussian = self.with_finite_mask(options["bias"]), False
        options |= self.scales(inputs[0]) | {"batch_invariant": self.is_invariant}
        return [*map(self.laid_out, inputs)], options

    def scales(self, q):
        if self.kv_dtype != "e4m3":
            return {"scale": self.scale}
        return {"scale": self.scale} | draw_scales(q, self.batch, self.kv_heads, seed=self.seed)

    def redistribute(self, q, k, v):
        """Turns unit-normal values into those of the problem's distribution, in place."""
        if self.distribution == "sharp rows":
            q[...] = q * self.random.uniform(3, 30)
        for array in (q, k, v):
            seed = self.random.integers(2**31)
            if self.distribution == "alike tokens":
                array[...] = made_alike(array, self.one_of(1 / 2, 1 / 4, 1 / 16), seed)
            if self.distribution == "shared offsets":
                channels = self.random.random(array.shape[-1]) < self.one_of(0, 0.05, 1)
                array[...] = array + channels * self.random.uniform(-8, 8)

    def with_finite_mask(self, bias):
        """As models pad: the lowest finite number on some keys, and on whole rows."""
        is_hidden = self.random.random(bias.shape[-1]) < 0.3
        is_hidden = is_hidden | (self.random.random((*bias.shape[:-1], 1)) < 0.2)
        return np.where(is_hidden, ml_dtypes.finfo(bias.dtype).min, bias).astype(bias.dtype)

    def laid_out(self, array):
        """The same values, half of the time in another layout."""
        if array.size == 0 or self.one_of(False, True):
            return array
        names = [
            name for name in LAYOUTS if name != "reversed" or self.backend.has_negative_strides
        ]
        shape = array.shape if array.ndim == 4 else (1, *array.shape)
        view = LAYOUTS[self.one_of(*names)](*shape, array.dtype)
        view[...] = array
        return view if array.ndim == 4 else view[0]


@pytest.mark.parametrize("number", range(KINDS))
def test_random_problems(hardware, number, request):
    check_several(Kind(hardware, number, request.config.getoption("random_seed")), request)


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(KINDS, KINDS + 15))
def test_random_problems_for_the_decode_kernel(cuda, number, request):
    check_several(
        Kind(cuda, number, request.config.getoption("random_seed"), has_few_queries=True), request
    )


@pytest.mark.parametrize("number", range(KINDS + 15, KINDS + 35))
def test_random_problems_for_the_short_family(gpu, number, request):
    check_several(
        Kind(gpu, number, request.config.getoption("random_seed"), is_short=True), request
    )


@pytest.mark.parametrize("number", range(KINDS + 35, KINDS + 60))
def test_random_problems_in_fp8(hardware, number, request):
    check_several(
        Kind(hardware, number, request.config.getoption("random_seed"), is_fp8=True), request
    )


@pytest.mark.parametrize("number", range(KINDS + 60, KINDS + 80))
def test_random_problems_with_functions(hardware, number, request):
    check_with_functions(hardware, number, request)


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(KINDS + 80, KINDS + 95))
def test_random_problems_with_functions_in_any_family(cuda, number, request):
    check_with_functions(cuda, number, request, has_few_queries=number % 3 == 0)


@pytest.mark.parametrize("number", range(KINDS + 95, KINDS + 110))
def test_random_problems_with_left_padding(hardware, number, request):
    seed = request.config.getoption("random_seed")
    kind = Kind(hardware, number, seed, is_fp8=number % 5 == 0)
    kind.name, kind.is_left_padded = "cache", True
    kind.dim, kind.dim_v = (dim + -dim % 16 for dim in (kind.dim, kind.dim_v))
    kind.features = [name for name in kind.features if name in {"q_offset", *ALL_PACKED_FEATURES}]
    kind.features += kind.one_of([], [], ["mask_mod"], ["score_mod"])
    check_several(kind, request)


def check_with_functions(backend, number, request, **traits):
    seed = request.config.getoption("random_seed")
    kind = Kind(backend, number, seed, is_fp8=number % 4 == 0, **traits)
    kind.features += [
        kind.one_of("mask_mod", "mask_mod by head"),
        *kind.one_of([], [], ["score_mod"]),
    ]
    check_several(kind, request)


def check_several(kind, request):
    for _ in range(-(-request.config.getoption("random_problems") // KINDS)):
        try:
            kind.check_next()
        except AssertionError as error:
            problem = {
                name: x for name, x in vars(kind).items() if name not in ("backend", "random")
            }
            raise AssertionError(f"{error}\nin {problem}") from error
