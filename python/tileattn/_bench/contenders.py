"""What a comparison times: tileattn's own choice, given configs, the studies' kernels, or peers."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal, TypeVar

import tileattn
from tileattn import Config, _core
from tileattn._bench.harness import Arguments, Attend
from tileattn._bench.peers import PEERS
from tileattn._bench.workloads import Workload
from tileattn._ops.shape import Shape

Role = Literal["tileattn", "rung", "tile", "peer"]
_T = TypeVar("_T")


@dataclass(frozen=True)
class Contender:
    name: str
    role: Role
    config: Config | str | None = None
    batch_invariant: bool = False

    @property
    def reads_pages(self) -> bool:
        return self.role != "peer" or PEERS[self.name].reads_pages

    def quantises_queries(self, workload: Workload) -> bool:
        """No peer takes 16-bit queries beside e4m3 keys."""
        return self.role == "peer" and workload.features.fp8 == "kv"

    def bind(self, workload: Workload, arguments: Arguments) -> Attend:
        if self.role == "peer":
            return PEERS[self.name].bind(workload, arguments)
        options = arguments | {"batch_invariant": self.batch_invariant}
        if workload.features.page_size:
            return functools.partial(tileattn.attention_paged, **options, config=self.config)
        function = tileattn.attention_varlen if workload.features.packed else tileattn.attention
        return functools.partial(function, **options, config=self.config)


DEFAULT = Contender("tileattn", "tileattn")
BATCH_INVARIANT = Contender("batch-invariant", "tileattn", batch_invariant=True)


@dataclass(frozen=True)
class Kernels:
    """Those of one GPU call, in launch order. Peers and the CPU have none."""

    symbols: tuple[str, ...] = ()
    config: Config | None = None

    def __str__(self) -> str:
        return " + ".join(symbol.removeprefix("tileattn_") for symbol in self.symbols)

    def fields(self) -> dict[str, str]:
        return {"config": str(self.config or ""), "kernels": " ".join(self.symbols)}


def with_kernels(function: Callable[..., _T], *arguments: object) -> tuple[_T, Kernels]:
    """The function's result, and the kernels of the last call that it made."""
    results = []
    plans = _core.logged_plans(lambda: results.append(function(*arguments)))
    return results[0], Kernels(tuple(plans[-1].kernels), plans[-1].config) if plans else Kernels()


def compile_together(shape: Shape, contenders: list[Contender]) -> None:
    """Fills the cache on every core. What fails here is left for the first call to report."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for contender in contenders:
            if isinstance(contender.config, Config):
                pool.submit(_core.inspect, contender.config, shape.on_gpu(), _core.Gpu.present(0))


def chosen(configs: list[Config | str]) -> list[Contender]:
    return [
        Contender(config if isinstance(config, str) else f"config {number}", "tileattn", config)
        for number, config in enumerate(dict.fromkeys(configs), 1)
    ]


def rungs(shape: Shape) -> list[Contender]:
    configs = tileattn.configs("ladder", dtype=shape.dtype, d_head=shape.on_gpu().d_head)
    ladder = zip(_core.ladder_labels(), configs, strict=True)
    return [Contender(label, "rung", config) for label, config in ladder]


def tiles(shape: Shape) -> list[Contender]:
    """Every valid tile shape, named B_r x B_c x warps."""
    base = Config(dtype=shape.dtype, d_head=shape.on_gpu().d_head)
    contenders = []
    for rows, keys, warps in itertools.product((64, 128), (32, 64, 128), (4, 8)):
        # A warp of 32 wide rows has no registers to keep Q in.
        q_tiles = 2 if rows // warps >= 32 and base.d_head >= 128 else 0
        with contextlib.suppress(ValueError):
            config = base.replace(B_r=rows, B_c=keys, n_warps=warps, Q_mma_load_K_tiles=q_tiles)
            contenders.append(Contender(f"{rows}x{keys}x{warps}", "tile", config))
    return contenders
