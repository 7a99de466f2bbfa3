"""``tileattn bench --accuracy``."""

import itertools
import json

import pytest

torch = pytest.importorskip("torch")

from tileattn._bench import accuracy, accuracy_cases  # noqa: E402
from tileattn._cli.main import main  # noqa: E402

BF16_ROUNDING = 1.66e-3  # the relative RMS error of rounding normal numbers


@pytest.fixture
def _first_case_only(monkeypatch):
    def first(*arguments):
        return itertools.islice(accuracy_cases.synthetic_cases(*arguments), 1)

    monkeypatch.setattr(accuracy, "synthetic_cases", first)


def records(capsys, *options):
    line = ["bench", "--accuracy", "--device", "cpu", "--dtype", "bf16", "--format", "json"]
    assert main([*line, *options]) == 0
    return json.loads(capsys.readouterr().out)


def logits_of(case):
    return case.q[0, :, 0].float() @ case.k[0, :, 0].float().T / 128**0.5


@pytest.mark.usefixtures("_first_case_only")
def test_the_errors_are_those_of_rounding(capsys):
    found = records(capsys)
    assert [each["result"] for each in found] == ["out", "d_q", "d_k", "d_v"]
    for each in found:
        assert 0.95 * BF16_ROUNDING < each["error"] < 1.6 * BF16_ROUNDING
        assert 0.95 * BF16_ROUNDING < each["peer_error"] < 3 * BF16_ROUNDING


@pytest.mark.usefixtures("_first_case_only")
def test_a_wrong_result_and_an_overflow_show(capsys, monkeypatch):
    right = accuracy.attention
    monkeypatch.setattr(accuracy, "attention", lambda *qkv, **more: right(*qkv, **more) * 1.5)
    assert [each["error"] for each in records(capsys)] == pytest.approx([0.5] * 4, abs=0.01)
    monkeypatch.setattr(accuracy, "attention", lambda *qkv, **more: right(*qkv, **more) / 0)
    assert main(["bench", "--accuracy", "--device", "cpu", "--dtype", "bf16"]) == 0
    assert capsys.readouterr().out.split()[-4:] == ["overflow"] * 4


def test_the_cases_are_what_their_names_say():
    cases = {case.name: case for case in accuracy_cases.synthetic_cases(torch.float16, "cpu")}
    assert logits_of(cases["deviation 10"]).std() == pytest.approx(10, rel=0.05)
    assert logits_of(cases["sink first, causal"])[:, 0].mean() == pytest.approx(8, abs=0.3)
    assert logits_of(cases["long context, sink last"])[:, -1].mean() == pytest.approx(17, abs=0.3)
    assert 30_000 < cases["huge values"].v.abs().max() <= torch.finfo(torch.float16).max


@pytest.mark.pretrained
def test_a_model_gives_sharp_rows():
    pytest.importorskip("transformers")
    cases = accuracy_cases.model_cases("distilbert/distilgpt2")
    assert [case.q.shape for case in cases] == [(1, 1024, 12, 64)] * 3
    assert max(logits_of(case).std() for case in cases) > 2


@pytest.mark.usefixtures("_first_case_only")
def test_a_folder_without_a_model_is_explained(capsys, tmp_path):
    pytest.importorskip("transformers")
    assert main(["bench", "--accuracy", "--device", "cpu", "--model", str(tmp_path)]) == 1
    assert f"--model {tmp_path} cannot be loaded" in capsys.readouterr().err
