"""FlashAttention-3's interface, against plain attention in float64."""

import inspect
import math
import random

import pytest
from flash_attn_inputs import (
    DEVICES,
    HEADS,
    KV_HEADS,
    Inputs,
    NoWaiting,
    assert_near,
    assert_same_gradients,
    doubles_of,
)
from flash_attn_reference import exact, plain_dense, plain_rotary

torch = pytest.importorskip("torch")

from tileattn import flash_attn_3 as fa3  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

FP8 = torch.float8_e4m3fn
COPIES = "copies the batch's pages"


@pytest.fixture(params=DEVICES)
def make(request):
    return Inputs(request.param)


def plain(q, k, v, qv=None, causal=False, window_size=(-1, -1), attention_chunk=0, softcap=0.0):
    """The output and the log-sum-exp of one sequence."""
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, dim=1) for x in (k, v))
    scores, width = torch.einsum("ihd,jhd->hij", q, k), q.shape[-1]
    if qv is not None:
        scores, width = scores + torch.einsum("ihd,jhd->hij", qv, v), width + v.shape[-1]
    scores = scores * width**-0.5
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    p, j = torch.arange(len(k) - len(q), len(k))[:, None], torch.arange(len(k))
    left, right = (math.inf if side < 0 else side for side in window_size)
    keep = (j - p >= -left) & (j - p <= (0 if causal else right))
    if attention_chunk:
        first = p - p % attention_chunk
        keep &= (j >= first) & (j < first + attention_chunk)
    weights = scores.exp() * keep
    total = weights.sum(dim=-1, keepdim=True)
    out = torch.einsum("hij,jhd->ihd", weights / total.masked_fill(total == 0, 1), v)
    return out, total.squeeze(-1).log()


def plain_batch(*tensors, **options):
    results = [plain(*sequence, **options) for sequence in zip(*tensors, strict=True)]
    return tuple(map(torch.stack, zip(*results, strict=True)))


def test_arguments_are_in_the_order_of_flash_attention_3():
    scores = "q_descale k_descale v_descale window_size attention_chunk softcap"
    dense = f"softmax_scale causal qv {scores} num_splits pack_gqa deterministic sm_margin"
    expected = {
        "flash_attn_func": f"q k v {dense} return_attn_probs",
        "flash_attn_varlen_func": "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k "
        f"seqused_q seqused_k {dense} return_attn_probs",
        "flash_attn_qkvpacked_func": f"qkv softmax_scale causal {scores} deterministic "
        "num_heads_q sm_margin return_attn_probs",
        "flash_attn_combine": "out_partial lse_partial out out_dtype",
        "flash_attn_with_kvcache": "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens "
        "cache_batch_idx cache_leftpad page_table cu_seqlens_q cu_seqlens_k_new max_seqlen_q "
        "rotary_seqlens q_descale k_descale v_descale softmax_scale causal window_size "
        "attention_chunk softcap rotary_interleaved scheduler_metadata num_splits pack_gqa "
        "sm_margin return_softmax_lse",
    }
    for name, parameters in expected.items():
        assert list(inspect.signature(getattr(fa3, name)).parameters) == parameters.split()


@pytest.mark.parametrize("has_qv", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"attention_chunk": 7, "softcap": 3.0},
        {"attention_chunk": 9, "window_size": (3, 20)},
    ],
)
def test_dense(make, options, has_qv):
    inputs = make.qkv((2, 30), (2, 25), grad=True) + [make.rows(2, 30, HEADS, grad=True)] * has_qv
    doubles = doubles_of(inputs)
    qv = inputs[3] if has_qv else None
    out, lse = fa3.flash_attn_func(*inputs[:3], qv=qv, return_attn_probs=True, **options)
    expected = plain_batch(*doubles, **options)
    assert_near(out, expected[0])
    assert_near(lse, expected[1])
    assert_same_gradients(out, inputs, expected[0], doubles)


def test_qv_under_vmap():
    make = Inputs()
    q, k = make.rows(2, 5, HEADS), make.rows(2, 9, KV_HEADS)
    mapped = torch.vmap(lambda q, k: fa3.flash_attn_func(q, k, k, qv=q))(q[:, None], k[:, None])
    assert torch.equal(mapped[:, 0], fa3.flash_attn_func(q, k, k, qv=q))


def test_qv_gives_a_whole_gradient_to_a_latent_tensor():
    make = Inputs()
    inputs = [make.rows(2, 5, HEADS, grad=True), make.rows(2, 9, KV_HEADS, dim=32, grad=True)]
    (q, latent), doubles = inputs, doubles_of(inputs)
    out = fa3.flash_attn_func(q, latent[..., 16:], latent[..., :16], qv=q)
    expected, _ = plain_batch(doubles[0], doubles[1][..., 16:], doubles[1][..., :16], doubles[0])
    assert_same_gradients(out, inputs, expected, doubles)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_packed_qkv(make, is_grouped):
    shape = (HEADS + 2 * KV_HEADS,) if is_grouped else (3, HEADS)
    qkv = make.rows(2, 20, *shape, grad=True)
    (double,) = doubles_of([qkv])
    parts = double.split([HEADS, KV_HEADS, KV_HEADS], 2) if is_grouped else double.unbind(2)
    out = fa3.flash_attn_qkvpacked_func(qkv, causal=True, num_heads_q=HEADS)
    expected, _ = plain_dense(*parts, causal=True)
    assert_near(out, expected)
    assert_same_gradients(out, [qkv], expected, [double])


def plain_used(q, k, v, lengths_q, lengths_k, used_q, used_k, **options):
    outs = []
    parts = q.split(lengths_q), k.split(lengths_k), v.split(lengths_k), used_q, used_k
    for queries, keys, values, m, n in zip(*parts, strict=True):
        outs += [plain(queries[:m], keys[:n], values[:n], **options)[0]]
        outs += [torch.zeros_like(queries[m:])]
    return torch.cat(outs)


@pytest.mark.parametrize("sides", ["q", "k", "qk"])
def test_unused_rows_are_never_read(make, sides):
    lengths = {"q": [9, 0, 14, 6], "k": [12, 5, 20, 7]}
    used = lengths | {side: {"q": [4, 0, 99, 0], "k": [12, 2, 11, 0]}[side] for side in sides}
    inputs = make.qkv((29,), (44,))
    for tensor, side in zip(inputs, "qkk", strict=True):
        for rows, count in zip(tensor.split(lengths[side]), used[side], strict=True):
            rows[count:] = math.nan
    inputs, doubles = [x.requires_grad_() for x in inputs], doubles_of(inputs)
    options = {"causal": True, "attention_chunk": 8}
    counts = {f"seqused_{side}": make.ints(used[side]) for side in sides}
    offsets = map(make.offsets, lengths.values())
    with NoWaiting():
        out = fa3.flash_attn_varlen_func(*inputs, *offsets, 14, 20, **counts, **options)
    expected = plain_used(*doubles, *lengths.values(), *used.values(), **options)
    assert_near(out, expected)
    assert_same_gradients(out, inputs, expected, doubles)


def descales_of(make, batch):
    return {f"{x}_descale": (0.5 + torch.rand(batch, KV_HEADS)).to(make.device) for x in "qkv"}


def test_each_sequence_keeps_its_descales_and_fp8_has_no_backward(make):
    inputs = [x.to(FP8).requires_grad_() for x in make.qkv((3, 8), (3, 8))]
    descales, offsets, used = descales_of(make, 3), make.offsets([8] * 3), [8, 3, 5]
    packed = [x.flatten(0, 1) for x in inputs]
    out = fa3.flash_attn_varlen_func(
        *packed, offsets, offsets, 8, 8, seqused_k=make.ints(used), **descales
    )
    values = [
        exact(x) * exact(scale).repeat_interleave(x.shape[2] // KV_HEADS, 1)[:, None, :, None]
        for x, scale in zip(inputs, descales.values(), strict=True)
    ]
    expected = plain_used(*(x.flatten(0, 1) for x in values), [8] * 3, [8] * 3, [8] * 3, used)
    assert out.dtype == torch.bfloat16
    assert (exact(out) - expected).norm() < 0.04 * expected.norm()
    with pytest.raises(RuntimeError, match="float8_e4m3fn has no backward"):
        out.sum().backward()


def test_descales_of_wider_tensors_are_ignored():
    inputs, descales = Inputs().qkv((2, 5), (2, 5)), descales_of(Inputs(), 2)
    assert torch.equal(fa3.flash_attn_func(*inputs, **descales), fa3.flash_attn_func(*inputs))


def test_the_widest_qv_has_a_forward_but_no_backward():
    make = Inputs()
    shapes = [(HEADS, 64), (KV_HEADS, 64), (KV_HEADS, 512), (HEADS, 512)]
    q, k, v, qv = inputs = [make.rows(1, 6, heads, dim=dim, grad=True) for heads, dim in shapes]
    out = fa3.flash_attn_func(q, k, v, qv=qv)
    assert_near(out, plain_batch(*map(exact, inputs))[0])
    with pytest.raises(RuntimeError, match="more than 512"):
        out.sum().backward()


def step_arguments(make, features, layout="apart"):
    """Three sequences of up to 32 keys."""
    shape = (24, 8) if "paged" in features else (5, 32)
    both = make.rows(*shape, KV_HEADS, dim=2 * make.dim)
    first, second = both.split(make.dim, dim=-1)
    caches = {
        "apart": (first.clone(), second.clone()),
        "kv": (first, second),
        "vk": (second, first),
    }
    arguments = dict(zip(("k_cache", "v_cache"), caches[layout], strict=True))
    rows = (7,) if "packed" in features else (3, 3)
    arguments |= {"q": make.rows(*rows, HEADS), "cache_seqlens": make.ints([20, 7, 13])}
    new = (6,) if "packed_new" in features else (3, 2)
    table = torch.randperm(24)[: 20 if "indexed" in features else 12].view(-1, 4)
    extras = {
        "append": {"k": make.rows(*new, KV_HEADS), "v": make.rows(*new, KV_HEADS)},
        "packed": {"cu_seqlens_q": make.offsets([1, 4, 2])},
        "packed_new": {"cu_seqlens_k_new": make.offsets([2, 4, 0])},
        "paged": {"page_table": table.to(make.device, torch.int32)},
        "indexed": {"cache_batch_idx": make.ints([4, 0, 2])},
        "leftpad": {"cache_leftpad": make.ints([11, 0, 3])},
        "rope": dict(zip(("rotary_cos", "rotary_sin"), make.tables(), strict=True)),
        "neox": {"rotary_interleaved": False},
        "shifted": {"rotary_seqlens": make.ints([2, 40, 9])},
        "qv": {"qv": make.rows(*rows, HEADS)},
        "causal": {"causal": True},
        "chunk": {"attention_chunk": 6},
    }
    for feature in features:
        arguments |= extras[feature]
    return arguments


def plain_step(arguments):
    """The output, as packed rows, and both caches afterwards."""
    get = arguments.get

    def sequences(name, offsets):
        if get(name) is None:
            return [None] * 3
        return (
            exact(get(name)).split(get(offsets).diff().tolist())
            if offsets in arguments
            else exact(get(name))
        )

    caches, outs = [exact(get(name)) for name in ("k_cache", "v_cache")], []
    size = caches[0].shape[1]
    options = {name: get(name) for name in ("causal", "attention_chunk") if name in arguments}
    queries = [sequences(name, "cu_seqlens_q") for name in ("q", "qv")]
    tokens = [sequences(name, "cu_seqlens_k_new") for name in "kv"]
    for s, (q, qv, k, v) in enumerate(zip(*queries, *tokens, strict=True)):
        slot, end = int(get("cache_batch_idx", range(3))[s]), int(get("cache_seqlens")[s])
        pages = get("page_table")[slot].tolist() if "page_table" in arguments else [slot]
        rows = torch.tensor([page * size + row for page in pages for row in range(size)])
        if "rotary_cos" in arguments:
            rotary = get("rotary_cos"), get("rotary_sin"), get("rotary_interleaved", True)
            start = int(get("rotary_seqlens", get("cache_seqlens"))[s])
            q = plain_rotary(q, start + torch.arange(len(q)) * bool(options), *rotary)
            k = plain_rotary(k, start + torch.arange(len(k)), *rotary)
        if k is not None:
            new, end = rows[end : end + len(k)], end + len(k)
            caches[0][new // size, new % size], caches[1][new // size, new % size] = k, v
        seen = rows[int(get("cache_leftpad", [0] * 3)[s]) : end]
        outs.append(plain(q, *(cache.flatten(0, 1)[seen] for cache in caches), qv, **options)[0])
    return torch.cat(outs), *caches


def check_step(arguments, function=fa3.flash_attn_with_kvcache):
    expected = plain_step(arguments)
    out = function(**arguments)
    results = out.flatten(0, -3), arguments["k_cache"], arguments["v_cache"]
    for actual, wanted in zip(results, expected, strict=True):
        assert_near(actual, wanted)


def without_waiting(**arguments):
    with NoWaiting():
        return fa3.flash_attn_with_kvcache(**arguments)


@pytest.mark.filterwarnings("ignore:with qv")
@pytest.mark.parametrize("seed", range(24))
def test_random_steps(make, seed):
    rng = random.Random(seed)
    choices = ["packed", "paged", "indexed", "leftpad", "qv", "causal", "chunk"]
    appending = ["packed_new", "rope", "neox", "shifted"] if seed % 4 else []
    features = [name for name in choices + appending if rng.random() < 0.5]
    features += ["append"] * bool(appending)
    layout = rng.choice(["apart", "kv", "vk"])
    for function in (fa3.flash_attn_with_kvcache, without_waiting):
        check_step(step_arguments(make, features, layout), function)


@pytest.mark.filterwarnings("error:with qv")
@pytest.mark.parametrize("layout", ["kv", "vk"])
def test_qv_reads_neighbouring_caches_in_place(make, layout):
    check_step(step_arguments(make, ["qv", "paged", "append"], layout))


def test_qv_warns_of_a_copy_and_follows_no_unused_page():
    arguments = step_arguments(Inputs(), ["qv", "paged"])
    arguments["page_table"][:, -1] = 1000
    with pytest.warns(UserWarning, match=COPIES):
        check_step(arguments)
    arguments["page_table"][0, 0] = 1000
    with pytest.warns(UserWarning, match=COPIES), pytest.raises(ValueError, match="page_table"):
        fa3.flash_attn_with_kvcache(**arguments)


@pytest.mark.parametrize("name", ["page_table", "cache_batch_idx", "cache_seqlens"])
def test_an_entry_out_of_range_reaches_no_other_sequence(name):
    arguments = step_arguments(Inputs(), ["paged", "indexed", "leftpad"])
    arguments[name][0] = 33
    with pytest.raises(ValueError, match=r"page_table|cache_seqlens"):
        fa3.flash_attn_with_kvcache(**arguments)


@pytest.mark.parametrize("are_tokens_fp8", [False, True])
def test_a_step_on_an_fp8_cache(make, are_tokens_fp8):
    arguments = step_arguments(make, ["append", "rope", "causal", "paged"])
    narrow = ["k_cache", "v_cache"] + ["q", "k", "v", "rotary_cos", "rotary_sin"] * are_tokens_fp8
    arguments |= {name: arguments[name].to(FP8) for name in narrow}
    scales = {"q": 0.5, "k": 2.0, "v": 0.25}
    values = {name: exact(arguments[name]) * scales[name[0]] for name in narrow if name[0] != "r"}
    expected, *_ = plain_step(arguments | values)
    descales = {
        f"{x}_descale": torch.full((3, KV_HEADS), s, device=make.device) for x, s in scales.items()
    }
    out = fa3.flash_attn_with_kvcache(**arguments, **descales)
    assert (exact(out).flatten(0, 1) - expected).norm() < 0.06 * expected.norm()


def test_a_step_takes_metadata_and_returns_four_results():
    arguments = step_arguments(Inputs(), ["packed"]) | {"cache_seqlens": 9}
    metadata = fa3.get_scheduler_metadata(3, 4, 32, HEADS, KV_HEADS, 16, torch.full((3,), 9))
    out, lse, *rest = fa3.flash_attn_with_kvcache(
        **arguments, scheduler_metadata=metadata, return_softmax_lse=True
    )
    assert_near(out, plain_step(arguments | {"cache_seqlens": [9] * 3})[0])
    assert [x.shape for x in (lse, *rest)] == [(HEADS, 7), (0,), (0,)]


def test_combining_splits(make):
    q, k, v = make.qkv((2, 5), (2, 12))
    splits = zip(k.chunk(3, dim=1), v.chunk(3, dim=1), strict=True)
    results = [fa3.flash_attn_func(q, *split, return_attn_probs=True) for split in splits]
    outs, lses = map(torch.stack, zip(*results, strict=True))
    parts, expected = (outs.float(), lses.transpose(2, 3)), plain_batch(*map(exact, (q, k, v)))
    out, lse = fa3.flash_attn_combine(*parts)
    assert_near(out, expected[0])
    assert_near(lse, expected[1].transpose(1, 2))
    target = torch.empty_like(out, dtype=torch.float16)
    assert fa3.flash_attn_combine(*parts, out=target)[0] is target
    assert torch.equal(target, out.half())
    assert torch.equal(target, fa3.flash_attn_combine(*parts, out_dtype=torch.float16)[0])


@pytest.mark.filterwarnings("error:with qv")
def test_calls_compile_into_one_graph():
    make = Inputs()
    features = ["append", "packed", "packed_new", "paged", "leftpad", "rope", "chunk"]
    step = torch.compile(fa3.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    check_step(step_arguments(make, features), step)

    def latent_step(cache, k_cache, v_cache, **arguments):
        return fa3.flash_attn_with_kvcache(
            k_cache=cache[..., 16:], v_cache=cache[..., :16], **arguments
        )

    arguments = step_arguments(make, ["append", "paged", "qv", "chunk"], "vk")
    step = torch.compile(latent_step, fullgraph=True, backend="aot_eager")
    check_step(arguments | {"cache": arguments["k_cache"]._base}, step)

    inputs, offsets = make.qkv((9,), (9,), grad=True), make.offsets([4, 5])
    doubles = doubles_of(inputs)
    packed = torch.compile(fa3.flash_attn_varlen_func, fullgraph=True, backend="aot_eager")
    out = packed(*inputs, offsets, offsets, 5, 5, seqused_k=make.ints([2, 5]), attention_chunk=3)
    expected = plain_used(*doubles, [4, 5], [4, 5], [4, 5], [2, 5], attention_chunk=3)
    assert_same_gradients(out, inputs, expected, doubles)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"qv": torch.zeros(3, 3, HEADS, 8)}, ValueError, "qv has shape"),
        ({"qv": torch.zeros(3, 3, HEADS, 16).half()}, TypeError, "qv has dtype"),
        ({"attention_chunk": 1.5}, TypeError, "attention_chunk is 1.5"),
        ({"cu_seqlens_q": torch.arange(4)}, ValueError, "q has shape"),
        ({"cu_seqlens_k_new": torch.arange(4)}, ValueError, "k has shape"),
        ({"page_table": torch.zeros(2, 4).int()}, ValueError, "page_table has shape"),
        ({"cache_leftpad": torch.zeros(1).int()}, ValueError, "cache_leftpad has shape"),
        ({"rotary_seqlens": torch.zeros(1).int()}, ValueError, "rotary_seqlens has shape"),
        ({"cache_seqlens": None}, ValueError, "cache_seqlens is None"),
    ],
)
def test_a_bad_step_is_refused_before_it_appends(change, error, message):
    arguments = step_arguments(Inputs(), ["append", "paged", "rope"]) | change
    before = arguments["k_cache"].clone()
    with pytest.raises(error, match=message):
        fa3.flash_attn_with_kvcache(**arguments)
    assert torch.equal(arguments["k_cache"], before)


def test_bad_arguments_are_named():
    make = Inputs()
    inputs, offsets = [x.to(FP8) for x in make.qkv((8,), (8,))], make.offsets([3, 5])
    packed = (*inputs, offsets, offsets, 5, 5)
    with pytest.raises(ValueError, match="seqused_q has shape"):
        fa3.flash_attn_varlen_func(*packed, seqused_q=make.ints([1]))
    for used in (None, make.ints([1, 1])):
        with pytest.raises(ValueError, match="k_descale"):
            fa3.flash_attn_varlen_func(*packed, seqused_k=used, k_descale=torch.ones(6, KV_HEADS))
    with pytest.raises(TypeError, match="a call with qv takes no FP8"):
        fa3.flash_attn_varlen_func(*packed, qv=inputs[0])
    with pytest.raises(ValueError, match="num_heads_q is 3"):
        fa3.flash_attn_qkvpacked_func(make.rows(1, 2, 8), num_heads_q=3)
    with pytest.raises(ValueError, match="lse_partial has shape"):
        fa3.flash_attn_combine(make.rows(2, 1, 3, HEADS), torch.zeros(2, 1, HEADS, 3))
