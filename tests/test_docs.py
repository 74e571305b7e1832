"""Runs the `python` and `sh` blocks of each page, in order, in an empty folder."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lpemu as lp
from lpemu.cli.main import COMMANDS
from lpemu.judge.faults import catalogue

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def name(page):
    return page.name


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=name)
def test_the_examples_run(page, tmp_path, monkeypatch, require):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(catalogue, "_registered", {})
    namespace = {"__name__": "example"}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            try:
                exec(compile(code, page.name, "exec"), namespace)
            except ModuleNotFoundError as error:
                require(error.name not in ("torch", "transformers"), f"{error.name} is not installed")
                raise
        else:
            run = subprocess.run(["bash", "-e", "-c", code], capture_output=True, text=True)
            assert run.returncode == 0, f"{code}\n{run.stdout}{run.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in (*lp.__all__, *COMMANDS) if not re.search(rf"`{name}\b", reference)] == []


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_a_page_names_no_local_path_and_no_package_index(page):
    text = page.read_text()
    assert f"{ROOT}/" not in text and not re.search(r"pip install\W+lpemu", text)


def test_mypy_accepts_the_examples_against_the_installed_wheel(tmp_path):
    source = shutil.copytree(
        ROOT / "emu", tmp_path / "source/emu", ignore=shutil.ignore_patterns("*.egg-info")
    ).parent
    for file in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-compile"]
    subprocess.run([*pip, "--target", tmp_path / "site", source], check=True)
    (user := tmp_path / "user").mkdir()
    for page in PAGES:
        code = "".join(code for language, code in BLOCK.findall(page.read_text()) if language == "python")
        (user / f"page_{page.stem.replace('-', '_')}.py").write_text(code)
    # Checking torch's own types would take minutes.
    (user / "mypy.ini").write_text(
        "[mypy]\n[mypy-torch.*,transformers.*]\nfollow_imports = skip\nignore_missing_imports = True\n"
    )
    run = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "."],
        cwd=user,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout
