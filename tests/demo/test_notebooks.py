import nbclient
import nbformat
import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_the_notebooks_run_in_order_and_draw(tmp_path, monkeypatch):
    monkeypatch.setenv("PMVLA_QUICK", "1")
    paths = sorted((ROOT / "notebooks").glob("*.ipynb"))
    assert len(paths) == 3
    for path in paths:
        notebook = nbclient.execute(nbformat.read(path, as_version=4), cwd=tmp_path, timeout=600)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        assert sum("image/png" in output.get("data", {}) for output in outputs) == 2, path.name
