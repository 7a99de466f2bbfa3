import programs
import pytest
from backends import random_inputs

import tileattn


@pytest.mark.usefixtures("gpu")
def test_later_calls_of_any_size_load_nothing(tmp_path):
    program = """
import os, shutil
from caches import check_paged, random_cache

def serve(lengths, queries):
    check_paged(gpu, random_cache(lengths, kv_heads=1, dim=32), queries)

folder = os.environ["TILEATTN_CACHE_DIR"]
assert tileattn.warm_up(lambda: serve([1], [1])) == len(os.listdir(folder))
shutil.rmtree(folder)
serve([900, 5, 300], [1, 1, 1])
serve([2000], [40])
serve([300, 700, 20], [300, 1, 4])
serve([1] * 600, [1] * 600)
assert not os.path.exists(folder), os.listdir(folder)
"""
    programs.run(program, TILEATTN_CACHE_DIR=tmp_path / "kernels")


def test_the_cpu_needs_no_kernels():
    outs = []
    assert tileattn.warm_up(lambda: outs.append(tileattn.attention(*random_inputs("fp32")))) == 0
    assert len(outs) == 1


def test_an_error_of_an_example_reaches_the_caller():
    q, k, v = random_inputs("fp32")
    with pytest.raises(ValueError, match="dim"):
        tileattn.warm_up(lambda: tileattn.attention(q, k[..., :8], v))


def test_a_result_in_place_of_a_function_is_refused():
    with pytest.raises(TypeError, match="must be a function"):
        tileattn.warm_up(tileattn.attention(*random_inputs("fp32")))
