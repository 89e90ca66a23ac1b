import json
import subprocess

import pytest


@pytest.fixture(scope="session")
def driver(build_dir):
    """Sends one request to tests/template/driver.cc and returns its answer."""
    command = [build_dir / "tests" / "template_driver"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def ask(**request):
            process.stdin.write(
                json.dumps({"messages": [], "tools": None, "variables": None, **request}).encode() + b"\n"
            )
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        yield ask


@pytest.fixture(scope="session")
def reference():
    """Renders as transformers' apply_chat_template does; None if that raises."""
    from transformers.utils import chat_template_utils

    def render(source, messages=(), tools=None, variables=None):
        # apply_chat_template drops null fields before it calls render_jinja_template.
        chat = [{key: value for key, value in message.items() if value is not None} for message in messages]
        options = {"add_generation_prompt": True, **(variables or {})}
        try:
            return chat_template_utils.render_jinja_template([chat], tools, chat_template=source, **options)[0][0]
        except ImportError:
            raise
        except Exception:
            return None

    return render
