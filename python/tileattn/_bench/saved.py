"""Reads saved results, also after a spreadsheet or Windows has had them."""

from __future__ import annotations

import codecs
import csv
import io
import json
import math
import re
from pathlib import Path
from typing import get_args

from tileattn._bench.contenders import Role
from tileattn._bench.records import Record

_NEEDED = ("workload", "contender", "role", "tflops")
_RATES = ("tflops", "kv_tb_per_s")
_Rows = dict[str, dict[str, str]]  # by the words that tell where each stands in the file


def read_records(path: Path) -> list[Record]:
    try:
        text = _decode(path.read_bytes())
        rows = _json_rows(text) if text.lstrip().startswith(("[", "{")) else _csv_rows(text)
        mark = _decimal_mark(rows)
        return [_record(where, row, mark) for where, row in rows.items()]
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, csv.Error) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _tidy(cell: str) -> str:
    return " ".join(cell.split())


def _json_rows(text: str) -> _Rows:
    records = json.loads(text)
    if not isinstance(records, list) or not all(isinstance(each, dict) for each in records):
        raise ValueError("it must hold a list of records, as --format json writes")
    return {
        f"record {number}": {
            _tidy(key).lower(): "" if value is None else _tidy(str(value))
            for key, value in record.items()
        }
        for number, record in enumerate(records, 1)
    }


def _csv_rows(text: str) -> _Rows:
    for delimiter in ",;\t|":
        lines = io.StringIO(text.rstrip("\x1a"), newline=None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = ([_tidy(cell) for cell in cells] for cells in reader)
        for cells in rows:  # a title may stand above the header
            header = [cell.lower() for cell in cells]
            if set(_NEEDED) <= set(header):
                return {
                    f"line {reader.line_num}": dict(zip(header, row, strict=False))
                    for row in rows
                    if sum(map(bool, row)) > 1 and row != cells  # not a gap, a note or the header
                }
    raise ValueError(f"no line names the columns {', '.join(_NEEDED)}")


def _decimal_mark(rows: _Rows) -> str | None:
    """As shown by any number in which the last mark cannot be one that groups thousands."""
    for row in rows.values():
        for column in (*_RATES, "microseconds", "error"):
            number = row.get(column, "")
            marks = re.findall(r"[.,]", number)
            if marks and not re.fullmatch(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*", number):
                return str(marks[-1])
    return None


def _record(where: str, row: dict[str, str], mark: str | None) -> Record:
    for column in _NEEDED:
        if column not in row or not (row[column] or column == "tflops"):
            raise ValueError(f"{where} has no {column}")
    role = row["role"].lower()
    if role not in get_args(Role):
        raise ValueError(f"{where} has the role {role!r}, not one of {', '.join(get_args(Role))}")
    rates = {column: _rate(where, column, row.get(column, ""), mark) for column in _RATES}
    return {**row, "role": role, **rates}


def _rate(where: str, column: str, text: str, mark: str | None) -> float | None:
    if text.lower() in ("", "-", "na", "n/a", "#n/a", "nan", "null", "none"):
        return None
    if mark is None and "," in text:
        raise ValueError(f"{where} has the ambiguous {column} {text!r}; write it with a point")
    whole, _, fraction = text.partition(mark or ".")
    try:
        value = float(re.sub(r"[.,'’\s](?=\d{3}(\D|$))", "", whole) + f".{fraction}".rstrip("."))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"{where} has the {column} {text!r}, which is not a speed")
    return value
