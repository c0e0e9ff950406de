"""Spares the tests' own process some costs that thousands of small jobs would each pay."""

import functools
import gc
import importlib.metadata
import os

import pytest


def pytest_collection_finish():
    """Each full garbage collection would walk all that the tests have imported."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def without_overheads():
    with pytest.MonkeyPatch.context() as patch:
        # Only a loss of power could show the difference.
        patch.setattr(os, "fsync", lambda descriptor: None)
        # The checks of each job ask which releases are installed.
        patch.setattr(importlib.metadata, "version", functools.cache(importlib.metadata.version))
        yield
