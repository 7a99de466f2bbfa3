"""A q for calls that are recorded in a graph, which needs their workspace after they return."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tileattn._arrays import FRAMEWORK_BY_TYPE
from tileattn._arrays.device_array import DeviceArray
from tileattn._arrays.device_arrays import DeviceArrays


@dataclass(frozen=True)
class RecordedArray(DeviceArray):
    allocations: list[DeviceArray] = field(default_factory=list)  # what calls on it have made

    @staticmethod
    def of(array: DeviceArray, stream: int, allocations: list[DeviceArray]) -> RecordedArray:
        return RecordedArray(**vars(replace(array, stream=stream)), allocations=allocations)


class _KeepsAllocations(DeviceArrays):
    def empty(
        self, like: DeviceArray, shape: tuple[int, ...], *, fp32: bool = False
    ) -> DeviceArray:
        assert isinstance(like, RecordedArray)
        like.allocations.append(super().empty(like, shape, fp32=fp32))
        return like.allocations[-1]


FRAMEWORK_BY_TYPE[RecordedArray] = _KeepsAllocations()
