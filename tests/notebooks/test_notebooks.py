"""Runs each notebook. Their claims are assertions in their cells."""

import importlib.util
import re
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
every_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
# It runs a whole model many times. The guide to choosing a format makes the same calls on less text.
SLOW = {"7-cache-format": pytest.mark.slow}


@pytest.fixture
def notebook(path, require):
    require(importlib.util.find_spec("nbclient"), "nbclient is not installed")
    return importlib.import_module("nbformat").read(path, as_version=4)


def code_of(notebook):
    return "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")


def pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return sum("image/png" in output.get("data", ()) for output in outputs)


def test_all_are_found():
    assert len(NOTEBOOKS) >= 7


@every_notebook
def test_asks_a_question_of_the_public_interface(notebook):
    assert re.match(r"# .*\?\n?", notebook.cells[0].source)
    assert re.findall(r"^.*\blpemu\b.*$", code_of(notebook), re.MULTILINE) == ["import lpemu as lp"]


@pytest.mark.parametrize("path", [pytest.param(x, id=x.stem, marks=SLOW.get(x.stem, ())) for x in NOTEBOOKS])
def test_runs_and_is_stored_with_its_pictures(notebook, require, tmp_path, monkeypatch):
    from nbclient import NotebookClient
    from traitlets.config import Config

    for package in ("torch", "transformers"):
        if f"import {package}" in code_of(notebook):
            require(importlib.util.find_spec(package), f"{package} is not installed")
    stored = pictures(notebook)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.chdir(tmp_path)
    # Socket files in this folder, so that the kernel opens no network port.
    NotebookClient(notebook, timeout=600, config=Config({"KernelManager": {"transport": "ipc"}})).execute()
    assert pictures(notebook) == stored > 0
