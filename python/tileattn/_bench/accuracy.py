"""The errors of the output and of the gradients against float64, beside those of PyTorch."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tileattn import attention
from tileattn._bench.accuracy_cases import Case, model_cases, synthetic_cases
from tileattn._bench.records import Record, rounded
from tileattn._bench.report import Report
from tileattn._bench.torch_harness import DTYPES

RESULTS = ("out", "d_q", "d_k", "d_v")
_PEERS = {"cuda": "torch-fa2", "cpu": "torch-sdpa"}


def report_accuracy(
    report: Report, device: str, dtypes: list[str], model: str | None, options: dict[str, Any]
) -> None:
    of_model = model_cases(model) if model else []
    report.add([f"Relative RMS error against float64, and in brackets over {_PEERS[device]}'s"])
    for dtype in dtypes:
        report.add(["", _row(dtype, RESULTS)])
        for case in itertools.chain(synthetic_cases(DTYPES[dtype], device), of_model):
            q, k, v = (each.to(device, DTYPES[dtype]) for each in (case.q, case.k, case.v))
            pairs = errors(replace(case, q=q, k=k, v=v), options)
            records: list[Record] = [
                {
                    "case": case.name,
                    "dtype": dtype,
                    "result": result,
                    "error": rounded(own, 4),
                    "peer": _PEERS[device],
                    "peer_error": rounded(peer, 4),
                }
                for result, (own, peer) in pairs.items()
            ]
            report.add([_row(case.name, [_cell(*pair) for pair in pairs.values()])], records)


def errors(case: Case, options: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """tileattn's and the peer's, for each of RESULTS."""
    generator = torch.Generator(case.q.device).manual_seed(1)
    d_out = torch.randn(case.q.shape, generator=generator, device=case.q.device)
    # With huge values, gradients of this size still fit.
    d_out = (d_out / case.v.abs().mean(dtype=torch.float64).sqrt()).to(case.q.dtype)

    def results(attend: Callable[..., Any], dtype: torch.dtype) -> list[Tensor]:
        leaves = [each.to(dtype).detach().requires_grad_() for each in (case.q, case.k, case.v)]
        out = attend(*leaves, causal=case.causal)
        return [out.detach(), *torch.autograd.grad(out, leaves, d_out.to(dtype))]

    exact = results(functools.partial(_sdpa, SDPBackend.MATH), torch.float64)
    peer = results(functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION), case.q.dtype)
    own = results(functools.partial(attention, **options), case.q.dtype)
    own[0] = attention(case.q, case.k, case.v, causal=case.causal, **options)  # as in inference

    def error(result: Tensor, wanted: Tensor) -> float:
        return float((result.double() - wanted).norm() / wanted.norm())

    return {
        name: (error(own[index], exact[index]), error(peer[index], exact[index]))
        for index, name in enumerate(RESULTS)
    }


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> Tensor:
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    with sdpa_kernel(backend):
        out = scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2)


def _cell(own: float, peer: float) -> str:
    if not math.isfinite(own):
        return "overflow" if math.isfinite(peer) else "both overflow"
    return f"{own:.2e} ({own / peer:.2f})" if 0 < peer < math.inf else f"{own:.2e}"


def _row(title: str, cells: Iterable[str]) -> str:
    return title.ljust(26) + "".join(cell.rjust(18) for cell in cells)
