"""The manual's Python functions are spelt as they are defined."""

import inspect
import re

import batchgen
from tests.support.jobs import ROOT


def test_each_signature_is_the_real_one():
    shown = re.findall(r"^\| `(\w+)(\(.*?\))` \|", (ROOT / "docs/python.md").read_text(), re.M)
    assert len(shown) > 5
    for name, text in shown:
        parameters = inspect.signature(getattr(batchgen, name)).parameters.values()
        bare = [one.replace(annotation=one.empty) for one in parameters]
        assert text == str(inspect.Signature(bare)), name
