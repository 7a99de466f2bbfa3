"""flash-attn's interface, against plain attention in float64."""

import importlib
import inspect
import itertools
import math
import random

import numpy as np
import pytest
from flash_attn_reference import exact, plain, plain_dense, plain_kvcache, plain_packed

import tileattn

torch = pytest.importorskip("torch")


fa = tileattn.flash_attn
padding = importlib.import_module("tileattn.flash_attn.bert_padding")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

HEADS, KV_HEADS, CAPACITY = 4, 2, 48


class Place:
    """Makes tensors. The GPU gets one dtype and head dim, because each costs a compilation."""

    def __init__(self, device="cpu", dim=16):
        torch.manual_seed(0)
        self.device = device
        self.dtype, self.dim = (torch.float32, dim) if device == "cpu" else (torch.bfloat16, 64)

    def rows(self, *shape, grad=False):
        return torch.randn(*shape, self.dim).to(self.device, self.dtype).requires_grad_(grad)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self, lengths):
        return self.ints([0, *itertools.accumulate(lengths)])

    def slopes(self, *batch):
        return (0.3 * torch.rand(*batch, HEADS)).to(self.device)

    def rotary(self, pairs):
        angles = 2 * math.pi * torch.rand(CAPACITY + 16, pairs)
        return {
            "rotary_cos": angles.cos().to(self.device, self.dtype),
            "rotary_sin": angles.sin().to(self.device, self.dtype),
        }


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return Place(request.param)


@pytest.fixture
def cpu():
    return Place()


def assert_near(actual, expected, dtype):
    tolerance = 4e-2 if dtype == torch.bfloat16 else 1e-4
    torch.testing.assert_close(exact(actual), expected.detach(), rtol=tolerance, atol=tolerance)


def check_training(function, reference, *inputs):
    """`function` gives flash-attn's three results, and `reference` the first two."""
    doubles = [exact(x).requires_grad_() for x in inputs]
    (out, lse, probabilities), expected = function(*inputs), reference(*doubles)
    assert (out.dtype, lse.dtype, probabilities) == (inputs[0].dtype, torch.float32, None)
    d_out = torch.randn_like(out)
    gradients = torch.autograd.grad(out, inputs, d_out)
    expected += torch.autograd.grad(expected[0], doubles, exact(d_out))
    for actual, wanted in zip((out, lse, *gradients), expected, strict=True):
        assert_near(actual, wanted, out.dtype)


def check_kvcache(arguments, function=fa.flash_attn_with_kvcache):
    expected = plain_kvcache(**arguments)
    out, lse = function(**arguments, return_softmax_lse=True)
    assert (out.dtype, lse.dtype) == (arguments["q"].dtype, torch.float32)
    assert not out.requires_grad
    results = out, lse, arguments["k_cache"], arguments["v_cache"]
    for actual, wanted in zip(results, expected, strict=True):
        assert_near(actual, wanted, out.dtype)


def step_arguments(place, seq_q=1, new=1, slots=3, size=CAPACITY):
    arguments = {
        "q": place.rows(3, seq_q, HEADS),
        "k_cache": place.rows(slots, size, KV_HEADS),
        "v_cache": place.rows(slots, size, KV_HEADS),
        "cache_seqlens": place.ints([30, 7, 18]),
    }
    if new:
        arguments |= {"k": place.rows(3, new, KV_HEADS), "v": place.rows(3, new, KV_HEADS)}
    return arguments


def block_table(place):
    """For three sequences in a cache of ten blocks."""
    return place.ints([[4, 0, 7], [9, 2, 5], [1, 8, 3]])


def random_options(rng, place, batch):
    choices = {
        "softmax_scale": rng.uniform(0.05, 0.5),
        "causal": True,
        "window_size": (rng.choice([-1, 0, 3, 11]), rng.choice([-1, 0, 2, 9])),
        "softcap": rng.uniform(1, 5),
        "alibi_slopes": place.slopes(*rng.choice([(), (batch,)])),
    }
    return {name: value for name, value in choices.items() if rng.random() < 0.4}


# Names and signatures

TAIL = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
CU = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {TAIL}",
    "flash_attn_kvpacked_func": f"q, kv, {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv, {TAIL}",
    "flash_attn_varlen_func": f"q, k, v, {CU}, {TAIL}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {CU}, {TAIL}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {TAIL}",
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
        "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, "
        "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
        "rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False"
    ),
}
PADDING_SIGNATURES = {
    "index_first_axis": "input, indices",
    "index_first_axis_residual": "input, indices",
    "index_put_first_axis": "values, indices, first_axis_dim",
    "pad_input": "hidden_states, indices, batch, seqlen",
    "unpad_input": "hidden_states, attention_mask, unused_mask=None",
    "unpad_input_for_concatenated_sequences": "hidden_states, attention_mask_in_length",
}


def signature_of(function):
    parameters = inspect.signature(function).parameters.values()
    assert {parameter.kind for parameter in parameters} == {inspect.Parameter.POSITIONAL_OR_KEYWORD}
    return ", ".join(str(parameter.replace(annotation=parameter.empty)) for parameter in parameters)


@pytest.mark.parametrize(("module", "expected"), [(fa, SIGNATURES), (padding, PADDING_SIGNATURES)])
def test_signatures(module, expected):
    assert {name: signature_of(getattr(module, name)) for name in module.__all__} == expected


def test_the_interface_module_has_the_same_functions():
    interface = importlib.import_module("tileattn.flash_attn.flash_attn_interface")
    assert all(getattr(interface, name) is getattr(fa, name) for name in SIGNATURES)


# Dense and packed sequences


def check_dense(place, form, seq_q, seq_k, **options):
    function = getattr(fa, f"flash_attn_{form}func")
    check_training(
        lambda *inputs: function(*inputs, return_attn_probs=True, **options),
        lambda *inputs: plain_dense(*split_up(inputs), **options),
        *inputs_of(place, form, (2, seq_q), (2, seq_k)),
    )


def check_varlen(place, form, lengths_q, lengths_k, **options):
    packing = place.offsets(lengths_q), place.offsets(lengths_k), max(lengths_q), max(lengths_k)
    if form == "qkvpacked_":
        lengths_k, packing = lengths_q, packing[::2]
    function = getattr(fa, f"flash_attn_varlen_{form}func")
    check_training(
        lambda *inputs: function(*inputs, *packing, return_attn_probs=True, **options),
        lambda *inputs: plain_packed(*split_up(inputs), lengths_q, lengths_k, **options),
        *inputs_of(place, form, (sum(lengths_q),), (sum(lengths_k),)),
    )


def inputs_of(place, form, queries, keys):
    shapes = {
        "": [(*queries, HEADS), (*keys, KV_HEADS), (*keys, KV_HEADS)],
        "kvpacked_": [(*queries, HEADS), (*keys, 2, KV_HEADS)],
        "qkvpacked_": [(*queries, 3, HEADS)],
    }
    return [place.rows(*shape, grad=True) for shape in shapes[form]]


def split_up(inputs):
    *first, last = inputs
    return inputs if len(inputs) == 3 else [*first, *last.movedim(-3, 0)]


FORMS = ["", "kvpacked_", "qkvpacked_"]


@pytest.mark.parametrize("form", FORMS)
def test_dense(place, form):
    check_dense(place, form, 37, 50, causal=True)


@pytest.mark.parametrize("form", FORMS)
def test_varlen(place, form):
    check_varlen(place, form, [20, 0, 33], [41, 5, 33], causal=True)


@pytest.mark.parametrize("seed", range(40))
def test_random_training_calls(seed):
    rng = random.Random(seed)
    place, form = Place(dim=rng.choice([8, 20, 32])), rng.choice(FORMS)
    options = random_options(rng, place, 2)
    if seed % 2:
        check_dense(place, form, rng.randint(1, 30), rng.randint(1, 30), **options)
    else:
        lengths = ([rng.randint(1, 30), rng.randint(0, 30)] for _ in "qk")
        check_varlen(place, form, *lengths, **options)


@pytest.mark.parametrize("is_odd", [False, True])
def test_varlen_with_a_block_table(place, is_odd):
    place.dim -= 5 * is_odd
    lengths_q, lengths_k, table = [12, 1, 5], [40, 17, 5], block_table(place)
    q, k, v = place.rows(18, HEADS), place.rows(10, 16, KV_HEADS), place.rows(10, 16, KV_HEADS)
    packing = place.offsets(lengths_q), place.offsets(lengths_k), 12, 40
    out, lse, probabilities = fa.flash_attn_varlen_func(
        q, k, v, *packing, causal=True, return_attn_probs=True, block_table=table
    )

    def gathered(cache):
        sequences = exact(cache)[table.cpu()].flatten(1, 2)
        return torch.cat([rows[:length] for rows, length in zip(sequences, lengths_k, strict=True)])

    expected = plain_packed(exact(q), gathered(k), gathered(v), lengths_q, lengths_k, causal=True)
    assert_near(out, expected[0], place.dtype)
    assert_near(lse, expected[1], place.dtype)
    assert probabilities is None


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", ["q", "k"])
def test_a_block_table_has_a_forward_but_no_backward(name, is_compiled):
    tensors = {"q": torch.randn(X[0].shape), "k": torch.randn(X.shape)}
    expected = with_blocks(**tensors, return_attn_probs=True)
    tensors[name].requires_grad_()
    results = (compiled(with_blocks) if is_compiled else with_blocks)(
        **tensors, return_attn_probs=True
    )
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    for result in results[:2]:
        with pytest.raises(RuntimeError, match="no backward with block_table"):
            (result.sum() + tensors[name].sum()).backward(retain_graph=True)


def test_a_block_table_with_an_unused_tail_of_offsets():
    q, k, table = torch.randn(X[0].shape), torch.randn(X.shape), TABLE[:2]
    padded = torch.nn.functional.pad(OFFSETS, (0, 2))
    queries = torch.cat([OFFSETS, OFFSETS[-1:].expand(2)])
    out = fa.flash_attn_varlen_func(q, k, k, queries, padded, 4, 4, block_table=table.repeat(2, 1))
    torch.testing.assert_close(out, with_blocks(q, k))


INTEGER_KINDS = {
    "0-d tensor": torch.tensor,
    "1-element tensor": lambda n: torch.tensor([n], dtype=torch.int32),
    "NumPy scalar": np.int16,
    "0-d array": np.array,
    "1-element array": lambda n: np.array([n]),
}


@pytest.mark.parametrize("kind", INTEGER_KINDS)
def test_any_integer_like_value_counts_as_its_integer(place, kind):
    q, offsets = place.rows(9, HEADS), place.offsets([4, 5])
    step = step_arguments(place, new=0)

    def results(n):
        options = {"causal": n(1), "window_size": (n(2), n(-1))}
        lse = {"deterministic": n(0), "return_attn_probs": n(1)}
        return (
            fa.flash_attn_func(q[None], q[None], q[None], n(0), **options, **lse),
            fa.flash_attn_varlen_func(q, q, q, offsets, offsets, n(5), n(5), **options),
            fa.flash_attn_with_kvcache(
                **step | {"cache_seqlens": n(7)}, num_splits=n(1), **options
            ),
            padding.pad_input(q, torch.arange(9, device=place.device), n(2), n(5)),
        )

    torch.testing.assert_close(results(INTEGER_KINDS[kind]), results(int), rtol=0, atol=0)


@pytest.mark.parametrize("make", [torch.tensor, np.array])
def test_a_window_and_real_numbers_as_arrays(cpu, make):
    q = cpu.rows(2, 9, HEADS)

    def result(convert, function=fa.flash_attn_func):
        torch.manual_seed(0)
        return function(q, q, q, convert(0.25), convert(0.5), False, convert([3, 1]), convert(2.0))

    expected = result(lambda value: value)
    assert torch.equal(result(make), expected)
    torch.compiler.reset()
    assert torch.equal(result(make, torch.compile(fa.flash_attn_func, backend="eager")), expected)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_autocast_casts_only_what_flash_attn_would_refuse(place, is_compiled):
    attend = compiled(fa.flash_attn_func) if is_compiled else fa.flash_attn_func
    q, k = (place.rows(2, 9, HEADS).bfloat16() for _ in "qk")
    beyond_fp16 = 1e6 * k
    with torch.autocast(place.device, torch.float16):
        out = attend(q, k, beyond_fp16)
        assert attend(q.float(), k, -k).dtype == torch.float16
    assert torch.equal(out, fa.flash_attn_func(q, k, beyond_fp16))


def test_what_flash_attn_tolerates(cpu):
    q, slopes, offsets = (
        cpu.rows(9, HEADS, grad=True),
        cpu.slopes().requires_grad_(),
        cpu.offsets([4, 5]),
    )
    longest = offsets.diff().max()
    out = fa.flash_attn_varlen_func(
        q, q, q, offsets, offsets, longest, longest, 0, None, 1, [-2, -1], -1, slopes, None, 0
    )
    expected = plain_packed(*[exact(q)] * 3, [4, 5], [4, 5], causal=True, alibi_slopes=slopes)
    assert_near(out, expected[0], cpu.dtype)
    out.sum().backward()
    assert slopes.grad is None


@pytest.mark.parametrize("is_packed", [False, True])
def test_dropout_zeroes_weights_and_scales_the_others(cpu, is_packed):
    q, v = torch.zeros(1, 16, HEADS, 16), torch.eye(16)[None, :, None].expand(1, 16, HEADS, 16)
    if is_packed:
        offsets = cpu.offsets([16])
        weights = fa.flash_attn_varlen_func(q[0], q[0], v[0], offsets, offsets, 16, 16, 0.25)
    else:
        weights = fa.flash_attn_func(q, q, v, 0.25)
    kept = weights[weights != 0]
    torch.testing.assert_close(kept, torch.full_like(kept, 1 / 16 / 0.75))
    assert kept.numel() / weights.numel() == pytest.approx(0.75, abs=0.06)


# The KV cache


def cache_case(place, case, seq_q=1):
    """All cases are causal, so that on the GPU they share their kernels."""
    arguments = step_arguments(place, seq_q, seq_q) | {"causal": True}
    if case == "blocks":
        arguments |= step_arguments(place, seq_q, seq_q, slots=10, size=16)
        return arguments | {"block_table": block_table(place)} | place.rotary(place.dim // 2)
    if case == "int":
        return arguments | step_arguments(place, seq_q, seq_q, slots=4) | {"cache_seqlens": 11}
    if case == "leftpad":
        arguments |= step_arguments(place, seq_q, seq_q, slots=5) | place.rotary(place.dim // 4)
        indices = {
            "cache_batch_idx": place.ints([4, 0, 2]),
            "cache_leftpad": place.ints([9, 0, 18]),
        }
        return arguments | indices | {"rotary_interleaved": False}
    return arguments


CACHE_CASES = ["plain", "blocks", "int", "leftpad"]


@pytest.mark.parametrize("case", CACHE_CASES)
def test_decoding(place, case):
    check_kvcache(cache_case(place, case))


@pytest.mark.parametrize("case", ["blocks", "leftpad"])
def test_prefill(place, case):
    check_kvcache(cache_case(place, case, seq_q=12))


def in_layout(cache, layout):
    if layout == "heads_first":
        return cache.transpose(1, 2).contiguous().transpose(1, 2)
    if layout == "tokens_first":
        return cache.transpose(0, 1).contiguous().transpose(0, 1)
    if layout == "part_of_longer":
        return torch.cat([cache, cache], dim=1)[:, 5 : 5 + cache.shape[1]]
    return torch.stack([cache, cache], dim=2)[:, :, 1] if layout == "fused" else cache


LAYOUTS = ["contiguous", "heads_first", "tokens_first", "part_of_longer", "fused"]


@pytest.mark.parametrize("seed", range(150))
def test_random_steps(seed):
    rng = random.Random(seed)
    place, seq_q = Place(dim=rng.choice([8, 16, 20])), rng.choice([1, 1, 3, 10])
    new, is_paged = rng.choice([0, 2, seq_q, seq_q]), rng.random() < 0.3
    slots, size = (10, 16) if is_paged else (rng.choice([3, 5]), CAPACITY)
    arguments = step_arguments(place, seq_q, new, slots, size) | random_options(rng, place, 3)
    layout = rng.choice(LAYOUTS)
    arguments["k_cache"] = in_layout(arguments["k_cache"], layout)
    arguments["v_cache"] = in_layout(arguments["v_cache"], rng.choice([layout, *LAYOUTS[:2]]))
    lengths = [rng.randint(0, CAPACITY - new) for _ in range(3)]
    choices = [place.ints(lengths), place.ints(lengths), max(lengths), None]
    arguments["cache_seqlens"] = rng.choice(choices[:3] if new else choices)
    arguments["num_splits"] = rng.choice([0, 1, 4])
    if is_paged:
        arguments["block_table"] = block_table(place)
    if not is_paged and rng.random() < 0.5:
        arguments["cache_batch_idx"] = place.ints(rng.sample(range(slots), 3))
    if not is_paged and rng.random() < 0.5:
        arguments["cache_leftpad"] = place.ints([rng.randint(0, length) for length in lengths])
    if new and rng.random() < 0.6:
        arguments |= place.rotary(rng.randint(1, place.dim // 2))
        arguments["rotary_interleaved"] = rng.random() < 0.5
    check_kvcache(arguments)


def test_a_step_changes_only_the_caches(cpu):
    arguments = cache_case(cpu, "leftpad", seq_q=2)
    names = [name for name, x in arguments.items() if torch.is_tensor(x) and "_cache" not in name]
    before = {name: arguments[name].clone() for name in names}
    assert fa.flash_attn_with_kvcache(**arguments).shape == arguments["q"].shape
    torch.testing.assert_close({name: arguments[name] for name in names}, before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["q", "k_cache", "k", "rotary_cos"])
def test_a_step_takes_tensors_that_require_grad(cpu, name):
    arguments = cache_case(cpu, "leftpad")
    arguments[name].requires_grad_()
    check_kvcache(arguments)


def test_left_padding_and_neighbours_never_affect_a_result(cpu):
    arguments = step_arguments(cpu, new=0) | {"cache_seqlens": cpu.ints([CAPACITY, 20, 30])}
    expected = plain_kvcache(**arguments, cache_leftpad=[3, 8, 0])[0]
    for cache in arguments["k_cache"], arguments["v_cache"]:
        cache[0, :3] = cache[1, :8] = cache[1, 20:] = math.nan
    out = fa.flash_attn_with_kvcache(**arguments, cache_leftpad=cpu.ints([3, 8, -2]))
    assert_near(out, expected, cpu.dtype)


def test_left_padding_that_covers_a_sequence_leaves_no_keys(cpu):
    out = fa.flash_attn_with_kvcache(
        **step_arguments(cpu, new=0), cache_leftpad=cpu.ints([0, 9, 0])
    )
    assert out.flatten(1).any(dim=1).tolist() == [True, False, True]


class Operations(torch.overrides.TorchFunctionMode):
    """Notes the calls that would wait for a GPU, and the largest storage that is new."""

    WAITING = ("item", "tolist", "nonzero", "tensor", "__bool__", "__int__", "__index__")

    def __init__(self, arguments):
        super().__init__()
        tensors = filter(torch.is_tensor, arguments.values())
        self.known = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        self.waits, self.largest = [], 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.__name__ in self.WAITING:
            self.waits.append(function.__name__)
        if torch.is_tensor(result) and result.untyped_storage().data_ptr() not in self.known:
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CACHE_CASES)
def test_a_step_neither_waits_nor_copies_a_cache(cpu, case, layout):
    arguments = cache_case(cpu, case, seq_q=2)
    arguments |= {name: in_layout(arguments[name], layout) for name in ("k_cache", "v_cache")}
    with Operations(arguments) as operations:
        fa.flash_attn_with_kvcache(**arguments)
    assert not operations.waits
    assert 0 < operations.largest < arguments["k_cache"].nbytes / 8


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["blocks", "leftpad"])
def test_one_graph_serves_new_lengths(case):
    arguments = cache_case(Place("cuda"), case)
    fa.flash_attn_with_kvcache(**arguments)  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = fa.flash_attn_with_kvcache(**arguments, return_softmax_lse=True)

    def replay(**_):
        graph.replay()
        return results

    for _ in range(2):
        arguments["cache_seqlens"] += 3
        check_kvcache(arguments, replay)


# torch.compile


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def test_training_compiles_into_one_graph(cpu):
    offsets = cpu.offsets([4, 5])
    options = {"window_size": (3, -1), "softcap": 4.0, "alibi_slopes": cpu.slopes()}

    def both(qkv):
        out = fa.flash_attn_qkvpacked_func(qkv[None], causal=True)[0]
        return fa.flash_attn_varlen_kvpacked_func(
            out, qkv[:, 1:], offsets, offsets, 5, 5, return_attn_probs=True, **options
        )

    def reference(qkv):
        q, k, v = qkv.unbind(1)
        return plain_packed(plain(q, k, v, 0, causal=True)[0], k, v, [4, 5], [4, 5], **options)

    check_training(compiled(both), reference, cpu.rows(9, 3, HEADS, grad=True))


@pytest.mark.parametrize("case", ["blocks", "int", "leftpad"])
def test_a_step_compiles_into_one_graph(cpu, case):
    arguments = cache_case(cpu, case, seq_q=2)
    arguments["q"].requires_grad_()
    check_kvcache(arguments, compiled(fa.flash_attn_with_kvcache))


def test_a_compiled_step_serves_a_growing_length(cpu):
    arguments, step = cache_case(cpu, "plain"), compiled(fa.flash_attn_with_kvcache)
    for length in (5, 6):
        check_kvcache(arguments | {"cache_seqlens": length}, step)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_kvcache(arguments | {"cache_seqlens": 7}, step)


# Padding


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_unpadding_and_padding(place, dtype):
    mask = place.ints([[0, 1, 1, 1], [0, 0, 0, 0], [1, 0, 1, 0]]).to(dtype)
    hidden = place.rows(3, 4, 2, grad=True)
    tokens, indices, offsets, longest, used = padding.unpad_input(hidden, mask)
    assert torch.equal(tokens, hidden[mask.bool()])
    assert torch.equal(tokens, padding.index_first_axis(hidden.flatten(0, 1), indices))
    assert (indices.tolist(), indices.dtype) == ([1, 2, 3, 8, 10], torch.int64)
    assert (offsets.tolist(), offsets.dtype) == ([0, 3, 3, 5], torch.int32)
    assert (used.tolist(), used.dtype) == ([3, 0, 2], torch.int32)
    assert (longest, type(longest)) == (3, int)

    padded, keeps = padding.pad_input(tokens, indices, 3, 4), mask[..., None, None]
    assert torch.equal(padded, hidden * keeps)
    upstream = torch.randn_like(padded)
    assert torch.equal(torch.autograd.grad(padded, hidden, upstream)[0], upstream * keeps)


def test_unused_slots_are_kept_but_not_counted(cpu):
    mask, unused = cpu.ints([[1, 0, 0], [1, 1, 0]]), cpu.ints([[0, 1, 1], [0, 0, 0]])
    tokens, _, offsets, longest, used = padding.unpad_input(
        torch.arange(6).view(2, 3), mask, unused
    )
    assert (tokens.tolist(), offsets.tolist()) == ([0, 1, 2, 3, 4], [0, 3, 5])
    assert (longest, used.tolist()) == (3, [1, 2])


# Bad input

X = torch.zeros(2, 6, HEADS, 16)
QKV = torch.zeros(2, 6, 3, HEADS, 16)
OFFSETS = torch.tensor([0, 2, 6], dtype=torch.int32)
THREE = torch.zeros(3, dtype=torch.int32)
TABLE = torch.zeros(3, 1, dtype=torch.int32)
LEARNED = torch.ones((), requires_grad=True)
ANGLES = torch.zeros(CAPACITY, 4)


def with_blocks(q=X[0], k=X, offsets=OFFSETS, table=TABLE[:2], **options):
    return fa.flash_attn_varlen_func(q, k, k, OFFSETS, offsets, 4, 4, block_table=table, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fa.flash_attn_func(X, X, X, 0, "scale"), TypeError, "softmax_scale is 'scale'"),
        (lambda: fa.flash_attn_func(X.numpy(), X, X), TypeError, "q is a numpy.ndarray"),
        (lambda: fa.flash_attn_func(X, X[0], X), ValueError, "k must have the 4 axes"),
        (lambda: fa.flash_attn_func(X, X, X, 1.5), ValueError, "dropout_p is 1.5"),
        (lambda: fa.flash_attn_func(X, X, X, 0.0, True), TypeError, "softmax_scale is True"),
        (lambda: fa.flash_attn_func(X, X, X, causal="no"), TypeError, "causal is 'no'"),
        (lambda: fa.flash_attn_func(X, X, X, window_size=4), TypeError, "window_size is 4"),
        (lambda: fa.flash_attn_func(X, X, X, window_size=(1.5, 0)), TypeError, "window_size"),
        (lambda: fa.flash_attn_func(X, X, X, softcap="1"), TypeError, "softcap is '1'"),
        (lambda: fa.flash_attn_func(X, X, X, softcap=X), TypeError, "softcap is tensor"),
        (lambda: fa.flash_attn_func(X, X, X, return_attn_probs=""), TypeError, "return_attn_probs"),
        (lambda: fa.flash_attn_qkvpacked_func(X), ValueError, "qkv has shape"),
        (lambda: fa.flash_attn_qkvpacked_func(QKV.double()), TypeError, r"qkv\[.*float64"),
        (lambda: fa.flash_attn_kvpacked_func(X, QKV), ValueError, "kv has shape .* seqlen_k, 2,"),
        (lambda: fa.flash_attn_varlen_qkvpacked_func(QKV[0], [0], 6), TypeError, "cu_seqlens is"),
        (
            lambda: fa.flash_attn_varlen_qkvpacked_func(QKV[0], OFFSETS, -1),
            ValueError,
            "max_seqlen ",
        ),
        (lambda: with_blocks(dropout_p=0.1), ValueError, "dropout_p is 0.1, but with block_table"),
        (lambda: with_blocks(k=X[0]), ValueError, "k must have the 4 axes"),
        (lambda: with_blocks(table=TABLE[:2] + 9), ValueError, r"^block_table\[.* a page of k$"),
        (lambda: with_blocks(offsets=OFFSETS[:2]), ValueError, "cu_seqlens_k has shape"),
        (lambda: with_blocks(table=TABLE), ValueError, "block_table has shape"),
        (lambda: fa.flash_attn_func(X, X, X, window_size=THREE), TypeError, "a pair of integers"),
        (lambda: fa.flash_attn_func(X, X, X, window_size=torch.ones(2)), TypeError, "an integer"),
        (lambda: fa.flash_attn_func(X, X, X, window_size=(THREE, 0)), TypeError, "an integer"),
        (
            lambda: fa.flash_attn_func(X, X, X, 0, LEARNED),
            ValueError,
            "softmax_scale requires grad",
        ),
        (lambda: padding.unpad_input(X, TABLE), ValueError, "attention_mask has shape"),
        (lambda: padding.pad_input(X, THREE, 2, 2), ValueError, "hidden_states has shape"),
        (lambda: padding.index_first_axis(X, TABLE), ValueError, "indices has shape"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def tables(angles):
    return {"rotary_cos": angles, "rotary_sin": angles}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": X[0]}, ValueError, "q has shape"),
        ({"q": torch.zeros(3, 1, 3, 16)}, ValueError, "a multiple of its 2 heads"),
        ({"q": torch.zeros(3, 1, HEADS, 16).half()}, TypeError, "but q has torch.float16"),
        ({"k_cache": torch.zeros(2, CAPACITY, KV_HEADS, 16)}, ValueError, "the 3 sequences of q"),
        ({"v_cache": None}, TypeError, "v_cache is a NoneType"),
        ({"v": None}, ValueError, "only one of k and v"),
        ({"k": X}, ValueError, "k has shape .* the batch of q"),
        ({"cache_seqlens": None}, ValueError, "cache_seqlens is None"),
        ({"cache_seqlens": CAPACITY}, ValueError, "cache_seqlens is 48"),
        ({"cache_seqlens": -1}, ValueError, "cache_seqlens is -1"),
        ({"cache_seqlens": [1, 2, 3]}, TypeError, r"cache_seqlens is \[1, 2, 3\]"),
        ({"cache_seqlens": THREE.float()}, TypeError, "cache_seqlens has dtype"),
        ({"cache_seqlens": THREE.to("meta")}, ValueError, "cache_seqlens is on meta"),
        ({"cache_batch_idx": THREE[:2]}, ValueError, "cache_batch_idx has shape"),
        ({"cache_batch_idx": torch.tensor([0, 9, 1])}, ValueError, r"cache_batch_idx\[1.* is 9"),
        ({"cache_leftpad": THREE[:1]}, ValueError, "cache_leftpad has shape"),
        ({"block_table": TABLE[:2]}, ValueError, "block_table has shape"),
        ({"block_table": TABLE, "cache_batch_idx": THREE}, ValueError, "cache_batch_idx is given"),
        ({"block_table": TABLE, "cache_leftpad": THREE}, ValueError, "cache_leftpad is given"),
        ({"rotary_sin": ANGLES}, ValueError, "only one of rotary_cos and rotary_sin"),
        (tables(ANGLES) | {"k": None, "v": None}, ValueError, "they need k and v"),
        (tables(ANGLES[:40]), ValueError, "rotary_cos has 40 positions"),
        (tables(ANGLES.repeat(1, 3)), ValueError, "rotary_cos has shape"),
        ({"window_size": None}, TypeError, "window_size is None"),
        ({"num_splits": 0.5}, TypeError, "num_splits is 0.5"),
    ],
)
def test_a_bad_step_is_refused_before_it_appends(cpu, change, error, message):
    arguments = step_arguments(cpu) | change
    before = arguments["k_cache"].clone()
    with pytest.raises(error, match=message):
        fa.flash_attn_with_kvcache(**arguments)
    assert torch.equal(arguments["k_cache"], before)
