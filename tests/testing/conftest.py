import pytest


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    """Failing cases are saved below the working folder."""
    monkeypatch.chdir(tmp_path)
