import os
from pathlib import Path

# For shard_map. Tests also run side by side, so none may take the GPU's memory for itself.
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=4"
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["TILEATTN_TUNING_TABLE"] = str(Path(__file__).with_name("no-tuning-table"))
os.environ.pop("TILEATTN_CONFIG", None)

import pytest

pytest.register_assert_rewrite("jax_cases")

import jax  # noqa: E402
from jax_cases import Place  # noqa: E402


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """Each platform, as the default one."""
    try:
        devices = jax.devices(request.param)
    except RuntimeError:
        pytest.skip("JAX has no NVIDIA GPU")
    with jax.default_device(devices[0]):
        yield Place(devices)
