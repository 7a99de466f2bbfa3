"""Whatever state the cache is in, a call ends in the right result."""

from concurrent.futures import ThreadPoolExecutor

import programs
import pytest
from backends import random_inputs

from tileattn import Config

pytestmark = pytest.mark.usefixtures("gpu")

ONE_CALL = "gpu.check(*random_inputs('fp16', dim=32))"


def test_eight_processes_fill_one_cache(tmp_path):
    processes = [programs.start(ONE_CALL, TILEATTN_CACHE_DIR=tmp_path) for _ in range(8)]
    for process in processes:
        programs.finish(process)
    assert len(list(tmp_path.iterdir())) == 1
    programs.run(ONE_CALL, TILEATTN_CACHE_DIR=tmp_path, TILEATTN_NVRTC="/no/compiler")


def test_a_damaged_entry_is_replaced(tmp_path):
    programs.run(ONE_CALL, TILEATTN_CACHE_DIR=tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-2000] + bytes(2000))
    programs.run(ONE_CALL, TILEATTN_CACHE_DIR=tmp_path)
    programs.run(ONE_CALL, TILEATTN_CACHE_DIR=tmp_path, TILEATTN_NVRTC="/no/compiler")


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    programs.run(ONE_CALL, TILEATTN_CACHE_DIR=tmp_path / "file/cache")


def test_many_threads_make_their_first_calls_at_once(gpu):
    def check(seed):
        config = Config(d_head=32, B_c=32, V_mma_load_K_tiles=[0, 4][seed % 2])
        gpu.check(*random_inputs("fp16", dim=32, seed=seed), config=config)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(16)))


def test_all_lengths_share_four_tiled_kernels_and_those_for_few_tokens(tmp_path):
    program = """
lengths = [1, 64, 65, 333, 1025]
for n, seq_q in enumerate(lengths):
    for seq_k in [*lengths, 2100]:
        inputs = random_inputs("fp16", batch=n % 2 + 1, seq_q=seq_q, seq_k=seq_k, heads=1, dim=32)
        tileattn.attention(*map(gpu.place, inputs))
"""
    programs.run(program, TILEATTN_CACHE_DIR=tmp_path)
    short = len(list(tmp_path.glob("*_short_forward_*")))
    tiled = len(list(tmp_path.glob("*_forward_*"))) - short
    assert short == 2, "for 1 key and for 64"
    assert 1 <= tiled <= 4, "plain and folded, with two warpgroups and with three"
    of_split_tiles = len(list(tmp_path.glob("*_hopper_combine_*")))
    assert of_split_tiles <= 1
    decode = len(list(tmp_path.glob("*_decode_*")))
    assert 1 <= decode <= 2, "for 1 query and for 64"
    assert len(list(tmp_path.iterdir())) == tiled + short + of_split_tiles + decode + 1
