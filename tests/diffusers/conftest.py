import os

import pytest

from tileattn import _core

os.environ["HF_HUB_OFFLINE"] = "1"  # all models are random


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and _core.gpu_count() == 0:
        pytest.skip("no NVIDIA GPU")
