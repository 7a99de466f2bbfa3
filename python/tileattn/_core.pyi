import enum
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, Literal, TypedDict, final

from typing_extensions import Unpack

version: str

class _ConfigFields(TypedDict, total=False):
    dtype: object
    d_head: int
    B_r: int
    B_c: int
    n_warps: int
    async_copy: bool
    eager_load_blocks: bool
    swizzled: bool
    Q_mma_load_K_tiles: int
    K_mma_load_K_tiles: int
    V_mma_load_K_tiles: int
    mma_double_buffer_loads: bool
    optimized_softmax: bool
    stages: int
    q_in_registers: bool
    pingpong: bool
    overlap: bool
    cluster: int
    persistent: bool

@final
class Config:
    """The settings of one GPU kernel: immutable and always valid."""

    def __init__(self, *, family: str = "ampere", **fields: Unpack[_ConfigFields]) -> None: ...
    @staticmethod
    def parse(text: str) -> Config:
        """Reads the short form, a kernel's name, a C++ literal or a repr."""

    def replace(self, **fields: Unpack[_ConfigFields]) -> Config:
        """Returns a copy with the given fields changed."""

    def to_cpp(self) -> str:
        """Returns a C++ expression with this value."""

    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...
    @property
    def _short_form(self) -> str: ...
    @property
    def family(self) -> str: ...
    @property
    def dtype(self) -> Literal["fp16", "bf16", "e4m3"]: ...
    @property
    def d_head(self) -> int: ...
    @property
    def B_r(self) -> int: ...
    @property
    def B_c(self) -> int: ...
    @property
    def n_warps(self) -> int: ...
    @property
    def async_copy(self) -> bool: ...
    @property
    def eager_load_blocks(self) -> bool: ...
    @property
    def swizzled(self) -> bool: ...
    @property
    def Q_mma_load_K_tiles(self) -> int: ...
    @property
    def K_mma_load_K_tiles(self) -> int: ...
    @property
    def V_mma_load_K_tiles(self) -> int: ...
    @property
    def mma_double_buffer_loads(self) -> bool: ...
    @property
    def optimized_softmax(self) -> bool: ...
    @property
    def stages(self) -> int: ...
    @property
    def q_in_registers(self) -> bool: ...
    @property
    def pingpong(self) -> bool: ...
    @property
    def overlap(self) -> bool: ...
    @property
    def cluster(self) -> int: ...
    @property
    def persistent(self) -> bool: ...

class DType(enum.Enum):
    fp16 = 0
    bf16 = 1
    fp32 = 2
    int32 = 3
    int64 = 4
    bool = 5
    e4m3 = 6
    @property
    def framework_name(self) -> str: ...

class Space(enum.Enum):
    classic = 0
    full = 1
    ladder = 2
    hopper = 3

def configs(space: Space, dtype: DType | None, d_head: int, /) -> list[Config]: ...
def ladder_labels() -> list[str]: ...
def field_names() -> list[str]: ...
def field_value(field: str, value: object, /) -> Any: ...

class View:
    def __init__(
        self,
        name: str,
        address: int,
        dtype: DType,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        gpu: int | None,
    ) -> None: ...
    @property
    def addressable(self) -> bool: ...
    @property
    def aligned(self) -> bool: ...
    @property
    def on_gpu(self) -> bool: ...
    @property
    def runs_backwards(self) -> bool: ...

class Option:
    name: Final[str]
    kind: Final[str]
    calls: Final[int]
    elements: Final[str]
    has_gradient: Final[bool]

OPTIONS: Final[list[Option]]
CALL_FIELDS: Final[list[str]]
CALL_KINDS: Final[tuple[int, int, int]]
BLOCK_SIZE: Final[tuple[int, int]]

class Signature:
    def __init__(self, names: list[str], /) -> None: ...
    def attend_outside_modes(self, exchange: Exchange, values: tuple[Any, ...], /) -> Any: ...

class Requirements:
    scale: Final[float]
    workspace_floats: Final[int]
    saved_floats: Final[int]
    needs_forward_strides: Final[bool]
    captured: Final[list[int]]

class Exchange:
    def __init__(
        self,
        capsule: object,
        torch: object,
        new_on_gpu: Callable[..., Any] | None,
        current_gpu: Callable[[], int] | None,
    ) -> None: ...
    @staticmethod
    def understands(capsule: object) -> bool: ...
    def with_heads_first(self) -> Exchange: ...
    def is_in_a_mode(self) -> bool: ...
    def fit_their_storage(self, arguments: dict[str, object], /) -> bool: ...

class Shape:
    def __init__(
        self,
        dtype: object,
        batch: int,
        seq_q: int,
        seq_k: int,
        heads: int,
        kv_heads: int,
        dim: int,
        causal: bool,
        /,
    ) -> None: ...
    @property
    def flops(self) -> float: ...
    @property
    def d_head(self) -> int: ...

class Graph:
    def __init__(self, gpu: int, queue_work: Callable[[int], object], /) -> None: ...
    def seconds(self, replays: int, /) -> float: ...

class Outcome(enum.Enum):
    timed = 0
    cannot_run = 1
    spills = 2
    wrong = 3

def tune(
    shape: Shape,
    candidates: list[Config],
    device: int,
    save: bool,
    progress: Callable[[str, int, int], object],
    /,
) -> list[tuple[Config, float | None, str, Outcome]]: ...
def tuning_table_path() -> bytes | None: ...
def tuning_table_contents(path: bytes, /) -> tuple[int, list[str]]: ...
def visible_pairs(seq_q: int, seq_k: int, left: int | None, right: int | None, /) -> float: ...
def median_seconds(contenders: list[Callable[[int], float]], /) -> list[float]: ...
def requirements_of(call: tuple[Any, ...], saves: bool, /) -> Requirements: ...
def attention(
    call: tuple[Any, ...],
    saved: View | None,
    out: View,
    lse: View | None,
    max_scores: View | None,
    workspace: View | None,
    stream: int,
) -> None: ...
def attention_of_tensors(exchange: Exchange, call: tuple[Any, ...], saves: bool, /) -> Any: ...
def classify_blocks(
    exchange: Exchange | None,
    mask_mod: tuple[Any, ...],
    keep: object,
    full: object,
    seq_q: int,
    seq_k: int,
    q_offset: int,
    stream: int,
) -> bool: ...
def append_kv(append: tuple[Any, ...], stream: int, /) -> None: ...
def append_outside_modes(exchange: Exchange, append: tuple[Any, ...], /) -> bool | None: ...
def apply_rope(
    x: View, cos: View, sin: View, positions: View, interleaved: bool, out: View, stream: int, /
) -> None: ...
def backward_workspace_floats(
    call: tuple[Any, ...], results: tuple[Any, ...], gradients: tuple[Any, ...], /
) -> int: ...
def backward(
    call: tuple[Any, ...],
    results: tuple[Any, ...],
    gradients: tuple[Any, ...],
    workspace: View | None,
    stream: int,
) -> None: ...
def backward_of_tensors(
    exchange: Exchange,
    call: tuple[Any, ...],
    results: tuple[Any, ...],
    wants_d_bias: bool,
    wants_d_sinks: bool,
    /,
) -> tuple[Any, ...] | None: ...
def merge_workspace_floats(outs: list[View], lses: list[View], /) -> int: ...
def merge(
    outs: list[View], lses: list[View], out: View, lse: View, workspace: View | None, stream: int
) -> None: ...
def cpu_instruction_set() -> str: ...
def cpu_thread_count() -> int: ...
def gpu_count() -> int: ...
def add_nvrtc_search_folder(site_packages: bytes, /) -> None: ...
def describe_driver() -> str: ...
def describe_compiler(architecture: str, /) -> str: ...
def cache_usage() -> tuple[str, int, int, str]: ...
def synchronize(gpu: int, /) -> None: ...

class Gpu:
    name: Final[str]
    architecture: Final[str]
    sm_count: Final[int]
    shared_bytes_per_cta: Final[int]
    l2_bytes: Final[int]
    widest_head: Final[int]
    @staticmethod
    def present(index: int, /) -> Gpu: ...
    @staticmethod
    def known(name: str, /) -> Gpu: ...

class Cost:
    threads: Final[int]
    shared_bytes: Final[int]
    ctas: Final[int]
    steps: Final[float]
    gemm_flops: Final[float]
    softmax_flops: Final[float]
    bytes_moved: Final[float]
    arithmetic_intensity: Final[float]

class Resources:
    registers: Final[int]
    spill_store_bytes: Final[int]
    spill_load_bytes: Final[int]
    stack_bytes: Final[int]
    static_shared_bytes: Final[int]
    notes: Final[list[str]]

class Occupancy:
    by_registers: Final[int]
    by_shared_memory: Final[int]
    by_threads: Final[int]
    by_blocks: Final[int]
    ctas_per_sm: Final[int]

class Inspection:
    cost: Final[Cost]
    resources: Final[Resources]
    occupancy: Final[Occupancy]
    compiler: Final[str]
    cubin: Final[bytes]
    def ptx(self, architecture: str, /) -> str: ...

def inspect(config: Config, shape: Shape, gpu: Gpu, /) -> Inspection: ...

class KernelPlan:
    kernels: Final[list[str]]
    config: Final[Config | None]
    origin: Final[str]

def plan_for(
    shape: Shape,
    gpu: Gpu,
    config: Config | str | None = None,
    features: str = "",
    backward: bool = False,
) -> KernelPlan: ...
def logged_plans(function: Callable[[], object], /) -> list[KernelPlan]: ...
def warm_up(examples: Callable[[], object], /) -> int: ...
def precompile(
    architectures: list[str],
    folder: str | None,
    dtype: DType | None,
    head_dims: list[int],
    causal: bool | None,
    configs: list[Config],
    features: list[str],
    backward: bool,
    progress: Callable[[int, int], object],
    /,
) -> tuple[Path, int, int]: ...

class ReservedSms:
    def __init__(self, count: int, /) -> None: ...

class DeviceBuffer:
    def __init__(self, gpu: int, size: int, /) -> None: ...
    @property
    def address(self) -> int: ...
    def upload(self, source: bytes, /) -> None: ...
    def download(self) -> bytearray: ...

def xla_handlers(on_gpu: bool, /) -> tuple[object, object]:
    """The capsules of the forward's handler and the backward's."""

def xla_saved_words(dtype: DType, dim_v: int, /) -> tuple[int, int]:
    """How many int32 a row has in the residuals, and in the row sums."""
