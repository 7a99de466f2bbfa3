"""The real engine, in this process, on the CPU. Triton's interpreter runs vLLM's own kernels."""

import os

os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    TRITON_INTERPRET="1",
    TORCH_COMPILE_DISABLE="1",
    OMP_NUM_THREADS="1",  # each engine runs in a fork, which a pool of threads would not survive
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_OFFLINE="1",
    VLLM_LOGGING_LEVEL="ERROR",
)
