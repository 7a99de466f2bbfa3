import pytest

from tileattn import _core
from tileattn._bench import machine
from tileattn._cli import main as _cli


@pytest.fixture
def quick_timing(monkeypatch):
    monkeypatch.setattr(_core, "median_seconds", lambda bursts: [run(1) for run in bursts])
    monkeypatch.setattr("tileattn._bench.measure._MOST_INPUT_SETS", 1)


@pytest.fixture
def bench(capsys):
    def run(line, *words, status=0):
        returned = _cli.main(["bench", *line.split(), *map(str, words)])
        output = capsys.readouterr()
        assert returned == status, output
        return output

    return run


@pytest.fixture
def torch_harness():
    pytest.importorskip("torch")
    return machine.harness_for("cpu")
