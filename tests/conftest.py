import os
import signal
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def pytest_configure():
    # A script's background job ignores Ctrl-C and passes that on to its children, but some tests send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def build_dir():
    return Path(os.environ.get("STRETTO_BUILD", ROOT / "build"))


@pytest.fixture(scope="session")
def models():
    return ROOT / "tests" / "data" / "models"
