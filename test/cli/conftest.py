import onnx
import pytest

from kpad.bench.graph import Graph
from kpad.cli.main import main


@pytest.fixture
def kpad_command(capsys, tmp_path, monkeypatch):
    """Runs `kpad` in an empty folder, checks its status, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        printed = capsys.readouterr()
        assert code == status, printed.err
        return printed.err if status else printed.out

    return run


@pytest.fixture(scope="session")
def mlp(tmp_path_factory):
    """Three layers, of which the first two are alike."""
    graph, x = Graph(), "x"
    for name in ("first", "second"):
        x = graph.op("Tanh", graph.op("Add", graph.linear(x, 64, 64, name), graph.random(64)))
    graph.linear(x, 64, 10, "y")
    path = tmp_path_factory.mktemp("models") / "my [bold]mlp.onnx"
    onnx.save(graph.model({"x": ["rows", 64]}, {"y": ["rows", 10]}), path)
    return path
