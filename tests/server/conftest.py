import contextlib
import functools

import pytest
from serving import Server, drafter_flags


@pytest.fixture(scope="session")
def serve(build_dir):
    """Starts a server for a `with` block."""
    return functools.partial(Server, build_dir)


@pytest.fixture(scope="session")
def shared_server(serve, models):
    """Gives the server of a family, which is started once."""
    with contextlib.ExitStack() as servers:
        yield functools.cache(lambda name: servers.enter_context(serve(models / name, *drafter_flags(models, name))))


@pytest.fixture
def server(shared_server):
    return shared_server("qwen3")
