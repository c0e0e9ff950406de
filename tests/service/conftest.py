import pytest

from tests.service.support import shorten_pauses


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    shorten_pauses(monkeypatch)
