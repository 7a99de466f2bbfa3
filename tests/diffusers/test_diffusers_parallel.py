"""diffusers' context parallelism, in two processes that talk through gloo on loopback."""

import datetime
from unittest import mock

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig
from small_models import assert_agree, flux, step, wan

import tileattn.diffusers
from tileattn.diffusers import _attention

RANKS = 2


def compare(build, method):
    model, inputs = build()
    expected = step(model, inputs)
    model.set_attention_backend("tileattn")
    # diffusers counts on an accelerator for each rank.
    with (
        mock.patch.object(torch._C, "_get_accelerator", return_value=torch.device("cpu")),
        mock.patch.object(torch.accelerator, "device_count", return_value=1),
    ):
        model.enable_parallelism(config=ContextParallelConfig(**{f"{method}_degree": RANKS}))
    name = f"{method}_attention"
    with mock.patch.object(_attention, name, wraps=getattr(_attention, name)) as spy:
        out, gradients = step(model, inputs)
    assert spy.call_count == 2  # Wan's cross-attention needs no other rank
    dist.all_reduce(gradients)
    assert_agree((out, gradients), expected)


def run_rank(rank, store):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store.as_uri(), timeout, world_size=RANKS, rank=rank)
    tileattn.diffusers.register()
    for build in (flux, wan):
        for method in ("ring", "ulysses"):
            compare(build, method)
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks_match_one_with_the_native_back_end(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), RANKS)
