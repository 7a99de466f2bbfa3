"""Who takes part in a comparison."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

import tileattn
from tileattn import Config, _core
from tileattn._bench.arguments import Arguments
from tileattn._bench.peers import PEERS
from tileattn._bench.rigs import Attend
from tileattn._bench.workloads import Workload
from tileattn._ops.shape import Shape

Role = Literal["tileattn", "rung", "tile", "peer"]

# Other features and wider heads may get another config than the plain shape does.
_FEATURES_OF_THE_PLAIN_CONFIG = {"sinks", "key_range"}
_WIDEST_OF_THE_PLAIN_CONFIG = 256


@dataclass(frozen=True)
class Contender:
    name: str
    role: Role
    config: Config | str | None = None
    batch_invariant: bool = False

    @property
    def reads_pages(self) -> bool:
        return self.role != "peer" or PEERS[self.name].reads_pages

    def bind(self, workload: Workload, arguments: Arguments) -> Attend:
        if self.role == "peer":
            return PEERS[self.name].bind(workload, arguments)
        if workload.features.page_size:
            options = arguments | {"batch_invariant": self.batch_invariant}
            return functools.partial(tileattn.attention_paged, **options, config=self.config)
        function = tileattn.attention_varlen if workload.features.packed else tileattn.attention
        return functools.partial(function, **arguments, config=self.config)


DEFAULT = Contender("tileattn", "tileattn")
BATCH_INVARIANT = Contender("batch-invariant", "tileattn", batch_invariant=True)


def selected_config(workload: Workload, choice: Config | str | None = None) -> Config | None:
    """The kernel that a call on the GPU runs, if the workload's shape is enough to tell."""
    if isinstance(choice, Config) and not workload.features.page_size:  # a decode ignores it
        return choice
    shape, features = workload.shape, workload.features
    if (
        set(features.names) - _FEATURES_OF_THE_PLAIN_CONFIG
        or shape.dim > _WIDEST_OF_THE_PLAIN_CONFIG
    ):
        return None
    return _core.plan_for(shape.on_gpu(), _core.Gpu.present(0), choice).config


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
