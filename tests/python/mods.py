"""Mask and score functions for cases: on a back end they are traced, and in a reference run."""

import numpy as np

import tileattn


class Mod:
    """A function that NumPy can run, whose last parameters are the arrays that it captures."""

    def __init__(self, function, *arrays):
        self.function, self.arrays = function, arrays

    def __call__(self, *arguments):
        return self.function(*arguments, *self.arrays)

    def placed(self, backend):
        return Mod(self.function, *(tileattn.captured(backend.place(x)) for x in self.arrays))


def index_grid(q, k, q_offset=None, first_sequence=0):
    """(b, h, p, j), which broadcast to the scores of a dense call."""
    (batch, seq_q, heads, _), seq_k = q.shape, k.shape[1]
    b, h, i, j = np.ix_(range(batch), range(heads), range(seq_q), range(seq_k))
    offsets = np.reshape(seq_k - seq_q if q_offset is None else q_offset, (-1, 1, 1, 1))
    return b + first_sequence, h, i + offsets, j
