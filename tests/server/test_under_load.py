"""What waiting and preparing cost a busy server, counted in wake-ups and bytes."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from serving import CHAT, PATIENCE, picture, user, wait_for, with_long_context

pytestmark = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux's /proc")

ENDLESS = {"prompt": "a", "ignore_eos": True, "draft_kind": "none"}
PHOTO_PIXELS = 4000 * 3000


def wakes_by_thread(server):
    counts = {}
    for status in Path(f"/proc/{server.process.pid}/task").glob("*/status"):
        with contextlib.suppress(OSError):
            counts[status] = int(re.search(r"^voluntary_ctxt_switches:\s*(\d+)", status.read_text(), re.MULTILINE)[1])
    return counts


def photos(count):
    parts = [picture("red", (4000, 3000))] * count
    return json.dumps({"messages": user(parts), "max_tokens": 1, "max_denoising_steps": 1}).encode()


def test_waiting_clients_sleep(serve, models, tmp_path):
    """While 500 passes run for another request, nothing wakes the threads of queued or idle clients."""
    model = with_long_context(models / "qwen3", tmp_path / "model")
    with serve(model, "--parallel", 1) as server, contextlib.ExitStack() as clients:
        clients.enter_context(server.send("/v1/completions", ENDLESS))
        server.wait_for_load(running=1)
        others = set(wakes_by_thread(server))
        for index in range(100):
            clients.enter_context(server.send("/v1/completions", ENDLESS | {"n": 2, "stream": index % 2 == 0}))
            clients.enter_context(server.connect())
        passes = server.wait_for_load(running=1, waiting=200)["passes_total"]
        before = wakes_by_thread(server)
        wait_for(lambda: server.metrics()["passes_total"] > passes + 500)
        after = wakes_by_thread(server)
    wakes = [after[thread] - before[thread] for thread in before.keys() & after.keys() - others]
    assert len(wakes) >= 200
    assert sum(wakes) < len(wakes)  # A stream may have sent a comment to keep its connection open.


def test_a_whole_reply_sleeps_while_one_choice_runs_and_another_waits(serve, models, tmp_path):
    model = with_long_context(models / "qwen3", tmp_path / "model")
    with serve(model, "--parallel", 1, "--threads", 1) as server:
        server.metrics()
        others = set(wakes_by_thread(server))
        with server.send("/v1/completions", ENDLESS | {"n": 2}):
            passes = server.wait_for_load(running=1, waiting=1)["passes_total"]
            before = wakes_by_thread(server)
            wait_for(lambda: server.metrics()["passes_total"] > passes + 500)
            after = wakes_by_thread(server)
    wakes = [after[thread] - before[thread] for thread in before.keys() & after.keys() - others]
    assert wakes and max(wakes) < 20


def test_photos_are_decoded_only_once_they_have_a_place(serve, models):
    body, flags = photos(1), ("--parallel", 1, "--max-queue", 1)
    with serve(models / "diffusion-gemma", *flags) as server, ThreadPoolExecutor(12) as pool:
        assert server.fetch(CHAT, body).status == 200
        after_one = server.memory_kb("VmHWM")
        statuses = [response.status for response in pool.map(lambda _: server.fetch(CHAT, body), range(12))]
        assert set(statuses) == {200, 429}
        # There is room for two requests, so one more photo at most is in memory, with its smaller copies.
        assert (server.memory_kb("VmHWM") - after_one) * 1024 < 3 * (3 * PHOTO_PIXELS)


@pytest.mark.parametrize("ending", ["leave", "drain"])
def test_preparation_stops_early(serve, models, ending):
    with serve(models / "diffusion-gemma") as server:
        idle = server.memory_kb("VmHWM")
        with server.send(CHAT, photos(8)) as connection:
            wait_for(
                lambda: (server.memory_kb("VmHWM") - idle) * 1024 > 2 * PHOTO_PIXELS
            )  # The first is being decoded.
            if ending == "drain":
                server.process.terminate()
                assert connection.getresponse().status == 503
        # A request that had been submitted would have its counts after the status.
        wait_for(lambda: re.search(r" (499|503 code=shutting_down) total_ms", server.output()))
        if ending == "drain":
            assert server.process.wait(PATIENCE) == 0  # Leaving the block any sooner would send a second signal.
