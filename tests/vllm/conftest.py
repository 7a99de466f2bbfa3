"""The real engine, in the test's process. On the CPU, Triton's interpreter runs its own kernels."""

import os

import pytest


def pytest_addoption(parser):
    parser.addoption("--on-gpu", action="store_true", help="run the GPU cases, and no others")


def pytest_configure(config):
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_NO_USAGE_STATS="1",
        HF_HUB_OFFLINE="1",
        VLLM_LOGGING_LEVEL="ERROR",
    )
    if not config.getoption("on_gpu"):
        os.environ.update(
            CUDA_VISIBLE_DEVICES="",
            TRITON_INTERPRET="1",
            TORCH_COMPILE_DISABLE="1",
            OMP_NUM_THREADS="1",  # each engine runs in a fork, which threads would not survive
        )


def pytest_runtest_setup(item):
    if bool(item.get_closest_marker("gpu")) != item.config.getoption("on_gpu"):
        pytest.skip("--on-gpu chooses between the cases for a GPU and those for the CPU")
