"""Mask and score functions under autograd, torch.compile and torch.export."""

import io

import pytest

import tileattn

torch = pytest.importorskip("torch")


def is_near(b, h, p, j):
    return abs(p - j) < 40


def leaves(*shapes, device="cpu", dtype=None):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def plain_attention(q, k, v, score_mod):
    b, h, p, j = torch.meshgrid(*map(torch.arange, (1, 2, 24, 24)), indexing="ij")
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("bhqk,bkhd->bqhd", score_mod(scores, b, h, p, j).softmax(-1), v)


def test_captured_tensors_get_their_gradients():
    torch.manual_seed(0)
    q, k, v, raw, gain, unused = inputs = leaves(*[(1, 24, 2, 8)] * 3, (2, 24), (), (24,))
    (wide,) = leaves((24,), dtype=torch.float64)

    def gradients(attend):
        table = raw.tanh()
        frozen = table.detach()

        def score_mod(score, b, h, p, j):
            _ = unused[j]
            return frozen[h, j] + gain * score * table[h, p] + table[h, j] + wide[j].float()

        loss = attend(q, k, v, score_mod=score_mod).sin().sum()
        return torch.autograd.grad(loss, [*inputs, wide], allow_unused=True)

    torch.testing.assert_close(gradients(tileattn.attention), gradients(plain_attention))


@pytest.mark.parametrize("option", ["score_mod", "mask_mod", "block_mask"])
def test_a_change_in_place_before_the_backward_is_caught(option):
    (q,), flags = leaves((1, 4, 1, 8)), torch.ones(1, 1, 1, 1, dtype=torch.bool)
    functions = {
        "score_mod": lambda score, b, h, p, j: score * flags[b, h, b, h],
        "mask_mod": lambda b, h, p, j: flags[b, h, b, h],
        "block_mask": tileattn.BlockMask.from_blocks(flags, 64),
    }
    out = tileattn.attention(q, q, q, **{option: functions[option]})
    flags.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_only_a_score_function_needs_gradients():
    q, (gain,) = torch.randn(1, 4, 1, 8), leaves(())
    score_mod, lengths = lambda score, b, h, p, j: gain * score, torch.tensor([4])
    assert tileattn.attention(q, q, q, score_mod=score_mod).requires_grad
    assert not tileattn.attention(q, q, q, mask_mod=lambda b, h, p, j: j > gain).requires_grad
    with pytest.raises(ValueError, match="score_mod captures requires grad"):
        tileattn.attention_paged(q, q, q, seqlens_k=lengths, score_mod=score_mod)
    with pytest.raises(ValueError, match="a call with out has no gradients"):
        tileattn.attention(q, q, q, score_mod=score_mod, out=torch.empty_like(q))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(2, 9))
        self.unused = torch.nn.Parameter(torch.randn(2))

    def score_mod(self, score, b, h, p, j):
        _ = self.unused[h]
        return 2.5 * torch.tanh(score) + self.table[h, (j - p).clamp(-4, 4) + 4]

    def forward(self, q, ids):
        def is_kept(b, h, p, j):
            return (ids[b][p] == ids[b, j]) & (j < q.shape[1] - 3)

        options = {"score_mod": self.score_mod, "deterministic": True}
        blocks = tileattn.block_mask(is_kept, len(q), None, q.shape[1], q.shape[1], like=q)
        out = tileattn.attention(q, q, q, block_mask=blocks, **options)
        rows, offsets = out.flatten(0, 1), torch.arange(3, device=q.device) * q.shape[1]
        return tileattn.attention_varlen(
            rows, rows, rows, offsets, offsets, mask_mod=is_near, **options
        )


def assert_like_eager(traced, layer, seq):
    device = layer.table.device
    (q,) = leaves((2, seq, 2, 64), device=device, dtype=torch.bfloat16)
    ids = torch.randint(2, (2, seq), device=device)

    def results(function, table):
        out = function(q, ids)
        return out, torch.autograd.grad(out.float().sin().sum(), (q, table))

    torch.testing.assert_close(
        results(traced, traced.table), results(layer, layer.table), rtol=0, atol=0
    )


def test_one_compiled_graph_serves_all_lengths(place):
    layer = Layer().to(place.device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_like_eager(compiled, layer, 150)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_eager(compiled, layer, 300)


def test_an_exported_program_holds_its_functions():
    layer, file = Layer(), io.BytesIO()
    example = torch.randn(2, 70, 2, 64, dtype=torch.bfloat16), torch.zeros(2, 70, dtype=torch.int64)
    torch.export.save(torch.export.export(layer, example), file)
    assert_like_eager(torch.export.load(file).module(), layer, 70)


def negations(score, b, h, p, j):
    return score + (p != j) - 2 * (j % 3).logical_not() + score.isnan()


@pytest.mark.parametrize("is_exported", [False, True])
def test_dynamo_follows_negations(is_exported):
    class Attend(torch.nn.Module):
        def forward(self, q):
            return tileattn.attention(q, q, q, score_mod=negations)

    q = torch.randn(1, 24, 2, 8)
    if is_exported:
        traced = torch.export.export(Attend(), (q,), strict=True).module()
    else:
        traced = torch.compile(Attend(), fullgraph=True, backend="eager")
    torch.testing.assert_close(traced(q), plain_attention(q, q, q, negations))


def test_dynamo_follows_rows():
    q, embedding = torch.randn(1, 24, 2, 8), torch.nn.Embedding(24, 2)

    def score_mod(score, b, h, p, j):
        row = embedding(j)
        return score + row[h] / row.shape[-1] + sum(row)

    def expected(score, b, h, p, j):
        return score + embedding.weight[j, h] / 2 + embedding(j).sum(-1)

    def attend(q):
        return tileattn.attention(q, q, q, score_mod=score_mod)

    outs = (
        torch.compile(attend, fullgraph=True, backend="eager")(q),
        plain_attention(q, q, q, expected),
    )
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), embedding.weight) for out in outs))


def test_a_compiled_refusal_keeps_its_message():
    def attend(q):
        return tileattn.attention(q, q, q, score_mod=lambda score, *_: score.lgamma())

    with pytest.raises(RuntimeError, match="score_mod uses lgamma, which is unsupported"):
        torch.compile(attend, fullgraph=True, backend="eager")(torch.zeros(1, 4, 1, 8))


def test_a_compiled_checkpoint():
    q, table = inputs = leaves((1, 8, 1, 8), (8,))

    def attend(q):
        return tileattn.attention(q, q, q, score_mod=lambda score, b, h, p, j: score + table[j])

    @torch.compile(fullgraph=True, backend="aot_eager")
    def recomputed(q):
        return torch.utils.checkpoint.checkpoint(attend, q, use_reentrant=False)

    gradients = (torch.autograd.grad(f(q).sum(), inputs) for f in (recomputed, attend))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_a_compiled_call_on_a_cache(place):
    q, cache = (torch.randn(2, seq, 2, 64, device=place.device).bfloat16() for seq in (1, 96))
    lengths = torch.tensor([90, 50], device=place.device)

    def decode(q):
        return tileattn.attention_paged(q, cache, cache, seqlens_k=lengths, mask_mod=is_near)

    assert torch.equal(torch.compile(decode, fullgraph=True, backend="aot_eager")(q), decode(q))


@pytest.mark.gpu
def test_a_replayed_graph_follows_the_captured_arrays(cuda):
    q = torch.randn(1, 1024, 2, 64, device="cuda", dtype=torch.bfloat16)
    ids = torch.arange(1024, device="cuda") // 200

    def attend():
        return tileattn.attention(q, q, q, mask_mod=lambda b, h, p, j: ids[p] == ids[j])

    before, graph = attend(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend()
    ids //= 2
    graph.replay()
    assert torch.equal(out, attend())
    assert not torch.equal(out, before)


@pytest.mark.gpu
def test_a_scalar_on_the_cpu_serves_a_gpu_and_gets_its_gradient(cuda):
    q, (gain,) = torch.randn(1, 128, 2, 64, device="cuda", dtype=torch.bfloat16), leaves(())

    def attend(factor):
        return tileattn.attention(q, q, q, score_mod=lambda x, *_: x * factor, deterministic=True)

    assert torch.equal(attend(gain.detach()), attend(gain.item()))
    gradients = [torch.autograd.grad(attend(x).sum(), gain) for x in (gain, gain.cuda())]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
