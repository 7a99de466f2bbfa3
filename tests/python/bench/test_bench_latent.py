"""The workloads of ``tileattn bench`` that have a latent cache or key_indices."""

from dataclasses import replace

import pytest

import tileattn
from tileattn._bench.contenders import DEFAULT
from tileattn._bench.harness import DeviceArrayHarness, NumPyHarness
from tileattn._bench.measure import measure
from tileattn._bench.suites import SUITES

pytestmark = pytest.mark.usefixtures("quick_timing")


def shrunk(workload):
    shape, features = workload.shape, workload.features
    shape = replace(shape, seq_q=min(shape.seq_q, 3), seq_k=90, batch=min(shape.batch, 2))
    return replace(workload, shape=shape, features=replace(features, top_k=features.top_k and 20))


@pytest.mark.parametrize("suite", ["latent", "top-k"])
def test_every_workload_passes_the_check_on_the_cpu(suite):
    for name, workload in SUITES[suite].items():
        [result] = measure(shrunk(workload), [DEFAULT], NumPyHarness())
        assert result.status == "ok", (name, result.note)


@pytest.mark.usefixtures("gpu")
def test_a_driver_is_enough():
    workload = shrunk(SUITES["top-k"]["decode-b32-h128"])
    [result] = measure(workload, [DEFAULT], DeviceArrayHarness())
    assert result.status == "ok", result.note


def test_the_check_notices_indices_that_are_ignored(monkeypatch):
    attention = tileattn.attention

    def dense(*inputs, key_indices, **options):
        return attention(*inputs, **options)

    monkeypatch.setattr(tileattn, "attention", dense)
    workload = shrunk(SUITES["top-k"]["k8192-h64-d512-top512"])
    assert measure(workload, [DEFAULT], NumPyHarness())[0].status == "wrong"


def test_a_latent_cache_counts_once():
    assert SUITES["latent"]["b16-q1-k4096-h16"].kv_bytes == 16 * 4096 * 576 * 2


@pytest.mark.parametrize("suite", ["latent", "top-k"])
def test_they_have_no_backward(bench, suite):
    assert "does not apply" in bench(f"--list --suite {suite} --backward", status=1).err
