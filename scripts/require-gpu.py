"""Fails, saying why, unless the NVIDIA driver sees a GPU: GPU tests would merely skip."""

import ctypes
import os
import sys

try:
    driver = ctypes.CDLL(os.environ.get("TILEATTN_DRIVER") or "libcuda.so.1")
except OSError as error:
    problem = f"the driver could not be loaded ({error})"
else:
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if count.value > 0:
        sys.exit()
    problem = f"the driver sees none (CUDA status {status})"

sys.exit(f"This needs an NVIDIA GPU, but {problem}. `make test-emulated` needs no GPU.")
