from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[2] / "docs" / "add_an_encoding.ipynb"


def test_the_tutorial_runs_and_shows_its_encoding(tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert sum(len(cell.source.splitlines()) for cell in code) < 60
    NotebookClient(notebook, timeout=None, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in code for output in cell.outputs]
    printed = "".join(output.get("text", "") for output in outputs)
    *_, diff, page = (o.data["text/html"] for o in outputs if "text/html" in o.get("data", {}))
    assert "tensor<2x16x250xf32, #kpad.layout<{k_dims = [2], gap = 6}>>" in printed
    assert "kpad-fuse-encodings" in diff and "demo.aligned_rows" in diff
    assert page.startswith("<iframe") and "#demo.aligned_rows chose the layout" in page
