"""Ctrl-C stops a long CPU call. Each test has a process of its own, for its thread count."""

import programs
import pytest

HELPERS = """
import os, signal, threading, time
import numpy as np
from backends import NumPyBackend, call_of
from tileattn._ops.call import Results
from tileattn._ops.kernels import staged_backward
from tileattn._arrays import find_framework

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.alarm(120)  # turns a call that does not stop into a failure

def expect_to_stop(call):
    sent = []
    def press_ctrl_c():
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)
    threading.Timer(0.1, press_ctrl_c).start()
    try:
        call()
    except KeyboardInterrupt:
        assert time.monotonic() - sent[0] < 1
    else:
        raise AssertionError("the call ended by itself")

def ones(*shape):
    return np.broadcast_to(np.ones(shape[-1], np.float32), shape)

def of_at_least(seconds, make_call, tokens=1024):
    while True:
        call, start = make_call(tokens), time.monotonic()
        result = call()
        if time.monotonic() - start > seconds:
            return call, result
        tokens = int(tokens * 1.4)
"""


@pytest.mark.parametrize("threads", [1, 4])
def test_ctrl_c_stops_each_kind_of_call(threads):
    program = """
def backward(q, k, **options):
    lse = np.ones((1, q.shape[2], q.shape[1]), np.float32)
    results = Results(q, lse, np.ones(4 * lse.size, np.float32), q)
    call = call_of(q, k, k, **options)
    staged_backward(find_framework("q", q), call, results, True, True)

long, query, endless = ones(1, 2**18, 1, 32), ones(1, 1, 1, 256), ones(1, 2**30, 1, 256)
page = np.ones((1, 4096, 1, 256), np.float32)
paging = {"seqlens_k": np.int32([2**30]), "page_table": np.zeros((1, 2**18), np.int32)}
for call in [
    lambda: tileattn.attention(long, long, long),
    lambda: tileattn.attention(query, endless, endless),
    lambda: tileattn.attention_paged(query, page, page, **paging),
    lambda: backward(long, long),
    lambda: backward(long, long, causal=True),
]:
    expect_to_stop(call)
    NumPyBackend().check_backward(*random_inputs("fp32", seq_q=300, seq_k=300), causal=True)
"""
    programs.run(HELPERS + program, TILEATTN_NUM_THREADS=threads)


def test_ctrl_c_stops_calls_on_torch_tensors():
    pytest.importorskip("torch")
    program = """
import torch
long = torch.ones(32).expand(1, 2**18, 1, 32)
for _ in range(2):  # the second goes the short way
    expect_to_stop(lambda: tileattn.attention(long, long, long))

def make_forward(tokens):
    x = torch.zeros(1, tokens, 1, 64, requires_grad=True)
    return lambda: tileattn.attention(x, x, x)
_, out = of_at_least(0.5, make_forward)
torch.ones(1, requires_grad=True).backward(torch.ones(1))  # its first use imports much
expect_to_stop(lambda: out.backward(torch.ones_like(out)))
"""
    programs.run(HELPERS + program, TILEATTN_NUM_THREADS=2)


def test_a_handler_that_does_not_raise_lets_the_call_go_on():
    program = """
def make_call(tokens):
    inputs = random_inputs("fp32", batch=1, seq_q=tokens, seq_k=tokens)
    return lambda out=None: tileattn.attention(*inputs, out=out)
call, expected = of_at_least(0.8, make_call)

out = np.full_like(expected, np.nan)
amid_the_call = []
def handler(*_):
    amid_the_call.append(0 < np.isnan(out).sum() < out.size)
    NumPyBackend().check(*random_inputs("fp32", seq_q=300, seq_k=300))  # within the other call
signal.signal(signal.SIGUSR1, handler)
threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
call(out=out)
assert amid_the_call == [True]
assert np.array_equal(out, expected)
"""
    programs.run(HELPERS + program, TILEATTN_NUM_THREADS=2)
