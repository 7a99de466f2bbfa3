"""The PyTorch operators, and the tracers that record them."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from backends import TorchBackend, call_of, packed_inputs, random_inputs
from features import ALL_PACKED_TRAINING_FEATURES, ALL_TRAINING_FEATURES, draw_options

import tileattn

torch = pytest.importorskip("torch")

from tileattn._ops import kernels  # noqa: E402
from tileattn._ops.torch import derivatives, operators  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def leaves(place, arrays):
    return [place.place(array).requires_grad_() for array in arrays]


def results_and_gradients(function, inputs, *others):
    torch.manual_seed(1)
    results = function(*inputs, *others)
    loss = sum(result.float().sin().sum() for result in results)
    return *results, *torch.autograd.grad(loss, inputs)


def assert_agree(traced, eager, inputs, *others):
    actual, expected = (results_and_gradients(x, inputs, *others) for x in (traced, eager))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def operator_arguments(place, kind):
    if kind == "packed":
        inputs, options = packed_inputs("bf16", [70, 66], dim=128)
        options |= draw_options(ALL_PACKED_TRAINING_FEATURES, *inputs, batch=2)
    else:  # transposed, with a head dim that a GPU pads and a bias that is converted
        inputs = [x.swapaxes(1, 2).copy().swapaxes(1, 2) for x in random_inputs("fp16", dim=125)]
        options = draw_options(ALL_TRAINING_FEATURES, *inputs)
        options["bias"] = options["bias"].astype("float64")
    options = place.place_options(options | {"deterministic": True})
    for name in options.keys() & {"bias", "sinks"}:
        options[name].requires_grad_()
    return operators.arguments_of(call_of(*leaves(place, inputs), **options))


def assert_passes_opcheck(operator, arguments):
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("kind", ["dense", "packed"])
def test_opcheck_of_attention(place, kind):
    arguments = operator_arguments(place, kind)
    assert_passes_opcheck(torch.ops.tileattn.attention, arguments)
    assert_passes_opcheck(torch.ops.tileattn.attention_for_training, arguments)
    detached = [x.detach() if torch.is_tensor(x) else x for x in arguments]
    out, lse, saved = torch.ops.tileattn.attention_for_training(*detached)
    results = out, lse, saved, torch.randn_like(out), torch.randn_like(lse)
    wanted = kind == "dense", True
    assert_passes_opcheck(torch.ops.tileattn.attention_backward, (*results, *wanted, *detached))


def test_opcheck_of_merge(place):
    outs = [torch.randn(2, 3, 5, 8, device=place.device).transpose(1, 2) for _ in range(2)]
    lses = [torch.randn(2, 3, 5, device=place.device) for _ in range(2)]
    parts = [[part.requires_grad_() for part in each] for each in (outs, lses)]
    assert_passes_opcheck(torch.ops.tileattn.merge, parts)


def in_two_parts(q, k, v):
    seq_q, seq_k = q.shape[1], k.shape[1]
    options = {"window": (seq_k // 2, 0), "dropout": 0.25, "deterministic": True}
    first = tileattn.attention(
        q, k[:, :9], v[:, :9], q_offset=seq_k - seq_q, return_lse=True, **options
    )
    second = tileattn.attention(
        q, k[:, 9:], v[:, 9:], scale=q.shape[-1] ** -0.5, return_lse=True, **options
    )
    return tileattn.merge([first[0], second[0]], torch.stack([first[1], second[1]]))


def test_one_compiled_graph_serves_every_length(place):
    compiled = torch.compile(in_two_parts, backend="aot_eager", fullgraph=True, dynamic=True)
    for count, (seq_q, seq_k) in enumerate([(70, 90), (75, 131)]):
        inputs = leaves(place, random_inputs("bf16", batch=3, seq_q=seq_q, seq_k=seq_k))
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            assert_agree(compiled, in_two_parts, inputs)


def test_compiled_packed_attention_under_autocast_with_a_config(place):
    config = tileattn.Config(dtype="bf16", d_head=64)

    def attend(q, k, v, offsets):
        options = {"max_seqlen_q": q.shape[0], "deterministic": True, "config": config}
        with torch.autocast(place.device, torch.bfloat16):
            return [tileattn.attention_varlen(q, k, v, offsets, offsets, causal=True, **options)]

    inputs, packing = packed_inputs("fp32", [70, 100])
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    assert_agree(compiled, attend, leaves(place, inputs), place.place(packing["cu_seqlens_q"]))


def test_an_exported_program_with_dropout_can_be_saved(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, q):
            return tileattn.attention(q, q, q, dropout=0.5)

    q = torch.randn(1, 5, 2, 8, requires_grad=True)
    torch.export.save(torch.export.export(Model(), (q,), strict=True), tmp_path / "model.pt2")
    assert_agree(torch.export.load(tmp_path / "model.pt2").module(), Model(), [q])


class FirstRelease(torch.nn.Module):
    """Passes only the arguments that the operator of tileattn 0.1.0 had."""

    def forward(self, q):
        options = (None, None, True, None, None, None, None, 0.0, None, None, None, None)
        return torch.ops.tileattn.attention.default(q, q, q, *[None] * 8, *options)


class BatchInvariant(torch.nn.Module):
    def forward(self, q):
        return tileattn.attention(q, q, q, causal=True, batch_invariant=True, return_lse=True)


def exported(model, q, path):
    torch.export.save(torch.export.export(model, (q,)), path)
    return torch.export.load(path).module()


needs_jit_trace = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this PyTorch has no jit.trace"
)


def jit_traced(model, q, path):
    torch.jit.trace(model, (q,)).save(path)
    return torch.jit.load(path)


def compiled_whole(model, *_):
    return torch.compile(model, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize(
    "record", [exported, pytest.param(jit_traced, marks=needs_jit_trace), compiled_whole]
)
@pytest.mark.parametrize("model", [FirstRelease, BatchInvariant])
def test_a_later_option_is_recorded_or_takes_its_default(monkeypatch, tmp_path, model, record):
    q, is_invariant = torch.randn(1, 5, 2, 8, requires_grad=True), model is BatchInvariant
    recorded = record(model(), q, str(tmp_path / "model.pt2"))
    options = {"causal": True, "batch_invariant": is_invariant, "return_lse": True}
    assert_agree(recorded, lambda q: tileattn.attention(q, q, q, **options), [q])

    spies = {name: mock.Mock(wraps=getattr(kernels, name)) for name in ("forward", "backward")}
    for name, spy in spies.items():
        monkeypatch.setattr(kernels, name, spy)
    monkeypatch.setattr(derivatives, "forward", spies["forward"])
    results_and_gradients(recorded, [q])
    assert [spy.call_args.args[1].batch_invariant for spy in spies.values()] == [is_invariant] * 2


def test_compiled_inference_into_out(place):
    inputs = [*map(place.place, random_inputs("bf16"))]
    out = torch.zeros_like(inputs[0])
    compiled = torch.compile(tileattn.attention, backend="aot_eager", fullgraph=True)
    assert compiled(*inputs, out=out) is out
    assert torch.equal(out, tileattn.attention(*inputs))


def test_a_compiled_backward_of_an_eager_forward(place):
    inputs = leaves(place, random_inputs("bf16"))
    loss = tileattn.attention(*inputs, deterministic=True).sum()
    expected = torch.autograd.grad(loss, inputs, retain_graph=True)
    torch.compile(lambda loss: loss.backward(), backend="eager")(loss)
    assert all(map(torch.equal, (tensor.grad for tensor in inputs), expected))


def test_compiling_wakes_no_lazy_module(monkeypatch):
    class Lazy:
        """As importlib's LazyLoader, it imports more once anything looks at it."""

        @property
        def __class__(self):
            monkeypatch.setitem(sys.modules, f"tileattn_tests_{len(sys.modules)}", None)
            return Lazy

    def attend(q):
        blocks = tileattn.block_mask(lambda b, h, p, j: j <= p, None, None, 8, 8, like=q)
        options = {"score_mod": lambda score, b, h, p, j: score.tanh() * 2, "block_mask": blocks}
        out, lse = tileattn.attention(q, q, q, return_lse=True, causal=True, **options)
        return tileattn.merge(out[None], lse[None])[0]

    q = torch.randn(1, 8, 1, 8, requires_grad=True)
    compiled = torch.compile(attend, backend="eager", fullgraph=True)
    monkeypatch.setitem(sys.modules, "tileattn_tests_lazy", Lazy())
    assert torch.equal(compiled(q), attend(q))


def test_numpy_arrays_in_a_compiled_function():
    inputs = random_inputs("fp32")
    compiled = torch.compile(lambda *inputs: tileattn.attention(*inputs), backend="eager")
    assert (compiled(*inputs) == tileattn.attention(*inputs)).all()


@pytest.mark.parametrize("strict", [False, True])
def test_export(place, strict):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            part = tileattn.attention(q, k, v, causal=True, deterministic=True, return_lse=True)
            return tileattn.merge(*(torch.stack([result, result]) for result in part))

    inputs = tuple(map(place.place, random_inputs("bf16")))
    seq_q, seq_k = torch.export.Dim("seq_q"), torch.export.Dim("seq_k")
    shapes = {1: seq_q}, {1: seq_k}, {1: seq_k}
    program = torch.export.export(Model(), inputs, dynamic_shapes=shapes, strict=strict)
    assert "tileattn.attention.default" in str(program.graph)
    longer = leaves(place, random_inputs("bf16", seq_q=99, seq_k=150))
    assert_agree(program.module(), Model(), longer)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": 3}, TypeError, "window is 3"),
        ({"window": (-1, 0)}, ValueError, "window's left side is -1"),
        ({"dropout": 2}, ValueError, "dropout is 2"),
        ({"alibi_slopes": torch.ones(2, requires_grad=True)}, ValueError, "alibi_slopes requires"),
        ({"out": torch.ones(3, 5, 2, 8)}, ValueError, "out has shape"),
        ({"out": torch.ones(1, 5, 2, 8).half()}, TypeError, "out has dtype"),
    ],
)
def test_bad_arguments_are_named_under_a_dispatch_mode(options, error, message):
    x = torch.ones(1, 5, 2, 8)
    counter = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode(display=False)
    with counter, pytest.raises(error, match=message):
        tileattn.attention(x, x, x, **options)


FIRST_USE = """
import tileattn, torch

def attend(x):
    return tileattn.attention(x, x, x, causal=True)

x = torch.randn(1, 5, 2, 8)
compiled = torch.compile(attend, backend="eager", fullgraph=True)
assert torch.equal(compiled(x), attend(x))
with torch.compiler.set_stance("fail_on_recompile"):
    import wave  # neither a new module nor the eager call undoes the compilation
    compiled(x)
"""


@pytest.mark.parametrize(
    "program",
    [FIRST_USE, "import torch, tileattn; torch.ops.tileattn.attention"],
    ids=["compiling is the first use", "importing after torch registers the operators"],
)
def test_in_a_new_process(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_inductor_with_cuda_graphs():
    def attend(q, k, v, dropout):
        return [tileattn.attention(2 * q, k, v, dropout=dropout, deterministic=True)]

    torch.compiler.reset()
    inputs = leaves(TorchBackend("cuda"), random_inputs("bf16"))
    compiled = torch.compile(attend, mode="reduce-overhead", fullgraph=True)
    expected = results_and_gradients(attend, inputs, 0.0)
    for _ in range(4):  # a warm-up, the recording and replays
        torch.compiler.cudagraph_mark_step_begin()
        assert all(map(torch.equal, results_and_gradients(compiled, inputs, 0.0), expected))


@needs_jit_trace
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_jit_trace_computes_with_new_inputs():
    def attend(q, k, v):
        lengths = torch.tensor([9, 4])
        parts = [
            tileattn.attention(q, k, v, causal=True, return_lse=True),
            tileattn.attention_paged(q, k, v, seqlens_k=lengths, return_lse=True),
        ]
        return tileattn.merge(*zip(*parts, strict=True))[0]

    old, new = torch.randn(2, 3, 2, 9, 2, 16)
    attend(*old)  # later calls take a shortcut
    with pytest.warns(torch.jit.TracerWarning, match="torch.tensor"):
        trace = torch.jit.trace(attend, tuple(old))
    assert torch.equal(trace(*new), attend(*new))


@pytest.mark.parametrize(
    ("options", "is_one_graph"),
    [
        ({"scale": 1 / np.sqrt(7), "softcap": np.float64(3), "window": (np.int64(2), 0)}, True),
        ({"scale": np.float32(0.3), "causal": np.True_}, False),  # as in PyTorch's own operators
    ],
)
def test_numpy_scalars_stay_numbers_under_compile(options, is_one_graph):
    torch.compiler.reset()
    q = torch.randn(1, 9, 2, 8)
    compiled = torch.compile(tileattn.attention, fullgraph=is_one_graph, backend="aot_eager")
    assert torch.equal(compiled(q, q, q, **options), tileattn.attention(q, q, q, **options))
