"""flash-attn's rotary embedding, and its further helpers for padding."""

import pytest
from flash_attn_inputs import (
    DEVICES,
    HEADS,
    Inputs,
    NoWaiting,
    assert_near,
    assert_same_gradients,
    doubles_of,
)
from flash_attn_reference import exact, plain_rotary

torch = pytest.importorskip("torch")

from tileattn.flash_attn import bert_padding  # noqa: E402
from tileattn.flash_attn.layers import rotary  # noqa: E402


@pytest.fixture(params=DEVICES)
def make(request):
    return Inputs(request.param)


def plain(sequences, starts, tables, interleaved=False):
    return [
        plain_rotary(x, start + torch.arange(len(x)), *tables, interleaved)
        for x, start in zip(sequences, starts, strict=True)
    ]


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("offsets", [5, [3, 40, 0]])
def test_rotation(make, offsets, is_packed, interleaved, inplace):
    x, tables = make.rows(*((18,) if is_packed else (3, 6)), HEADS, grad=True), make.tables()
    (double,), is_shared = doubles_of([x]), isinstance(offsets, int)
    arguments = {"seqlen_offsets": offsets if is_shared else make.ints(offsets)}
    starts = [offsets] * 3 if is_shared else offsets
    if is_packed:  # two rows are in no sequence
        arguments["cu_seqlens"] = make.offsets([7, 0, 9])
        parts = plain(double[:16].split([7, 0, 9]), starts, tables, interleaved)
        expected = torch.cat([*parts, double[16:]])
    else:
        expected = torch.stack(plain(double, starts, tables, interleaved))
    given = x.clone()
    with NoWaiting():
        out = rotary.apply_rotary_emb(given, *tables, interleaved, inplace, **arguments)
    assert out is given if inplace else torch.equal(given, x)
    assert_near(out, expected)
    assert_same_gradients(out, [x], expected, [double])


def test_a_position_beyond_the_tables_is_refused_or_gives_nan():
    make = Inputs()
    x, tables = make.rows(1, 4, HEADS), make.tables(positions=8)
    with pytest.raises(ValueError, match="cos has 8 positions"):
        rotary.apply_rotary_emb(x, *tables, seqlen_offsets=5)
    out = rotary.apply_rotary_emb(x, *tables, seqlen_offsets=make.ints([5]))
    assert out.isnan().flatten(2).any(2).tolist() == [[False, False, False, True]]


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_plain_functions(interleaved):
    make = Inputs()
    x, tables = make.rows(2, 6, HEADS), make.tables(positions=6)
    expected = torch.stack(plain(exact(x), [0, 0], tables, interleaved))
    assert_near(rotary.apply_rotary_emb_torch(x, *tables, interleaved), expected)
    right_angle = torch.zeros(6, 8), torch.ones(6, 8)
    expected = torch.stack(plain(exact(x), [0, 0], right_angle, interleaved))
    assert_near(rotary.rotate_half(x, interleaved), expected)


@pytest.mark.parametrize("scale_base", [None, 32])
@pytest.mark.parametrize("form", ["qkv", "grouped", "kv"])
def test_the_module_rotates_q_and_k(make, form, scale_base):
    module = rotary.RotaryEmbedding(8, 100.0, scale_base=scale_base).to(make.device, torch.bfloat16)
    qkv = make.rows(2, 5, 3, HEADS, grad=True)
    with torch.inference_mode():  # its tables must serve training too
        module(torch.zeros_like(qkv), max_seqlen=20)

    (double,), pairs, steps = doubles_of([qkv]), torch.arange(4) / 4, torch.arange(20.0)[:, None]
    angles = steps * 100**-pairs
    gain = ((pairs + 0.4) / 1.4) ** ((steps - 10) / scale_base) if scale_base else 1
    q, k = (
        torch.stack(plain(double[:, :, part], [9, 2], (angles.cos() * by, angles.sin() * by)))
        for part, by in [(0, gain), (1, 1 / gain)]
    )
    expected, offsets = torch.stack([q, k, double[:, :, 2]], dim=2), make.ints([9, 2])
    if form == "kv":
        q, kv = module(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), offsets)
        out = torch.cat([q.unsqueeze(2), kv], dim=2)
    else:
        given = qkv.clone() if form == "qkv" else qkv.flatten(2, 3).clone()
        out = module(given, seqlen_offset=offsets, num_heads_q=HEADS).view(qkv.shape)
    assert_near(out, expected)
    assert_same_gradients(out, [qkv], expected, [double])


def test_the_module_grows_its_tables_but_cannot_read_a_tensor_of_offsets():
    module, qkv = rotary.RotaryEmbedding(16), Inputs().rows(1, 9, 3, HEADS)
    with pytest.raises(ValueError, match="max_seqlen is None"):
        module(qkv, seqlen_offset=torch.tensor([3]))
    steps = [module(qkv[:, [i]], seqlen_offset=i) for i in range(9)]
    assert_near(torch.cat(steps, dim=1), module(qkv.clone()))


def test_unpadding_rows_of_several_sequences(make):
    hidden, unpad = make.rows(2, 5), bert_padding.unpad_input_for_concatenated_sequences
    lengths = make.ints([[1, 2, 0, 0, 0], [5, 0, 0, 0, 0]])
    tokens, indices, offsets, longest = unpad(hidden, lengths.long())
    assert torch.equal(tokens, torch.cat([hidden[0, :3], hidden[1]]))
    assert indices.tolist() == [0, 1, 2, 5, 6, 7, 8, 9]
    assert (offsets.tolist(), offsets.dtype, longest) == ([0, 1, 3, 8], torch.int32, 5)
    with pytest.raises(ValueError, match="at most its 5 tokens"):
        unpad(hidden, 2 * lengths)


def test_indexing_the_first_axis(make):
    rows, indices = make.rows(4, grad=True), make.ints([3, 1]).long()
    picked, residual = bert_padding.index_first_axis_residual(rows, indices)
    spread = bert_padding.index_put_first_axis(picked, indices, 4)
    is_picked = make.ints([[0], [1], [0], [1]])
    assert torch.equal(spread, rows * is_picked)
    (gradient,) = torch.autograd.grad((spread + residual).sum(), rows)
    assert (gradient == 1 + is_picked).all()
