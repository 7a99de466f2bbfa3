"""Reading saved results of ``tileattn bench``, and drawing them."""

import csv
import json
from pathlib import Path

import pytest

from tileattn._bench.records import read_records
from tileattn._cli import main as _cli

SAVED = """\
workload,contender,role,microseconds,tflops,device
"(1, 8, 2, 64) bf16",tileattn,tileattn,12.5,1.234,Café GPU
"(1, 8, 2, 64) bf16",torch-fa2,peer,10.25,1500.5,Café GPU
"(1, 8, 2, 64) bf16",torch-cudnn,peer,,,Café GPU
"""
FROM_A_SPREADSHEET = """\
"workload";"contender";"role";"microseconds";"tflops";"device"
(1, 8, 2, 64) bf16;tileattn;tileattn;12.5;1.234;Café GPU
;;;;;
(1, 8, 2, 64) bf16;torch-fa2;peer;10.25;1.5005E+03;Café GPU
(1, 8, 2, 64) bf16;torch-cudnn;peer;;;Café GPU
"""
RELEASED = Path(__file__).parents[2] / "data" / "0.1.0"
HEADER = "workload,contender,role,tflops\n"


@pytest.mark.parametrize(
    "text",
    [SAVED, FROM_A_SPREADSHEET, FROM_A_SPREADSHEET.replace(";", "\t")],
    ids=["as written", "semicolons", "tabs"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_results_read_alike(tmp_path, text, encoding):
    (tmp_path / "saved.csv").write_text(text, encoding, newline="\r\n")
    records = read_records(tmp_path / "saved.csv")
    assert [record["tflops"] for record in records] == [1.234, 1500.5, None]
    assert {record["device"] for record in records} == {"Café GPU"}


def test_decimal_commas_are_read(tmp_path):
    text = "workload;contender;role;tflops;error\nw;own;tileattn;1,234;2,3E-03\nw;x;peer;15;"
    (tmp_path / "saved.csv").write_text(text, "utf-8")
    records = read_records(tmp_path / "saved.csv")
    assert [(each["tflops"], each["error"]) for each in records] == [(1.234, 0.0023), (15, None)]


def test_a_table_that_was_tidied_by_hand_is_read(tmp_path):
    text = 'Workload, Contender , Role, TFLOPS, KV TB per s\n  \n"w", "a, b", tileattn , 11, 2.75\n'
    (tmp_path / "saved.csv").write_text(text, "utf-8")
    [record] = read_records(tmp_path / "saved.csv")
    assert (record["contender"], record["role"]) == ("a, b", "tileattn")
    assert (record["tflops"], record["kv_tb_per_s"]) == (11, 2.75)


def test_appended_runs_are_all_read(tmp_path):
    (tmp_path / "saved.csv").write_text(SAVED * 2, "utf-8")
    assert len(read_records(tmp_path / "saved.csv")) == 6


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_json_of_release_0_1_0_opens_whole(tmp_path, encoding):
    text = (RELEASED / "bench.json").read_text("utf-8")
    (tmp_path / "saved.txt").write_text(text, encoding, newline="\r\n")
    assert read_records(tmp_path / "saved.txt") == json.loads(text)


def test_a_csv_of_release_0_1_0_opens_whole():
    stored = list(csv.DictReader((RELEASED / "bench.csv").read_text("utf-8").splitlines()))
    records = read_records(RELEASED / "bench.csv")
    assert len(records) == 8
    as_text = [{name: str(value or "") for name, value in each.items()} for each in records]
    assert as_text == stored
    assert (records[0]["tflops"], records[4]["kv_tb_per_s"]) == (401.36, 2.8866)


@pytest.mark.parametrize(("name", "label"), [("bench.csv", "401.4"), ("bench.json", "401.8")])
def test_results_of_release_0_1_0_are_drawn(tmp_path, name, label):
    pytest.importorskip("matplotlib")
    picture = tmp_path / "picture.svg"
    assert _cli.main(["bench", "--saved", str(RELEASED / name), "--plot", str(picture)]) == 0
    assert all(word in picture.read_text() for word in (label, "models/gpt2-1k", "flash-attn-3"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "first line must name the columns"),
        ("Monday\n" + HEADER, "first line must name the columns"),
        (SAVED, "save it as UTF-8"),
        ('[{"cost": "first call"}]', "record 1 has no workload"),
        ('{"a": 1}', "list of records"),
        (HEADER + "w,tileattn,tileattn,fast", "line 2 has the tflops 'fast'"),
        (HEADER + 'w,tileattn,tileattn,"1,234"', "a decimal point and no thousands separator"),
        ("workload;contender;role;tflops;error\nw;own;tileattn;1.234;0,002", "the error '0,002'"),
        (HEADER + "w,tileattn,tileattn,1,5", "line 2 has 5 cells, not 4"),
        (HEADER + 'w,tileattn,tileattn,"1', "unexpected end of data"),
        (HEADER + "w,tileattn,boss,1", "the role 'boss'"),
        (HEADER + "w,tileattn,tileattn,", "nothing to plot"),
        (HEADER + "w,tileattn,tileattn,1\nw,tileattn,tileattn,2", "two results"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, capsys, text, cause):
    pytest.importorskip("matplotlib")
    saved = tmp_path / "saved.csv"
    saved.write_text(text, "cp1252")
    assert _cli.main(["bench", "--saved", str(saved), "--plot", str(tmp_path / "a.png")]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("role", "label"), [("tileattn", "TFLOP/s"), ("rung", "(75%)"), ("tile", "B_r x B_c x warps")]
)
def test_each_study_has_its_picture(tmp_path, role, label):
    pytest.importorskip("matplotlib")
    saved, picture = tmp_path / "saved.json", tmp_path / "picture.svg"
    rows = [("own", role, 300), ("broken", role, None), ("torch-fa2", "peer", 400)]
    columns = HEADER.strip().split(",")
    saved.write_text(json.dumps([dict(zip(columns, ("w", *row), strict=True)) for row in rows]))
    assert _cli.main(["bench", "--saved", str(saved), "--plot", str(picture)]) == 0
    assert label in picture.read_text()
    assert "300.0" in picture.read_text()


@pytest.mark.parametrize(
    ("other", "labels"), [("2.5", ["TB/s", "2.75"]), ("", ["TFLOP/s", "11.0"])]
)
def test_decodes_alone_are_drawn_by_bandwidth(tmp_path, other, labels):
    pytest.importorskip("matplotlib")
    saved, picture = tmp_path / "saved.csv", tmp_path / "picture.svg"
    rows = ["a,own,tileattn,11,2.75", "a,absent,peer,,", f"b,own,tileattn,10,{other}"]
    saved.write_text("\n".join([f"{HEADER.strip()},kv_tb_per_s", *rows]))
    assert _cli.main(["bench", "--saved", str(saved), "--plot", str(picture)]) == 0
    assert all(label in picture.read_text() for label in labels)


def test_a_run_can_be_drawn_again(tmp_path):
    pytest.importorskip("matplotlib")
    saved, first, second = (tmp_path / name for name in ("saved.csv", "first.png", "second.png"))
    run = ["bench", "--device", "cpu", "--shape", "1,40,2,16", "--peers", "none"]
    assert _cli.main([*run, "--output", str(saved), "--plot", str(first)]) == 0
    assert _cli.main(["bench", "--saved", str(saved), "--plot", str(second)]) == 0
    assert first.read_bytes().startswith(b"\x89PNG")
    assert first.read_bytes() == second.read_bytes()
