import contextlib
import functools
import shutil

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


@pytest.fixture(scope="session")
def switch_server(serve, models, tmp_path_factory):
    """The length of its prompt tells whether thinking is on, off or unset."""
    folder = shutil.copytree(models / "qwen3", tmp_path_factory.mktemp("switch") / "model")
    (folder / "chat_template.jinja").write_text(
        "{{ 'a' if enable_thinking is undefined else 'a b c' if enable_thinking else 'a b' }}"
    )
    with serve(folder) as server:
        yield server
