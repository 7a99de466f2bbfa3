"""Results as CSV or JSON, written and read: one flat record each."""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import io
import json
import math
from pathlib import Path
from typing import get_args

from tileattn._bench.child import NCU_METRICS
from tileattn._bench.contenders import Role
from tileattn._bench.measure import Result

Record = dict[str, object]

_NEEDED = ("workload", "contender", "role", "tflops")
_NUMBERS = ("microseconds", "tflops", "kv_tb_per_s", "error")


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
        **{name: result.counters.get(name) for name in NCU_METRICS if profiled},
        **result.kernels.fields(),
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


def read_records(path: Path) -> list[Record]:
    """The measured numbers become floats. Other fields stay as they are stored."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))  # UTF-8, or as a byte-order mark says
        rows = _json_rows(text) if text.lstrip().startswith(("[", "{")) else _csv_rows(text)
        return [_record(where, row) for where, row in rows.items()]
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"cannot read {path}: {error}; save it as UTF-8") from error
    except (ValueError, csv.Error) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _json_rows(text: str) -> dict[str, Record]:
    records = json.loads(text)
    if not isinstance(records, list) or not all(isinstance(each, dict) for each in records):
        raise ValueError("it must hold a list of records, as --format json writes")
    return {f"record {number}": record for number, record in enumerate(records, 1)}


def _csv_rows(text: str) -> dict[str, Record]:
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = filter(any, ([cell.strip() for cell in row] for row in reader))
    titles = next(rows, [])
    header = ["_".join(title.lower().split()) for title in titles]
    if not set(_NEEDED) <= set(header):
        raise ValueError(f"its first line must name the columns {', '.join(_NEEDED)}")
    found: dict[str, Record] = {}
    for row in rows:
        if len(row) != len(header):
            raise ValueError(f"line {reader.line_num} has {len(row)} cells, not {len(header)}")
        if row != titles:  # which repeats where runs were appended to one file
            found[f"line {reader.line_num}"] = dict(zip(header, row, strict=True))
    numbers = [(each, name) for each in found.values() for name in _NUMBERS if name in each]
    # A spreadsheet that writes decimal commas separates the cells by something else.
    if delimiter != "," and not any("." in str(each[name]) for each, name in numbers):
        for each, name in numbers:
            each[name] = str(each[name]).replace(",", ".")
    return found


def _record(where: str, row: Record) -> Record:
    for column in _NEEDED:
        if column not in row or not (row[column] or column == "tflops"):
            raise ValueError(f"{where} has no {column}")
    if (role := row["role"]) not in get_args(Role):
        raise ValueError(f"{where} has the role {role!r}, not one of {', '.join(get_args(Role))}")
    return row | {name: _number(where, name, row[name]) for name in _NUMBERS if name in row}


def _number(where: str, column: str, cell: object) -> float | None:
    if cell in ("", None):
        return None
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(str(cell))) < math.inf:
            return number
    raise ValueError(
        f"{where} has the {column} {cell!r}, but it must be a number such as 1234.5, "
        "with a decimal point and no thousands separator"
    )
