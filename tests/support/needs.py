"""Skipping, for a machine that lacks something."""

import os

import pytest


def require(present, missing):
    """Skip on a user's machine, saying what is missing. In CI, which has everything, fail."""
    if present:
        return
    if os.environ.get("CI"):
        pytest.fail(f"CI lacks {missing}", pytrace=False)
    pytest.skip(f"needs {missing}")
