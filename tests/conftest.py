import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def build_dir():
    return Path(os.environ.get("STRETTO_BUILD", ROOT / "build"))


@pytest.fixture(scope="session")
def models():
    return ROOT / "tests" / "data" / "models"
