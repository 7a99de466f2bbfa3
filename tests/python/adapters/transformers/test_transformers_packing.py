"""However packing is announced, each document is as if alone."""

import copy
import random

import pytest
from model_types import small_model
from models import (
    WINDOW,
    each_alone,
    kernel_calls,
    positions_of,
    random_model,
    random_tokens,
    relative_error,
    torch,
    transformers,
    with_tileattn,
)

LENGTHS = [7, 1, 32]  # the last is longer than a window or a chunk, and starts inside one
SEQ = sum(LENGTHS)
ROUNDING = 2e-5  # of float32, through a whole model
OFFSETS = torch.tensor([0, *LENGTHS]).cumsum(0).int()
ANNOUNCEMENTS = {
    "no cache": {"use_cache": False},
    "cache": {},
    "ones": {"attention_mask": torch.ones(1, SEQ, dtype=torch.long)},
    "offsets": {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS},
}


@pytest.mark.parametrize("announcement", ANNOUNCEMENTS)
@pytest.mark.parametrize("name", ["mistral", "llama4_text", "bert", "modernbert"])
def test_each_document_is_as_if_alone(name, announcement):
    eager, tokens = random_model(name).eval(), random_tokens(1, SEQ)
    positions = positions_of(LENGTHS, [0, 0, 0])
    inputs = {"position_ids": torch.cat(positions, dim=1), **ANNOUNCEMENTS[announcement]}
    with kernel_calls() as calls:
        logits = with_tileattn(eager)(tokens, **inputs).logits
    assert calls == {"attention_varlen": 2}
    assert relative_error(logits, each_alone(eager, tokens, positions)) < ROUNDING


@pytest.mark.gpu
@pytest.mark.parametrize("announcement", ANNOUNCEMENTS)
@pytest.mark.parametrize("name", ["llama4_text", "modernbert"])
def test_each_document_is_as_if_alone_on_a_gpu(name, announcement):
    eager, tokens = (
        random_model(name).eval().to("cuda", torch.bfloat16),
        random_tokens(1, SEQ).cuda(),
    )
    positions = [part.cuda() for part in positions_of(LENGTHS, [0, 0, 0])]
    inputs = {
        k: v.cuda() if torch.is_tensor(v) else v for k, v in ANNOUNCEMENTS[announcement].items()
    }
    logits = with_tileattn(eager)(tokens, position_ids=torch.cat(positions, dim=1), **inputs).logits
    yardstick = each_alone(eager, tokens, positions)
    expected = each_alone(eager.float(), tokens, positions)
    assert relative_error(logits, expected) <= 2 * relative_error(yardstick, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_a_cuda_graph_follows_its_position_ids(use_cache):
    model = with_tileattn(random_model("llama")).eval().to("cuda", torch.bfloat16)
    tokens, ids = random_tokens(1, SEQ).cuda(), torch.arange(SEQ, device="cuda")[None]
    packed = torch.cat(positions_of(LENGTHS, [0, 0, 0]), dim=1).cuda()
    expected = model(tokens, position_ids=packed, use_cache=use_cache).logits
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(tokens, position_ids=ids, use_cache=use_cache).logits
    ids.copy_(packed)
    graph.replay()
    assert relative_error(logits, expected) < 2e-2  # two kernels, each with bfloat16's rounding


@pytest.mark.parametrize(
    ("name", "announcement"),
    [
        ("mistral", "cache"),
        ("llama4_text", "ones"),
        ("mistral", "offsets"),
        ("llama4_text", "no cache"),
    ],
)
def test_a_compiled_model_keeps_documents_apart(name, announcement):
    torch.compiler.reset()
    eager, tokens = random_model(name).eval(), random_tokens(1, SEQ)
    positions = positions_of(LENGTHS, [0, 0, 0])
    model = with_tileattn(eager)
    if name == "llama4_text":  # a checkpoint restricts what a layer may do
        model.train().gradient_checkpointing_enable()
    model = torch.compile(model, fullgraph=True, backend="eager")
    inputs = {"position_ids": torch.cat(positions, dim=1), **ANNOUNCEMENTS[announcement]}
    logits = model(tokens, **inputs | {"use_cache": announcement == "cache"}).logits
    assert relative_error(logits, each_alone(eager, tokens, positions)) < ROUNDING


@torch.no_grad()
def test_positions_that_first_appear_when_the_batch_size_has_become_dynamic():
    torch.compiler.reset()
    eager, tokens = random_model("llama").eval(), random_tokens(2, SEQ)
    model = torch.compile(with_tileattn(eager), fullgraph=True, backend="eager")
    model(tokens[:1], use_cache=False)
    positions = positions_of(LENGTHS, [0, 0, 0])
    ids = torch.cat(positions, dim=1).repeat(2, 1)
    logits = model(tokens, position_ids=ids, attention_mask=torch.ones_like(ids)).logits
    assert relative_error(logits, each_alone(eager, tokens, positions)) < ROUNDING


@torch.no_grad()
def test_the_graph_may_break_where_documents_are_counted():
    torch.compiler.reset()
    eager, tokens = random_model("llama").eval(), random_tokens(1, SEQ)
    model = torch.compile(with_tileattn(eager), backend="eager")
    for ids in (torch.cat(positions_of(LENGTHS, [0, 0, 0]), dim=1), None):
        logits, expected = (x(tokens, position_ids=ids, use_cache=False)[0] for x in (model, eager))
        assert relative_error(logits, expected) < ROUNDING


@pytest.fixture(scope="module")
def pairs():
    models = [random_model(name).eval() for name in ("mistral", "llama4_text", "modernbert")]
    return [(eager, with_tileattn(eager)) for eager in models]


@pytest.mark.parametrize("seed", range(36))
@torch.no_grad()
def test_random_packings_with_padding_and_caches(seed, pairs):
    (eager, model), draw = pairs[seed % 3], random.Random(seed)
    is_chunked, is_encoder = seed % 3 == 1, seed % 3 == 2
    rows, size = [], 4 * 2 * WINDOW + 8
    tokens, kept = random_tokens(2, size), torch.zeros(2, size, dtype=torch.bool)
    ids = torch.full((2, size), draw.choice([0, 1]))
    for row in range(2):
        lengths = [draw.randint(2, 2 * WINDOW) for _ in range(draw.randint(1, 4))]
        # A hole would move chunks, so there the documents are never apart.
        first, gap = draw.choice([0, 2]), 0 if is_chunked else draw.choice([0, 0, 1])
        rows.append(positions_of(lengths, [first] * len(lengths)))
        start = draw.choice([0, 3])
        for part in rows[-1]:
            span = slice(start, start + part.shape[1])
            ids[row, span], kept[row, span], start = part, True, span.stop + gap
    inputs = {"position_ids": ids, "attention_mask": kept.long()}
    if not is_encoder and draw.random() < 0.4:
        inputs["past_key_values"] = transformers.StaticCache(model.config, max_cache_len=size + 5)
    logits = model(tokens, **inputs).logits
    for row, positions in enumerate(rows):
        expected = each_alone(eager, tokens[row, kept[row]][None], positions)
        assert relative_error(logits[row, kept[row]], expected[0]) < ROUNDING


@pytest.mark.parametrize("firsts", [[2, 2, 2], [5, 0, 0], [0, 3, 1]])
def test_positions_may_restart_at_any_number(firsts, pairs):
    (eager, model), tokens = pairs[0], random_tokens(1, SEQ)
    positions = positions_of(LENGTHS, firsts)
    logits = model(tokens, position_ids=torch.cat(positions, dim=1)).logits
    assert relative_error(logits, each_alone(eager, tokens, positions)) < ROUNDING


@pytest.mark.parametrize(
    "ids",
    [
        [0, 1, 2, 2, 2, 3, 4, 5],
        [0, 1, 2, 9, 10, 20, 21, 22],
        [3, 7, 0, 5, 1, 6, 4, 2],
        [0, 0.5, 1, 1.5, 2, 2.5, 3, 3.5],
    ],
    ids=["shared", "skipping", "shuffled", "fractional"],
)
def test_other_positions_are_no_packing(ids, pairs):
    inputs = {"position_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, 8).long()}
    for eager, model in pairs:
        logits, expected = (x(random_tokens(1, 8), **inputs).logits for x in (model, eager))
        assert relative_error(logits, expected) < ROUNDING


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("use_cache", [False, True])
def test_without_a_mask_a_repeated_position_begins_a_document(use_cache, is_compiled, pairs):
    torch.compiler.reset()
    (eager, model), tokens = pairs[0], random_tokens(1, 8)
    model = torch.compile(model, fullgraph=True, backend="eager") if is_compiled else model
    positions = positions_of([3, 5], [0, 2])
    logits = model(tokens, position_ids=torch.cat(positions, dim=1), use_cache=use_cache).logits
    assert relative_error(logits, each_alone(eager, tokens, positions)) < ROUNDING


def test_without_a_mask_a_skip_is_refused_where_eager_attention_would_not_split(pairs):
    (eager, model), tokens = pairs[0], random_tokens(1, 8)
    positions = positions_of([3, 5], [0, 9])
    ids = torch.cat(positions, dim=1)
    logits = model(tokens, position_ids=ids, use_cache=False).logits
    assert relative_error(logits, each_alone(eager, tokens, positions)) < ROUNDING
    with pytest.raises(ValueError, match="position_ids skip ahead"):
        model(tokens, position_ids=ids, use_cache=True)


@pytest.mark.parametrize("ids", [[0, 1, 2, 2, 2, 3], [0, 1, 2, 9, 10, 11]])
def test_generation_takes_other_positions_for_one_sequence(ids, pairs):
    """`generate` may drop a mask of ones."""
    options = {"position_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, 6).long()}
    options |= {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    expected, result = (x.generate(random_tokens(1, 6), **options).logits for x in pairs[0])
    assert relative_error(torch.stack(result), torch.stack(expected)) < ROUNDING


def test_the_first_document_goes_on_from_the_cache(pairs):
    (eager, model), tokens = pairs[0], random_tokens(1, SEQ)
    positions = positions_of([25, 15], [0, 0])
    ids = torch.cat(positions, dim=1)
    cache = model(tokens[:, :20], position_ids=ids[:, :20]).past_key_values
    logits = model(tokens[:, 20:], position_ids=ids[:, 20:], past_key_values=cache).logits
    assert relative_error(logits, each_alone(eager, tokens, positions)[:, 20:]) < ROUNDING


def test_a_mask_of_four_axes_overrules_the_positions(pairs):
    (eager, model), tokens = pairs[0], random_tokens(1, SEQ)
    inputs = {
        "position_ids": torch.cat(positions_of(LENGTHS, [0, 0, 0]), dim=1),
        "attention_mask": torch.zeros(1, 1, SEQ, SEQ),
    }
    assert relative_error(model(tokens, **inputs).logits, eager(tokens, **inputs).logits) < ROUNDING


def test_offsets_with_padding_are_refused(pairs):
    kept = (torch.arange(SEQ) < 30)[None]
    with pytest.raises(ValueError, match="for a batch without padding"):
        pairs[0][1](random_tokens(1, SEQ), attention_mask=kept, **ANNOUNCEMENTS["offsets"])


def test_a_model_that_is_switched_back_is_left_alone(pairs):
    (eager, model), tokens = copy.deepcopy(pairs[2]), random_tokens(1, SEQ)
    model.set_attn_implementation("eager")
    ids = torch.cat(positions_of(LENGTHS, [0, 0, 0]), dim=1)
    assert torch.equal(*(x(tokens, position_ids=ids).logits for x in (model, eager)))


@pytest.mark.parametrize(
    ("announcement", "is_compiled"),
    [("no cache", False), ("ones", False), ("no cache", True), ("ones", True)],
)
@torch.no_grad()
def test_the_images_of_gemma_3_stay_bidirectional(announcement, is_compiled):
    torch.compiler.reset()
    eager, tokens = small_model("gemma3", "eager"), random_tokens(1, SEQ)
    positions, is_image = positions_of([16, 24], [0, 0]), torch.zeros(1, SEQ, dtype=torch.long)
    is_image[:, 3:9] = is_image[:, 20:30] = 1
    parts = zip(tokens.split([16, 24], 1), positions, is_image.split([16, 24], 1), strict=True)
    alone = [eager(x, position_ids=ids, token_type_ids=kinds).logits for x, ids, kinds in parts]
    assert relative_error(eager(tokens[:, :16]).logits, alone[0]) > 0.01

    model = with_tileattn(eager)
    model = torch.compile(model, fullgraph=True, backend="eager") if is_compiled else model
    inputs = {"position_ids": torch.cat(positions, dim=1), **ANNOUNCEMENTS[announcement]}
    logits = model(tokens, token_type_ids=is_image, **inputs).logits
    assert relative_error(logits, torch.cat(alone, dim=1)) < ROUNDING
