"""System programs that some tests need."""

import os
import shutil

import pytest


def require_program(name):
    """The program's path. Without it the test is skipped, except in CI, where it fails."""
    if path := shutil.which(name):
        return path
    if os.environ.get("CI"):
        pytest.fail(f"{name} is not installed, and CI must run every test")
    pytest.skip(f"needs {name} on PATH")
