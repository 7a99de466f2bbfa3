"""route_sdpa under each way to recompute: gradients have the bits of those without it."""

import contextlib
import copy
import functools
import gc
import importlib
import io
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch.autograd.function import BackwardCFunction  # noqa: E402
from torch.autograd.graph import saved_tensors_hooks  # noqa: E402
from torch.utils import checkpoint as torch_checkpoint  # noqa: E402

from tileattn.torch import _patches, route_sdpa  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore:None of the inputs have requires_grad",
    "ignore:The .grad attribute of a Tensor that is not a leaf",
    "error:tileattn leaves",
)


class Replay:
    """Runs `function` again with the generators as they are now."""

    def __init__(self, function, x):
        self.function, self.devices = function, [x.device] if x.is_cuda else []
        self.states = torch.get_rng_state(), list(map(torch.cuda.get_rng_state, self.devices))

    @contextlib.contextmanager
    def generators(self):
        with torch.random.fork_rng(self.devices):
            torch.set_rng_state(self.states[0])
            for state, device in zip(self.states[1], self.devices, strict=True):
                torch.cuda.set_rng_state(state, device)
            yield

    def run(self, x):
        self.x = x.detach().requires_grad_()
        with self.generators(), torch.enable_grad():
            self.out = self.function(self.x)

    def gradient(self, d_out):
        torch.autograd.backward(self.out, d_out)
        return self.x.grad


class Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, replay, x):
        ctx.replay = replay
        ctx.save_for_backward(x)
        return replay.function(x)

    @staticmethod
    def backward(ctx, d_out):
        ctx.replay.run(*ctx.saved_tensors)
        return None, ctx.replay.gradient(d_out)


class RecomputingWithSetup(Recomputing):
    @staticmethod
    def forward(replay, x):
        return replay.function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.replay = inputs[0]
        ctx.save_for_backward(inputs[1])


class RecomputedEarlier(Recomputing):
    @staticmethod
    def backward(ctx, d_out):
        return None, ctx.replay.gradient(d_out)


class OnTheWayBack(torch.autograd.Function):
    @staticmethod
    def forward(ctx, action, x):
        ctx.action = action
        return x.clone()

    @staticmethod
    def backward(ctx, d_out):
        ctx.action()
        return None, d_out


def by_function(function, x, apply=Recomputing.apply):
    """As DeepSpeed and Megatron checkpoint."""
    return apply(Replay(function, x), x)


def by_another_node(function, x):
    """As pipeline schedules do."""
    replay = Replay(function, x)
    return OnTheWayBack.apply(lambda: replay.run(x), RecomputedEarlier.apply(replay, x))


def by_hook(attach, function, x):
    replay = Replay(function, x)
    out = RecomputedEarlier.apply(replay, x)
    return attach(out, lambda *_: replay.run(x)) if out.requires_grad else out


def tensor_hook(out, hook):
    out.register_hook(hook)
    return out


def node_pre_hook(out, hook):
    out.grad_fn.register_prehook(hook)
    return out


def node_hook(out, hook):
    out = out.clone()
    out.grad_fn.register_hook(hook)
    return out


def module_pre_hook(out, hook):
    module = torch.nn.Identity()
    module.register_full_backward_pre_hook(hook)
    return module(out)


def hook_with_a_worker(out, hook):
    return node_pre_hook(out, lambda _: on_another_thread(hook))


def on_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def by_a_worker(function, x, call=on_another_thread):
    replay = Replay(function, x)
    return OnTheWayBack.apply(lambda: call(replay.run, x), RecomputedEarlier.apply(replay, x))


def by_saved_tensor_hooks(function, x):
    replay, saved, indices = Replay(function, x), [], iter(range(1000))

    def unpack(index):
        if not saved:
            with saved_tensors_hooks(lambda t: saved.append(t.detach()), lambda _: None):
                replay.run(x)
        return saved[index]

    with saved_tensors_hooks(lambda _: next(indices), unpack):
        return function(x)


def selectively(function, x):
    contexts = functools.partial(
        torch_checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.sin.default]
    )
    return torch_checkpoint.checkpoint(function, x, use_reentrant=False, context_fn=contexts)


WAYS = {
    "reentrant": functools.partial(torch_checkpoint.checkpoint, use_reentrant=True),
    "non-reentrant": functools.partial(torch_checkpoint.checkpoint, use_reentrant=False),
    "function": by_function,
    "setup_context": functools.partial(by_function, apply=RecomputingWithSetup.apply),
    "another node": by_another_node,
    "tensor hook": functools.partial(by_hook, tensor_hook),
    "node pre-hook": functools.partial(by_hook, node_pre_hook),
    "node hook": functools.partial(by_hook, node_hook),
    "module pre-hook": functools.partial(by_hook, module_pre_hook),
    "hook with a worker": functools.partial(by_hook, hook_with_a_worker),
    "worker": by_a_worker,
    "saved tensor hooks": by_saved_tensor_hooks,
    "selective": selectively,
}


BACKWARDS = {
    "after": torch.Tensor.backward,
    "thread": functools.partial(on_another_thread, torch.Tensor.backward),
    "inside": route_sdpa()(lambda loss: loss.backward()),
    "function inside": route_sdpa()(torch.autograd.backward),
}


def unchanged(function):
    return function


def saving(way, function):
    return functools.partial(WAYS[way], function)


def layer(x):
    x = x.sin()
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.3).cos()


def gradient_of(forward, backward=torch.Tensor.backward, device="cpu"):
    torch.manual_seed(1)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    x = torch.randn(2, 2, 6, 64, dtype=dtype, device=device, requires_grad=True)
    backward(forward(x).sum())
    return x.grad


@pytest.mark.parametrize("where", BACKWARDS)
@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_a_recomputation_runs_as_its_forward_did(way, routed, where, launches):
    wrap = route_sdpa() if routed else unchanged
    expected = gradient_of(wrap(layer))
    launches.clear()
    assert torch.equal(gradient_of(wrap(saving(way, layer)), BACKWARDS[where]), expected)
    assert len(launches) == 2 * routed


@pytest.mark.gpu
@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_on_autograds_own_thread(way, routed, launches):
    wrap = route_sdpa() if routed else unchanged
    backward = BACKWARDS["after" if routed else "function inside"]
    expected = gradient_of(wrap(layer), device="cuda")
    launches.clear()
    gradient = gradient_of(wrap(saving(way, layer)), backward, "cuda")
    torch.testing.assert_close(gradient, expected, atol=2e-2, rtol=2e-2)  # the order of sums varies
    assert len(launches) == 2 * routed


def random_model(rng, depth, is_saving):
    """Layers, blocks and checkpoints within each other."""
    if depth == 0:
        return layer
    first, second = (random_model(rng, rng.randrange(depth), is_saving) for _ in range(2))
    is_block, way = rng.random() < 0.4, rng.choice([way for way in WAYS if way != "selective"])

    def both(x):
        return second(first(x))

    return route_sdpa()(both) if is_block else saving(way, both) if is_saving else both


@pytest.mark.parametrize("seed", range(100))
def test_random_nestings(seed):
    plain, saved = (random_model(random.Random(seed), 5, is_saving) for is_saving in (False, True))
    backward = random.Random(seed).choice(list(BACKWARDS.values()))
    assert torch.equal(gradient_of(saved, backward), gradient_of(plain))


def test_a_recomputation_that_an_earlier_operation_starts():
    def with_a_side_loss(x):
        return x.exp(), layer(x)

    def side_loss_first(x):
        side, out = WAYS["non-reentrant"](with_a_side_loss, x)
        side.sum().backward()
        return out

    expected = gradient_of(route_sdpa()(lambda x: sum(with_a_side_loss(x))))
    torch.testing.assert_close(gradient_of(route_sdpa()(side_loss_first)), expected)


def is_routed(launches):
    launches.clear()
    layer(torch.ones(1, 1, 2, 8))
    return bool(launches)


def is_outside_blocks():
    with mock.patch("tileattn.torch._sdpa_axes.attention") as ours:
        layer(torch.ones(1, 1, 2, 8))
    return not ours.called and not torch.overrides.has_torch_function((torch.ones(1),))


def test_a_worker_that_is_older_than_the_block(launches):
    with ThreadPoolExecutor(1) as pool:

        def call(function, *arguments):
            return pool.submit(function, *arguments).result()

        assert call(is_outside_blocks)
        gradient = gradient_of(route_sdpa()(lambda x: by_a_worker(layer, x, call)))
        assert torch.equal(gradient, gradient_of(route_sdpa()(layer)))
        assert call(is_outside_blocks)
        assert not call(is_routed, launches)


def test_a_forward_on_a_worker_is_recomputed_outside_the_block():
    """As in GPipe, where only the node that recomputes is made on the block's thread."""

    def stage(x):
        replay = on_another_thread(Replay, layer, x)
        out = on_another_thread(RecomputedEarlier.apply, replay, x)
        return OnTheWayBack.apply(lambda: replay.run(x), out)

    assert torch.equal(gradient_of(route_sdpa()(stage)), gradient_of(layer))


@pytest.mark.parametrize(
    "later",
    [
        lambda out, run: tensor_hook(out, run),
        lambda out, run: OnTheWayBack.apply(run, out),
        lambda out, run: run() or out,
    ],
    ids=["hook", "node", "at once"],
)
def test_a_recomputation_that_is_arranged_after_the_block(later):
    def model(x):
        with route_sdpa():
            replay = Replay(layer, x)
            out = RecomputedEarlier.apply(replay, x)
        return later(out, lambda *_: replay.run(x))

    assert torch.equal(gradient_of(model), gradient_of(route_sdpa()(layer)))


@pytest.mark.parametrize("way", ["node pre-hook", "worker"])
def test_a_copied_state_and_a_generator_that_is_not_put_back(way, monkeypatch):
    def generators(replay):
        torch.set_rng_state(replay.state)
        return contextlib.nullcontext()

    def initialise(replay, function, _):
        replay.function, replay.state = function, torch.get_rng_state().clone()

    monkeypatch.setattr(Replay, "__init__", initialise)
    monkeypatch.setattr(Replay, "generators", generators)
    gradient = gradient_of(route_sdpa()(lambda x: WAYS[way](layer, WAYS[way](layer, x))))
    assert torch.equal(gradient, gradient_of(route_sdpa()(lambda x: layer(layer(x)))))
    assert is_outside_blocks()


def test_a_state_from_a_block_is_saved_as_a_plain_tensor():
    with route_sdpa():
        state = torch.get_rng_state()
    torch.save(copy.deepcopy(state), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert type(loaded) is torch.Tensor
    assert torch.equal(loaded, state)


@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("way", ["reentrant", "non-reentrant", "function"])
def test_a_backward_that_calls_the_engine_itself(way, routed):
    """As Megatron's pipeline does."""

    @route_sdpa()
    def backward(loss):
        engine = torch.autograd.Variable._execution_engine
        engine.run_backward((loss,), (torch.ones(()),), False, False, (), True, True)

    wrap = route_sdpa() if routed else unchanged
    assert torch.equal(gradient_of(wrap(saving(way, layer)), backward), gradient_of(wrap(layer)))


@pytest.mark.parametrize("where", BACKWARDS)
@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("way", ["reentrant", "non-reentrant"])
def test_a_checkpoint_that_seeds_the_generator_itself(way, routed, where):
    def seeded(x):
        torch.manual_seed(2)
        return layer(x)

    wrap = route_sdpa() if routed else unchanged
    model = functools.partial(WAYS[way], seeded, preserve_rng_state=False)
    assert torch.equal(gradient_of(wrap(model), BACKWARDS[where]), gradient_of(wrap(seeded)))


def test_a_state_from_before_the_block():
    def model(x):
        replay = Replay(layer, x)
        return route_sdpa()(Recomputing.apply)(replay, x)

    with route_sdpa():
        _keeps_the_patches = torch.get_rng_state()
    assert torch.equal(gradient_of(model), gradient_of(route_sdpa()(layer)))


def test_going_back_to_a_state_for_good_neither_opens_nor_ends_a_block(launches):
    with route_sdpa():
        outside, inside = on_another_thread(torch.get_rng_state), torch.get_rng_state()
        torch.set_rng_state(outside)
        assert is_routed(launches)
    torch.set_rng_state(inside)
    assert not is_routed(launches)
    assert is_outside_blocks()


def test_a_rewind_among_other_modes(launches):
    with route_sdpa():
        state = torch.get_rng_state()
    with torch.random.fork_rng([]):
        torch.set_default_device("cpu")
        with torch.device("cpu"):
            torch.set_rng_state(state)
        torch.set_default_device(None)
        assert is_routed(launches)
    assert is_outside_blocks()


def compiled(function):
    return torch.compile(function, backend="aot_eager")


@pytest.mark.parametrize("way", ["function", "non-reentrant", "hook with a worker"])
@pytest.mark.parametrize(
    "model",
    [
        lambda save: route_sdpa()(save(compiled(layer))),
        lambda save: route_sdpa()(compiled(save(layer))),
        lambda save: compiled(route_sdpa()(save(layer))),
        lambda save: save(compiled(route_sdpa()(layer))),
    ],
    ids=["layer", "checkpoint", "block", "block inside"],
)
def test_compiled(model, way):
    torch.compiler.reset()
    gradient = gradient_of(model(functools.partial(saving, way)))
    torch.testing.assert_close(gradient, gradient_of(route_sdpa()(layer)))


def test_a_graph_compiled_in_a_block_is_not_reused_for_what_ran_outside():
    torch.compiler.reset()
    model = saving("function", compiled(layer))
    for wrap in route_sdpa(), unchanged:
        gradient = gradient_of(wrap(model), BACKWARDS["function inside"])
        torch.testing.assert_close(gradient, gradient_of(wrap(layer)))


@pytest.mark.parametrize("way", ["function", "node pre-hook"])
def test_compiled_autograd(way):
    def backward(loss):
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()

    torch.compiler.reset()
    for wrap in unchanged, route_sdpa():
        gradient = gradient_of(wrap(saving(way, layer)), backward)
        torch.testing.assert_close(gradient, gradient_of(wrap(layer)))


def test_a_mask_that_cannot_be_repeated_is_an_error():
    class ByTransform(Recomputing):
        @staticmethod
        def backward(ctx, d_out):
            with ctx.replay.generators():
                return None, *torch.func.vjp(ctx.replay.function, *ctx.saved_tensors)[1](d_out)

    with pytest.raises(RuntimeError, match="cannot repeat its dropout mask"):
        gradient_of(route_sdpa()(lambda x: by_function(layer, x, ByTransform.apply)))


@pytest.mark.parametrize("fails", [False, True])
def test_torch_is_left_as_it_was(fails):
    def members():
        function = torch_checkpoint.CheckpointFunction
        classes = BackwardCFunction, saved_tensors_hooks, function, function._backward_cls
        gc.collect()  # of generator states that were taken in a block
        patched = [patch.members.get(patch.name) for patch in _patches._PATCHES]
        return [dict(vars(owner)) for owner in (*classes, OnTheWayBack._backward_cls)], patched

    def model(x):
        return OnTheWayBack.apply(lambda: 1 / (not fails), WAYS["non-reentrant"](layer, x))

    importlib.import_module("tileattn.torch._interception")  # which lists the patches
    before = members()
    assert not any(patch.stand_in in before[1] for patch in _patches._PATCHES)
    with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
        gradient_of(route_sdpa()(model))
    assert members() == before
    assert not [name for members in before[0] for name in members if "tileattn" in name]
    assert is_outside_blocks()


def test_a_function_that_is_defined_in_a_call_is_freed():
    class Local(OnTheWayBack):
        pass

    with route_sdpa():
        Local.apply(lambda: None, torch.ones(1, requires_grad=True)).backward()
    function = weakref.ref(Local)
    del Local
    gc.collect()
    assert function() is None


def test_a_graph_needs_no_garbage_collection():
    gc.disable()
    try:
        with route_sdpa():
            out = by_function(layer, torch.ones(1, 1, 2, 8, requires_grad=True))
        node = weakref.ref(out.grad_fn)
        del out
        assert node() is None
    finally:
        gc.enable()
