"""Checks the nodes and the model, before a run and for `doctor`."""
