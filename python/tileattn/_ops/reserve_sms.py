"""Leaves SMs to other kernels."""

import contextlib
from collections.abc import Iterator
from typing import SupportsIndex

from tileattn import _core
from tileattn._arguments import as_int


@contextlib.contextmanager
def reserve_sms(count: SupportsIndex) -> Iterator[None]:
    """Makes GPU calls leave ``count`` SMs to other kernels, such as NCCL's.

    It holds for all threads, and so for a backward pass that runs inside the block. Of several
    blocks, the largest count holds. A call always keeps two SMs, and the CPU is not affected.
    """
    reservation = _core.ReservedSms(as_int("count", count))
    try:
        yield
    finally:
        del reservation
