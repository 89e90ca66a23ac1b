"""Access, limits, and clients that misbehave."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import time

import openai
import pytest
from safetensors.numpy import load_file, save_file
from scripted_model import write_scripted_model
from serving import CHAT, PATIENCE, STORY, events, join_chat, user, wait_for, with_long_context

SHORT = {"messages": user("Hi"), "max_tokens": 1}
ENDLESS = {"messages": user(STORY), "ignore_eos": True}  # With the long context, far more than any test waits for.


@pytest.fixture(scope="module")
def long_model(models, tmp_path_factory):
    return with_long_context(models / "qwen3", tmp_path_factory.mktemp("long") / "model")


def raw_request(body, length=None):
    head = (
        f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body) if length is None else length}\r\n\r\n"
    )
    return head.encode() + body


def test_api_key(serve, models):
    with serve(models / "qwen3", env={"STRETTO_API_KEY": "sesame"}) as server:
        for path in ("/health", "/", "/app.js", "/reply.js", "/style.css"):
            assert server.fetch(path).status == 200
        for path in ("/v1/models", "/v1/models/x", "/metrics", "/version", "/nothing", "/health/../metrics"):
            assert server.fetch(path).status == 401
        for path in (CHAT, "/v1/completions", "/tokenize", "/detokenize", "/"):
            assert server.fetch(path, SHORT).status == 401
        for wrong in ("Bearer", "Bearer sesam", "Bearer sesamE", "Bearer sesamesesame", "Basic sesame", "sesame"):
            assert server.fetch(CHAT, SHORT, {"Authorization": wrong}).status == 401
        with server.client("wrong") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()
        with server.client("sesame") as client:
            assert client.chat.completions.create(model="any", **SHORT).choices
        assert server.fetch(CHAT, SHORT, {"Authorization": "bearer sesame", "Host": "llm.example"}).status == 200
        for key, status in (("sesame", 200), ("sesam", 401), ("", 401)):
            assert server.fetch("/v1/messages", SHORT, {"x-api-key": key}).status == status
        assert "sesame" not in server.output()


def test_other_sites_are_refused(server):
    own = f"127.0.0.1:{server.port}"
    for headers, status in [
        ({"Origin": f"http://{own}"}, 200),
        ({"Host": "LOCALHOST:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "host.docker.internal:1"}, 200),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "localhost.example"}, 403),
    ]:
        response = server.fetch(CHAT, SHORT, headers)
        assert response.status == status, headers
        assert "Access-Control-Allow-Origin" not in response.headers


def test_allowed_sites(serve, models):
    site = "https://chat.example"
    with serve(models / "qwen3", "--allow-origin", f"{site}/", "--api-key", "k") as server:
        asked = {"Origin": site, "Access-Control-Request-Headers": "authorization%0d%0aSet-Cookie: a=b"}
        preflight = server.fetch(CHAT, headers=asked, method="OPTIONS")
        assert (preflight.status, preflight.headers["Access-Control-Allow-Origin"]) == (204, site)
        assert "Set-Cookie" not in preflight.headers
        for key, status in (("k", 200), ("x", 401)):
            response = server.fetch(CHAT, SHORT, {"Origin": site, "Authorization": f"Bearer {key}"})
            assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (status, site)
        assert server.fetch(CHAT, SHORT, {"Origin": f"{site}.example", "Authorization": "Bearer k"}).status == 403
    with serve(models / "qwen3", "--allow-host", "LLM.example") as server:
        assert server.fetch(CHAT, SHORT, {"Host": "llm.example", "Origin": "https://llm.example"}).status == 200
        assert server.fetch(CHAT, SHORT, {"Host": "other.example"}).status == 403


def test_wrong_calls(server, build_dir, models):
    for flags, status, words in [
        (["--port", server.port], 1, "already in use"),
        (["--port", 65536], 2, "65535"),
        (["--port", 0, "--api-key", ""], 2, "--api-key"),
        (["--port", 0, "--allow-origin", "chat.example"], 2, "origin"),
        (["--port", 0, "--temperature", -1], 2, "temperature"),
    ]:
        command = [build_dir / "stretto", "serve", "--model", models / "qwen3", *map(str, flags)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
        assert (done.returncode, words in done.stderr) == (status, True), done.stderr


def test_bad_requests_get_openai_errors(server):
    many_fields = json.dumps({f"f{index}": 0 for index in range(200_000)}).encode()
    for path, body, status, words in [
        (CHAT, b"", 400, "JSON"),
        (CHAT, b'{"messages": "\xff"}', 400, "JSON"),
        (CHAT, b"[]", 400, "object"),
        (CHAT, b"[" * 1_000_000, 400, "nested"),
        (CHAT, many_fields, 400, "fields"),
        (CHAT, b" " * ((64 << 20) + 1), 413, "64 MiB"),
        (CHAT, None, 405, "POST"),
        ("/health", b"{}", 405, "GET"),
        ("/chat/completions", b"{}", 404, "/v1"),
        ("/%0d%0aSet-Cookie:%20a=%ff", None, 404, "route"),
        ("/" + "a" * 8000, b"{}", 404, "route"),
        ("/" + "a" * 9000, None, 414, "Too Long"),
    ]:
        response = server.fetch(path, body)
        assert (response.status, words in response.json["error"]["message"]) == (status, True), response.text
        assert "Set-Cookie" not in response.headers
    routes = {name.split('"')[1] for name in server.metrics() if name.startswith("http_responses_total")}
    assert "other" in routes
    assert not any("Cookie" in route for route in routes)


def test_bodies_as_people_send_them(server):
    body = b"\xef\xbb\xbf" + json.dumps(SHORT).encode() + b" " * 10_000
    for kind in ("application/x-www-form-urlencoded", "text/plain", "multipart/form-data"):
        assert server.fetch(CHAT, body, {"Content-Type": kind, "Range": "bytes=0-1"}).json["choices"]
    assert server.fetch("/health", method="HEAD").status == 200


def test_full_queue_then_leaving_frees_the_slots(serve, long_model):
    with serve(long_model, "--parallel", 1, "--max-queue", 2) as server:
        with contextlib.ExitStack() as clients:
            clients.enter_context(server.send(CHAT, ENDLESS))
            server.wait_for_load(running=1)
            for stream in (True, False):
                clients.enter_context(server.send(CHAT, ENDLESS | {"stream": stream}))
            server.wait_for_load(running=1, waiting=2)
            refused = server.fetch(CHAT, SHORT | {"stream": True})
            assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
            assert refused.json["error"]["type"] == "rate_limit_error"
            assert server.fetch("/health").status == 200
        server.wait_for_load(running=0)
        wait_for(lambda: server.metrics()["requests_abandoned_total"] == 3)
        assert server.fetch(CHAT, SHORT | {"n": 3}).json["error"]["param"] == "n"
        assert server.post(CHAT, **SHORT)["choices"]


def test_client_that_stops_reading_is_dropped(serve, long_model):
    with serve(long_model, "--client-timeout", 1) as server, socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", server.port))
        wordy = ENDLESS | {"stream": True, "logprobs": True, "top_logprobs": 20, "n": 4}
        stalled.sendall(raw_request(json.dumps(wordy).encode()))
        server.wait_for_load(running=4)
        assert server.post(CHAT, **SHORT)["choices"]
        assert server.wait_for_load(running=0)["requests_abandoned_total"] == 4


@pytest.mark.parametrize("start", [b"GET /health HTTP/1.1\r\nX-Slow: ", raw_request(b"", length=10**6)])
def test_client_that_sends_slowly_is_dropped(serve, models, start):
    with serve(models / "qwen3", "--client-timeout", 1) as server, server.connect() as slow:
        slow.sendall(start)
        slow.settimeout(0.05)

        def answer():
            slow.sendall(b"a")
            with contextlib.suppress(TimeoutError):
                return slow.recv(100)

        assert wait_for(answer).startswith(b"HTTP/1.1 400")


def test_nothing_is_read_after_an_unreadable_request(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as client:
        client.sendall(b"NONSENSE\r\n")
        answer = client.recv(65536)
        with contextlib.suppress(ConnectionError):
            client.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            while more := client.recv(65536):
                answer += more
    assert answer.startswith(b"HTTP/1.1 400") and answer.count(b"HTTP/1.1 ") == 1


def test_idle_connections_hold_nobody_up(server):
    with contextlib.ExitStack() as idle:
        for _ in range(300):
            idle.enter_context(server.connect())
        assert server.post(CHAT, **SHORT)["choices"]


def test_sigterm_drains(serve, long_model):
    story = {"messages": user(STORY)}
    with serve(long_model, "--parallel", 1) as server, server.connect():
        expected = join_chat([server.post(CHAT, **story)])
        with server.send(CHAT, ENDLESS) as blocker:
            server.wait_for_load(running=1)
            with server.send(CHAT, story | {"stream": True}) as streamed, server.send(CHAT, story) as whole:
                server.wait_for_load(running=1, waiting=2)
                server.process.terminate()
                wait_for(lambda: server.fetch("/health").status == 503)
                assert server.fetch(CHAT, SHORT).status == 503
                blocker.close()
                assert join_chat(events(streamed.getresponse())) == expected
                assert join_chat([json.load(whole.getresponse())]) == expected
        assert server.process.wait(60) == 0


def test_half_sent_requests_do_not_hold_up_a_drain(serve, models):
    with (
        serve(models / "qwen3", "--client-timeout", 3600) as server,
        server.connect() as head,
        server.connect() as body,
    ):
        head.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: local")
        body.sendall(raw_request(b"", length=100).replace(b"\r\n\r\n", b"\r\nExpect: 100-continue\r\n\r\n"))
        with body.makefile("rb") as answer:
            assert answer.readline().startswith(b"HTTP/1.1 100")
            server.process.terminate()
            assert server.process.wait(PATIENCE) == 0
            assert answer.read().strip().startswith(b"HTTP/1.1 503")


def test_connection_that_cannot_be_served_gets_a_503(serve, models):
    few_files = ["bash", "-c", 'ulimit -n 140 && exec "$@"', "bash"]  # Room for four connections.
    with serve(models / "qwen3", launcher=few_files) as server:
        with contextlib.ExitStack() as idle:
            for _ in range(4):
                idle.enter_context(server.connect())
            refused = server.fetch(CHAT, SHORT)
            assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
            assert "connections" in refused.json["error"]["message"]
        wait_for(lambda: server.fetch(CHAT, SHORT).status == 200)


def test_log_has_a_line_for_each_request_and_no_prompt(serve, models):
    secret = {"messages": user("xyzzy"), "max_tokens": 2}
    with serve(models / "qwen3", "--parallel", 3) as server:
        assert "a context of 4096 tokens and 3 requests at once" in server.output()
        for body, words in [
            (secret, r"200 choices=1 prompt_tokens=\d+ cached_tokens=0 completion_tokens=2 .* first_token_ms=\d+"),
            (secret | {"stream": True}, r"200 .* finish=length queue_ms=\d+ .*"),
            (secret | {"top_p": "xyzzy"}, "400 param=top_p"),
            (b'{"messages": "xyzzy', "400"),
        ]:
            request_id = server.fetch(CHAT, body).headers["X-Request-Id"]
            line = rf"\n{request_id} POST {CHAT} {words} total_ms=\d+\n"
            wait_for(lambda line=line: re.search(line, server.output()))
        assert server.post(CHAT, **secret)["id"] in server.output()
        assert server.fetch("/health").headers["X-Request-Id"] not in server.output()
        assert "xyzzy" not in server.output()
    with serve(models / "qwen3", "--log-level", "warning") as server:
        assert server.post(CHAT, **secret)["id"] not in server.output()


def test_version(server, build_dir):
    printed = subprocess.check_output([build_dir / "stretto", "--version"], text=True)
    assert server.fetch("/version").json["version"] in printed.split()


def test_nan_is_an_error_and_not_a_logprob(serve, tmp_path):
    folder = write_scripted_model(tmp_path, "{{ messages[0].content }}\n\n", "Hello", ["<end>"], [])
    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"][:] = float("nan")
    save_file(weights, folder / "model.safetensors")
    with serve(folder) as server:
        server.expects_failures = True
        for path, body in (
            (CHAT, SHORT | {"logprobs": True}),
            ("/v1/completions", {"prompt": "Hi", "max_tokens": 0, "echo": True, "logprobs": 1}),
            ("/v1/responses", {"input": "Hi", "max_output_tokens": 1, "top_logprobs": 1}),
        ):
            whole, streamed = server.fetch(path, body), server.fetch(path, body | {"stream": True})
            assert (whole.status, whole.json["error"]["type"]) == (500, "server_error"), whole.text
            assert "server_error" in streamed.text
            assert "-9999" not in streamed.text


def test_second_signal_stops_at_once(serve, long_model):
    server = serve(long_model)
    with server.log, server.send(CHAT, ENDLESS):
        server.wait_for_load(running=1)
        while server.process.poll() is None:
            server.process.terminate()
            time.sleep(0.6)  # Two signals closer together count as one.
    assert server.process.returncode == -signal.SIGTERM
