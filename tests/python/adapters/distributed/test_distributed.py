"""tileattn.distributed in real processes, which talk through gloo on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

WORKER = Path(__file__).with_name("distributed_worker.py")
TIMEOUT_SECONDS = 240


def torchrun(ranks, *program):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}", *program,
    ]  # fmt: skip
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.terminate()  # unlike a kill, this lets torchrun end its workers
            pytest.fail(f"the ranks hang:\n{process.communicate(timeout=60)[0]}")
    assert process.returncode == 0, output
    return output


def run_checks(ranks, *checks):
    """Starting the processes takes longer than the checks, so one launch runs many."""
    output = torchrun(ranks, WORKER, *checks)
    assert all(f"passed {check}\n" in output for check in checks), output


def test_two_ranks():
    run_checks(
        2, "refusals", "staging", "cases", "documents", "documents_stay_apart",
        "gpu_cases_on_the_cpu", "autograd", "compile",
    )  # fmt: skip


def test_four_ranks():
    run_checks(
        4, "sharding", "cases", "documents", "documents_stay_apart", "subgroups", "rounding",
        "overlap", "reserved_sms", "example",
    )  # fmt: skip


@pytest.mark.gpu
def test_two_ranks_that_share_a_gpu():
    run_checks(2, "gpu")


def test_a_process_group_is_needed():
    from tileattn.distributed import ring_attention

    with pytest.raises(ValueError, match="init_process_group"):
        ring_attention(*torch.ones(3, 1, 2, 1, 8))
