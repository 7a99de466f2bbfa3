"""The blocks that the ranks of a ring compute."""

import itertools

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from tileattn.distributed._documents import Documents, packing_of  # noqa: E402
from tileattn.distributed._layout import Layout  # noqa: E402
from tileattn.distributed._schedule import Reach, steps_of  # noqa: E402

TOKENS = 6
SIDES = [None, 0, 1, 3, 7, 100]
CAUSAL = Reach(None, 0)


def positions_of(rank, layout):
    chunks = np.arange(TOKENS * layout.ranks).reshape(layout.chunk_count, -1)
    return chunks[list(layout.chunks_of(rank))].ravel()


def is_within(reach, ahead):
    left, right = (np.inf if side is None else side for side in reach)
    return (-left <= ahead) & (ahead <= right)


def distances_ahead(block):
    """Of each key from each row, as the kernel is told."""
    rows, keys = (np.arange(span.stop - span.start) for span in (block.rows, block.keys))
    return keys - (rows[:, None] + block.q_offset)


def kept_by(block, reach):
    return is_within(reach if block.is_masked else Reach(None, None), distances_ahead(block))


@pytest.mark.parametrize("name", ["zigzag", "contiguous"])
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_each_visible_score_is_computed_once_and_no_hidden_row_or_key_is(name, ranks):
    layout, everyone = Layout.named(name, ranks), np.arange(TOKENS * ranks)
    ahead = everyone - everyone[:, None]
    for left, right, has_alibi in itertools.product(SIDES, SIDES, [False, True]):
        reach, counts = Reach(left, right), np.zeros_like(ahead)
        schedules = [steps_of(rank, layout, TOKENS, reach, has_alibi) for rank in range(ranks)]
        assert len({tuple(step.distance for step in steps) for steps in schedules}) == 1
        for rank, steps in enumerate(schedules):
            for distance, blocks in steps:
                rows, keys = (positions_of(r % ranks, layout) for r in (rank, rank - distance))
                for block in blocks:
                    scores, kept = np.ix_(rows[block.rows], keys[block.keys]), kept_by(block, reach)
                    counts[scores] += kept
                    assert kept.any(axis=0).all()
                    assert kept.any(axis=1).all()
                    if has_alibi:
                        np.testing.assert_array_equal(distances_ahead(block), ahead[scores])
        np.testing.assert_array_equal(counts, is_within(reach, ahead))


@pytest.mark.parametrize("has_alibi", [False, True])
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_zigzag_gives_all_ranks_the_same_causal_work_in_every_step(ranks, has_alibi):
    def work(rank):
        steps = steps_of(rank, Layout.named("zigzag", ranks), TOKENS, CAUSAL, has_alibi)
        return [sum(kept_by(block, CAUSAL).sum() for block in step.blocks) for step in steps]

    expected = [TOKENS * (TOKENS + 1) // 2] + (ranks - 1) * [TOKENS**2 // 2]
    assert [work(rank) for rank in range(ranks)] == ranks * [expected]


@pytest.mark.parametrize(("name", "distances"), [("zigzag", [0, 1, 7]), ("contiguous", [0, 1])])
def test_a_short_window_visits_only_neighbours(name, distances):
    steps = steps_of(3, Layout.named(name, 8), TOKENS, Reach(2, 0), False)
    assert [step.distance for step in steps] == distances


def packed_blocks(documents, layout, reach, has_alibi):
    """Each with its packing, and the positions of its rows and keys."""
    shards = documents.of_shards(layout, TOKENS)
    for rank in range(layout.ranks):
        for distance, blocks in steps_of(rank, layout, TOKENS, reach, has_alibi):
            owner = (rank - distance) % layout.ranks
            rows, keys = positions_of(rank, layout), positions_of(owner, layout)
            for block in blocks:
                packing = packing_of(block, shards[rank], shards[owner])
                yield block, packing, rows[block.rows], keys[block.keys]


@pytest.mark.parametrize("name", ["zigzag", "contiguous"])
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_kernels_get_each_visible_score_once_and_none_between_documents(name, ranks):
    layout, everyone = Layout.named(name, ranks), np.arange(TOKENS * ranks)
    ahead, random = everyone - everyone[:, None], np.random.default_rng(ranks)
    for reach, has_alibi in itertools.product([Reach(None, None), CAUSAL, Reach(7, 1)], [0, 1]):
        offsets = np.sort(random.integers(0, len(everyone) + 1, 5))
        is_together, counts = np.zeros_like(ahead), np.zeros_like(ahead)
        for start, end in itertools.pairwise(offsets):
            is_together[start:end, start:end] = 1
        documents = Documents(torch.tensor(offsets), None)
        for block, packing, rows, keys in packed_blocks(documents, layout, reach, has_alibi):
            row_runs, key_runs = (itertools.pairwise(x.tolist()) for x in packing[:2])
            q_offsets = [0] * 4 if packing.q_offset is None else packing.q_offset.tolist()
            for row_run, key_run, q_offset in zip(row_runs, key_runs, q_offsets, strict=True):
                run = block._replace(rows=slice(*row_run), keys=slice(*key_run), q_offset=q_offset)
                scores = np.ix_(rows[run.rows], keys[run.keys])
                assert is_together[scores].all()
                counts[scores] += kept_by(run, reach)
        np.testing.assert_array_equal(counts, is_within(reach, ahead) * is_together)


def test_the_host_never_reads_the_offsets():
    """A meta tensor has no entries, so reading one, or a shape that depends on one, would raise."""
    documents = Documents(torch.empty(5, dtype=torch.int32, device="meta"), 4)
    blocks = packed_blocks(documents, Layout.named("zigzag", 2), CAUSAL, False)
    assert [packing.cu_seqlens_k.is_meta for _, packing, *_ in blocks] == 4 * [True]
