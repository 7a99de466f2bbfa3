"""Results as CSV or JSON: one flat record each, which says on its own what it was measured on."""

from __future__ import annotations

import csv
import dataclasses
import io
import json
import math

from tileattn._bench.measure import Result
from tileattn._bench.ncu import METRICS

Record = dict[str, object]


def rounded(value: float | None, digits: int = 5) -> float | None:
    """JSON has no NaN, so that becomes nothing."""
    return float(f"{value:.{digits}g}") if value is not None and math.isfinite(value) else None


def record_of(result: Result, *, profiled: bool) -> Record:
    return {
        "workload": result.workload.name,
        **dataclasses.asdict(result.workload.shape),
        "features": str(result.workload.features),
        "contender": result.contender.name,
        "role": result.contender.role,
        "status": result.status,
        "microseconds": rounded(result.seconds and result.seconds * 1e6),
        "tflops": rounded(result.tflops),
        "kv_tb_per_s": rounded(result.kv_tb_per_s),
        "error": rounded(result.error, 2),
        **{name: result.counters.get(name) for name in METRICS if profiled},
        "config": result.config,
        "note": result.note,
    }


def as_json(records: list[Record]) -> str:
    return json.dumps(records, indent=1) + "\n"


def as_csv(records: list[Record]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()
