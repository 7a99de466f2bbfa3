"""Reading saved results of ``tileattn bench``, and drawing them."""

import json

import pytest

from tileattn._bench.saved import read_records
from tileattn._cli import main as _cli

SAVED = """\
workload,contender,role,microseconds,tflops,device
"(1, 8, 2, 64) bf16",tileattn,tileattn,12.5,1.234,Café GPU
"(1, 8, 2, 64) bf16",torch-fa2,peer,10.25,1500.5,Café GPU
"(1, 8, 2, 64) bf16",torch-cudnn,peer,,,Café GPU
"""
GERMAN = """\
sep=;
Monday's run;;;;;

Workload ;Contender;Role;Microseconds;TFLOPS;Device
(1, 8, 2, 64) bf16;tileattn;tileattn;12,5;1,234;Café GPU
;;;;;
(1, 8, 2, 64) bf16;torch-fa2;peer;10,25;1.500,5;Café GPU
(1, 8, 2, 64) bf16;torch-cudnn;peer;;;Café GPU
"""
HEADER = "workload,contender,role,tflops\n"


@pytest.mark.parametrize("text", [SAVED, GERMAN], ids=["as written", "from a spreadsheet"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_saved_results_read_alike(tmp_path, text, encoding):
    (tmp_path / "saved.csv").write_text(text, encoding, newline="\r\n")
    records = read_records(tmp_path / "saved.csv")
    assert [record["tflops"] for record in records] == [1.234, 1500.5, None]
    assert {record["device"] for record in records} == {"Café GPU"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no line names the columns"),
        ('{"a": 1}', "list of records"),
        (HEADER + "w,tileattn,tileattn,fast", "line 2 has the tflops 'fast'"),
        (HEADER + 'w,tileattn,tileattn,"1,234"', "ambiguous"),
        (HEADER + "w,tileattn,boss,1", "the role 'boss'"),
        (HEADER + "w,tileattn,tileattn,", "nothing to plot"),
        (HEADER + "w,tileattn,tileattn,1\nw,tileattn,tileattn,2", "two results"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, capsys, text, cause):
    pytest.importorskip("matplotlib")
    saved = tmp_path / "saved.csv"
    saved.write_text(text)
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
