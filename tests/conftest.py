import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def reference_dir():
    """The folder of real checkpoints and test sets, laid out as docs/development.md describes."""
    folder = os.environ.get("A3JAX_REFERENCE_DIR")
    if not folder:
        pytest.skip("needs real checkpoints and test sets: set A3JAX_REFERENCE_DIR")
    return Path(folder)
