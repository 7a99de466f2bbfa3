"""Transfers between the ranks of a process group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tileattn._arguments import wrong_type


class Transfer(NamedTuple):
    """Tensors on their way."""

    requests: Sequence[Any]
    sent: Sequence[Tensor]  # held, so that their memory is not reused while it is being read
    received: Sequence[Tensor]
    device: torch.device

    def wait(self) -> list[Tensor]:
        """Over NCCL it is the current stream that waits, not the host."""
        for request in self.requests:
            request.wait()
        return [tensor.to(self.device) for tensor in self.received]


class Group:
    """Every rank must start the same transfers in the same order."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError(
                "there is no process group; start the program with torchrun and call "
                "torch.distributed.init_process_group() first"
            )
        handle: Any = dist.group.WORLD if group is None else group
        if handle is dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"group lacks rank {dist.get_rank()}, but only its members may call")
        if not isinstance(handle, dist.ProcessGroup):
            accepted = "a ProcessGroup or None; a DeviceMesh gives one through get_group()"
            raise wrong_type("group", group, accepted)
        self._handle = handle
        self.rank: int = dist.get_rank(handle)
        self.size: int = dist.get_world_size(handle)

    def check_carries(self, name: str, tensor: Tensor) -> None:
        if self._wire(tensor.device).type not in (backends := self._backends()):
            raise ValueError(
                f"{name} is on {tensor.device}, but the group has back ends only for "
                f"{' and '.join(backends)}"
            )

    def sends_with_sms(self, tensor: Tensor) -> bool:
        """Whether its transfers are kernels on the GPU, as NCCL's are."""
        return self._wire(tensor.device).type == "cuda"

    def shift(self, tensors: Sequence[Tensor], distance: int) -> Transfer:
        """Sends to the rank that is `distance` ahead, and receives from the one as far behind."""
        ahead, behind = (
            dist.get_global_rank(self._handle, (self.rank + step) % self.size)
            for step in (distance, -distance)
        )
        sent = [self._outgoing(tensor) for tensor in tensors]
        received = [torch.empty_like(tensor) for tensor in sent]
        # As one batch, or NCCL would queue each rank's receives behind sends that wait for them.
        requests = dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, tensor, ahead, self._handle) for tensor in sent]
            + [dist.P2POp(dist.irecv, tensor, behind, self._handle) for tensor in received]
        )
        return Transfer(requests, sent, received, tensors[0].device)

    def all_to_all(self, tensor: Tensor) -> Transfer:
        """The first axis counts the receivers before, and the senders after."""
        sent = self._outgoing(tensor)
        received = torch.empty_like(sent)
        request = dist.all_to_all_single(received, sent, group=self._handle, async_op=True)
        return Transfer([request], [sent], [received], tensor.device)

    def all_gather(self, tensor: Tensor) -> Transfer:
        sent = self._outgoing(tensor)
        received = [torch.empty_like(sent) for _ in range(self.size)]
        request = dist.all_gather(received, sent, group=self._handle, async_op=True)
        return Transfer([request], [sent], received, tensor.device)

    def _outgoing(self, tensor: Tensor) -> Tensor:
        return tensor.detach().contiguous().to(self._wire(tensor.device))

    def _wire(self, device: torch.device) -> torch.device:
        """Where a tensor must lie to be sent: gloo sends only from the host."""
        is_staged = device.type == "cuda" and self._backends().get("cuda", "gloo") == "gloo"
        return torch.device("cpu") if is_staged else device

    def _backends(self) -> dict[str, str]:
        """By device type."""
        return dict(pair.split(":") for pair in dist.get_backend_config(self._handle).split(","))
