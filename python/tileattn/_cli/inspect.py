"""``tileattn inspect``."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from tileattn import _core
from tileattn._cli import sass
from tileattn._cli.options import add_gpu_option, add_shape_options, gpu_from, shapes_from
from tileattn._core import Config, Inspection
from tileattn._ops.shape import Shape

SUMMARY = "show a config's costs, registers and instructions, or compare two; needs no GPU"

_DEFAULT_BATCH_SEQ_HEADS = (16, 4096, 16)
_NAMES = "AB"
_LABEL_WIDTH = 34
_COLUMN_WIDTH = 12

_Measures = dict[str, Callable[[Inspection], float]]
_COST_MODEL: _Measures = {
    "threads a CTA": lambda kernel: kernel.cost.threads,
    "CTAs": lambda kernel: kernel.cost.ctas,
    "steps of B_r x B_c": lambda kernel: round(kernel.cost.steps),
    "GFLOP in the GEMMs": lambda kernel: kernel.cost.gemm_flops / 1e9,
    "GFLOP in the softmax": lambda kernel: kernel.cost.softmax_flops / 1e9,
    "MB moved": lambda kernel: kernel.cost.bytes_moved / 1e6,
    "FLOP a byte": lambda kernel: kernel.cost.arithmetic_intensity,
}
_RESOURCES: _Measures = {
    "registers a thread": lambda kernel: kernel.resources.registers,
    "spill stores, bytes": lambda kernel: kernel.resources.spill_store_bytes,
    "spill loads, bytes": lambda kernel: kernel.resources.spill_load_bytes,
    "stack, bytes": lambda kernel: kernel.resources.stack_bytes,
    "shared memory, bytes": (
        lambda kernel: kernel.cost.shared_bytes + kernel.resources.static_shared_bytes
    ),
}
_ROOM: _Measures = {
    "registers": lambda kernel: kernel.occupancy.by_registers,
    "shared memory": lambda kernel: kernel.occupancy.by_shared_memory,
    "threads": lambda kernel: kernel.occupancy.by_threads,
    "block slots": lambda kernel: kernel.occupancy.by_blocks,
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a short form, or a kernel's name")
    parser.add_argument("other", metavar="OTHER", nargs="?", help="a second one, to compare")
    add_gpu_option(parser)
    listing = parser.add_mutually_exclusive_group()
    listing.add_argument("--ptx", action="store_true", help="print only the PTX")
    listing.add_argument("--sass", action="store_true", help="print only the machine code")
    add_shape_options(parser)
    parser.epilog = "The default shape is 16,4k,16,d_head, of the config's dtype."
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    texts = [text for text in (arguments.config, arguments.other) if text is not None]
    configs = [Config.parse(text) for text in texts]
    shapes = [_shape_for(config, arguments) for config in configs]
    gpu = gpu_from(arguments)
    pairs = list(zip(configs, shapes, strict=True))
    kernels = [_core.inspect(config, shape.on_gpu(), gpu) for config, shape in pairs]

    if arguments.ptx:
        print(*(kernel.ptx(gpu.architecture) for kernel in kernels), sep="\n")
    elif arguments.sass:
        print(*(sass.disassemble(kernel.cubin) for kernel in kernels), sep="\n")
    else:
        for name, (config, shape) in zip(_NAMES, pairs, strict=False):
            print(f"{name}  {config}\n   on the shape {shape}")
        print(*_report(kernels, gpu), sep="\n")
    return 0


def _shape_for(config: Config, arguments: argparse.Namespace) -> Shape:
    if len(arguments.shape) > 1:
        raise ValueError(f"inspect takes one --shape, but got {len(arguments.shape)}")
    return shapes_from(arguments, config.dtype, [(*_DEFAULT_BATCH_SEQ_HEADS, config.d_head)])[0]


def _report(kernels: Sequence[Inspection], gpu: _core.Gpu) -> Iterator[str]:
    def measured(measures: _Measures, prefix: str = "") -> Iterator[str]:
        for label, measure in measures.items():
            yield _row(prefix + label, [measure(kernel) for kernel in kernels])

    yield _heading("Cost model", len(kernels))
    yield from measured(_COST_MODEL)

    yield _heading(f"{kernels[0].compiler} for {gpu.architecture}", len(kernels))
    yield from measured(_RESOURCES)
    for name, kernel in zip(_NAMES, kernels, strict=False):
        yield from (f"  {name}: {note}" for note in kernel.resources.notes)

    yield _heading(f"CTAs per SM, {gpu.name}", len(kernels))
    yield from measured(_ROOM, prefix="room in ")
    for name, kernel in zip(_NAMES, kernels, strict=False):
        yield f"  {name}: {_occupancy(kernel)}"

    try:
        opcodes = [sass.opcodes_of(sass.disassemble(kernel.cubin)) for kernel in kernels]
    except (OSError, RuntimeError) as error:
        yield f"\nNo instruction counts: {error}"
    else:
        yield from _counts("Instructions in the main loop", [each.main_loop for each in opcodes])
        yield from _counts("Instructions in the kernel", [each.kernel for each in opcodes])


def _occupancy(kernel: Inspection) -> str:
    ctas = kernel.occupancy.ctas_per_sm
    limits = " and ".join(resource for resource, room in _ROOM.items() if room(kernel) == ctas)
    if ctas == 0:
        return f"cannot run on this GPU, for lack of {limits}"
    return f"{ctas} per SM ({ctas * kernel.cost.threads // 32} warps), limited by {limits}"


def _counts(title: str, listings: Sequence[list[str]]) -> Iterator[str]:
    counts = [Counter(opcodes) for opcodes in listings]
    yield _heading(title, len(counts))
    yield _row("all", [len(opcodes) for opcodes in listings])
    for opcode, _ in sum(counts, Counter[str]()).most_common():
        yield _row(opcode, [count[opcode] for count in counts])


def _heading(title: str, columns: int) -> str:
    return "\n" + _line(title, [*_NAMES, "B - A"] if columns == 2 else [])


def _row(label: str, values: Sequence[float]) -> str:
    style = "," if isinstance(values[0], int) else ",.2f"
    cells = [f"{value:{style}}" for value in values]
    if values[-1] != values[0]:
        cells.append(f"{values[-1] - values[0]:+{style}}")
    return _line(f"  {label}", cells)


def _line(label: str, cells: Sequence[str]) -> str:
    columns = "".join(f" {cell:>{_COLUMN_WIDTH}}" for cell in cells)
    return f"{label:<{_LABEL_WIDTH}}{columns}".rstrip()
