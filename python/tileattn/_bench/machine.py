"""What is installed, and what the results were measured on."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import platform
import re
from pathlib import Path

from tileattn import __version__, _core
from tileattn._bench.harness import DeviceArrayHarness, Harness, NumPyHarness

_GPU_PACKAGES = ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12", "flash-attn", "flash-attn-3")


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def torch_runs_on(device: str) -> bool:
    if not is_installed("torch"):
        return False
    import torch

    return device == "cpu" or torch.cuda.is_available()


def harness_for(device: str) -> Harness:
    if not torch_runs_on(device):
        return DeviceArrayHarness() if device == "cuda" else NumPyHarness()
    from tileattn._bench.torch_harness import TorchGraphHarness, TorchHarness

    return TorchGraphHarness() if device == "cuda" else TorchHarness()


def device_name(device: str) -> str:
    if device == "cuda":
        return _core.Gpu.present(0).name
    return f"{_cpu_name()} ({_core.cpu_instruction_set()}, threads: {_core.cpu_thread_count()})"


def versions(device: str) -> str:
    found = [f"tileattn {__version__}"]
    if torch_runs_on(device):
        import torch

        if device == "cpu":
            found.append(f"torch {torch.__version__} (threads: {torch.get_num_threads()})")
        else:
            found.append(f"torch {torch.__version__}")
            found.append(f"cuDNN {torch.backends.cudnn.version()}")  # type: ignore[no-untyped-call]
    if device == "cuda":
        for package in _GPU_PACKAGES:
            installed = importlib.metadata.distributions(name=package)
            found += {f"{package} {each.version}" for each in installed}
    return ", ".join(found)


def _cpu_name() -> str:
    listing = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", listing.read_text() if listing.exists() else "")
    return name[1].strip() if name else f"{platform.machine()} CPU"
