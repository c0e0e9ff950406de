import itertools

import pytest

from batchgen.cascade import audit


@pytest.fixture(autouse=True)
def seeded_salts(monkeypatch):
    """Each audit still draws anew, but a test gets the same draws every time."""
    numbers = itertools.count()
    monkeypatch.setattr(audit, "new_salt", lambda: str(next(numbers)))
