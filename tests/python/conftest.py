import os
from pathlib import Path

# The references are small, and BLAS threads would fight parallel test processes for the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Whatever this machine has been tuned to must not choose the kernels under test.
os.environ["TILEATTN_TUNING_TABLE"] = str(Path(__file__).with_name("no-tuning-table"))
os.environ.pop("TILEATTN_CONFIG", None)

import pytest

pytest.register_assert_rewrite("backends", "caches", "reference")

import backends  # noqa: E402

import tileattn  # noqa: E402
from tileattn import _core  # noqa: E402

BACKENDS = {
    "cpu": backends.NumPyBackend,
    "cuda": lambda: backends.TorchBackend("cuda"),
    "torch-cpu": lambda: backends.TorchBackend("cpu"),
    "cupy": backends.CuPyBackend,
    "device-array": backends.DeviceArrayBackend,
    "emulated": backends.DeviceArrayBackend,
}


def emulated(name):
    return pytest.param(name, marks=pytest.mark.emulated)


def on_gpu(name):
    return pytest.param(name, marks=pytest.mark.gpu)


def pytest_addoption(parser):
    parser.addoption("--emulator", type=Path, help="run the emulated cases, on this library")
    parser.addoption(
        "--random-problems", type=int, default=100, help="the fewest to draw for each back end"
    )
    parser.addoption("--random-seed", type=int, default=0, help="of the random problems")


def pytest_configure(config):
    if library := config.getoption("emulator"):
        library = library.resolve(strict=True)
        os.environ["TILEATTN_DRIVER"] = os.environ["TILEATTN_NVRTC"] = str(library)
        os.environ["TILEATTN_CACHE_DIR"] = str(library.parent / "cache")


def pytest_collection_modifyitems(config, items):
    # A process has one driver, so the emulated cases and the others cannot share it.
    emulating = config.getoption("emulator") is not None
    wanted = {item: bool(item.get_closest_marker("emulated")) == emulating for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not wanted[item]])
    items[:] = [item for item in items if wanted[item]]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and _core.gpu_count() == 0:
        pytest.skip("no NVIDIA GPU")


def with_named_family(name):
    """Left to choose, the library could fall back to the other family unnoticed."""
    if name == "cpu":
        return BACKENDS[name]()
    place, _, family = name.partition("-")
    return BACKENDS[place]().of_family(family or backends.newest_family())


ON_HARDWARE = ["cpu", *map(on_gpu, ["cuda", "cuda-ampere"])]


@pytest.fixture(params=[*ON_HARDWARE, *map(emulated, ["emulated", "emulated-ampere"])])
def backend(request):
    """Each set of kernels."""
    return with_named_family(request.param)


@pytest.fixture(params=ON_HARDWARE)
def hardware(request):
    """The same without the emulator, for cases that need more kernels than it can afford."""
    return with_named_family(request.param)


@pytest.fixture(
    params=[
        "cpu",
        "torch-cpu",
        emulated("emulated"),
        *map(on_gpu, ["cuda", "cupy", "device-array"]),
    ]
)
def framework(request):
    """Each kind of array."""
    return BACKENDS[request.param]()


@pytest.fixture(params=[emulated("emulated"), on_gpu("device-array")])
def gpu(request):
    """Each place where the GPU kernels run."""
    return BACKENDS[request.param]()


@pytest.fixture
def cuda():
    """PyTorch on the GPU, seeded. The memory that the test cached is given back afterwards."""
    backend = backends.TorchBackend("cuda")
    backend.seed_generator(0)
    yield backend
    backend.torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", on_gpu("cuda")])
def place(request):
    """PyTorch on each device, seeded, with nothing compiled yet."""
    backend = backends.TorchBackend(request.param)
    backend.torch.compiler.reset()
    backend.seed_generator(0)
    return backend


@pytest.fixture
def launches(monkeypatch):
    """The options of each call of tileattn.torch that reached the kernels."""
    seen = []

    def spy(*tensors, **options):
        seen.append(options)
        return tileattn.attention(*tensors, **options)

    def direct_spy(*arguments):
        if (out := attend_directly(*arguments)) is not None:
            seen.append({})
        return out

    attend_directly = tileattn.torch._sdpa_direct.attend
    monkeypatch.setattr("tileattn.torch._sdpa_axes.attention", spy)
    monkeypatch.setattr("tileattn.torch._sdpa_direct.attend", direct_spy)
    return seen


@pytest.fixture(params=["newest", "ampere"])
def family(request):
    return backends.newest_family() if request.param == "newest" else request.param


@pytest.fixture(params=["fp16", "bf16", "fp32"])
def dtype(request, backend):
    if request.param not in backend.dtypes:
        pytest.skip("only the CPU takes fp32")
    return request.param


@pytest.fixture(params=[False, True], ids=["full", "causal"])
def causal(request):
    return request.param
