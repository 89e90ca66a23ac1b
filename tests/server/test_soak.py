"""Many clients at once, a third of them leaving early: each finished reply must equal its solo run, bit for bit."""

import collections
import itertools
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from serving import CHAT, FAMILIES, STORY, drafter_flags, events, join_chat, tool, user, wait_for

CLIENTS = 64
SHORT_SOAK_REQUESTS = 12
DRAFTING = [{}, {"draft_kind": "none"}, {"draft_kind": "ngram"}, {"draft_policy": "fixed", "draft_block_size": 4}]
METHODS = {
    "nemotron": [*DRAFTING, {"generation_mode": "diffusion"}, {"generation_mode": "diffusion", "block_length": 8}],
    "diffusion-gemma": [{}, {"diffusion_turbo": True}, {"diffusion_turbo": True, "turbo_compact": True}],
}
SETTINGS = [{}, {"temperature": 0.9}, {"temperature": 1.2, "top_p": 0.9, "top_k": 40}, {"stop": " and"}]
QUESTIONS = [STORY, "What is 6 plus 9?", "What is the weather in Quito?", "Tell a short story about Ivo the owl."]


def make_requests(family, count):
    pick = random.Random(0)
    requests = []
    for seed, method in zip(range(count), itertools.cycle(METHODS.get(family, DRAFTING)), strict=False):
        system = {"role": "system", "content": "You are a helpful assistant. " * pick.choice([1, 8, 16])}
        common = {"messages": [system, *user(pick.choice(QUESTIONS))], "tools": [tool("get_weather", "city")]}
        limits = {"max_tokens": pick.choice([8, 32, 64]), "seed": seed, "logprobs": True}
        if seed >= SHORT_SOAK_REQUESTS and seed % 5 == 0:  # These outgrow the room that they were admitted with.
            limits |= {"max_tokens": 400, "ignore_eos": True}
        requests.append(common | limits | method | pick.choice(SETTINGS))
    return requests


def run_client(server, cases, seed, goes_on):
    pick, tally = random.Random(seed), collections.Counter()
    while goes_on(tally.total()):
        request, expected = pick.choice(cases)
        stream, leaves = pick.random() < 0.7, pick.random() < 1 / 3
        with server.send(CHAT, request | {"stream": stream, "draft_frames": pick.random() < 0.3}) as connection:
            if leaves and not stream:
                time.sleep(pick.random() / 5)
            else:
                response = connection.getresponse()
                assert response.status == 200, response.read()
                chunks = events(response) if stream else [json.load(response)]
                if leaves:
                    assert all("error" not in chunk for chunk in itertools.islice(chunks, pick.randrange(4)))
                else:
                    assert join_chat(chunks) == expected, request
        tally["left" if leaves else "finished"] += 1
    return tally


def soak(serve, models, family, distinct, goes_on, watch=lambda server: None):
    model, drafter = models / family, drafter_flags(models, family)
    # Too little cache for all the slots, so that requests wait and evict prefixes, and some may be preempted.
    cache = "16MB" if family == "qwen3.5" else "6MB"  # A recurrent state takes as much as many pages.
    # The size also bounds the context, so the solo runs need the same.
    with serve(model, *drafter, "--no-prefix-cache", "--cache-memory", cache) as solo:
        cases = [(request, join_chat([solo.post(CHAT, **request)])) for request in make_requests(family, distinct)]
    with (
        serve(model, *drafter, "--parallel", 24, "--threads", 2, "--cache-memory", cache) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        clients = [pool.submit(run_client, server, cases, seed, goes_on) for seed in range(CLIENTS)]
        watch(server)
        tally = sum((client.result() for client in clients), collections.Counter())
        metrics = server.wait_for_load(running=0)
        wait_for(lambda: (now := server.metrics())["cache_used_bytes"] == now["cache_prefix_bytes"])
    print(dict(tally), {name: metrics[name] for name in ("preemptions_total", "cached_tokens_total", "passes_total")})
    assert not [name for name in metrics if 'status="5' in name]
    assert tally["left"] > 0
    assert tally["finished"] > 0
    assert metrics["cached_tokens_total"] > 0
    assert metrics["requests_abandoned_total"] > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_short_soak(serve, models, family):
    soak(serve, models, family, distinct=SHORT_SOAK_REQUESTS, goes_on=lambda done: done < 1)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "seconds"), [(name, 180 if name == "nemotron" else 90) for name in FAMILIES])
def test_long_soak(serve, models, family, seconds):
    ended = []
    resident_kb = []

    def watch(server):
        for _ in range(9):
            time.sleep(seconds / 9)
            resident_kb.append(server.memory_kb())
        ended.append(True)

    soak(serve, models, family, distinct=60, goes_on=lambda _: not ended, watch=watch)
    print("resident kB:", resident_kb)
    assert max(resident_kb[6:]) <= 1.05 * max(resident_kb[:6])


def make_mixed_request(pick):
    """A path and a body, of any protocol. Most prompts are new, so that the prefix cache keeps turning over."""
    text = f"{pick.randrange(10**6) if pick.random() < 0.7 else 0}. " + "Be kind. " * pick.choice([1, 10, 40])
    messages = [{"role": "system", "content": text}, *user(pick.choice(QUESTIONS))]
    weather = tool("get_weather", "city")["function"]
    anthropic_weather = {"name": "get_weather", "input_schema": weather["parameters"]}
    path, body = pick.choice(
        [
            (CHAT, {"messages": messages, "n": pick.choice([1, 1, 3]), "logprobs": True}),
            (CHAT, {"messages": messages, "response_format": {"type": "json_object"}}),
            (CHAT, {"messages": messages, "temperature": -1}),
            ("/v1/completions", {"prompt": text, "echo": pick.random() < 0.5, "logprobs": 1}),
            # A stored response is memory that is meant to grow, up to a bound that has its own test.
            ("/v1/responses", {"input": messages, "tools": [{"type": "function"} | weather], "store": False}),
            ("/v1/messages", {"system": text, "messages": messages[1:], "tools": [anthropic_weather]}),
        ]
    )
    return path, pick.choice(SETTINGS) | body | {"max_tokens": pick.choice([4, 16, 64]), "stream": pick.random() < 0.6}


def run_mixed_client(server, seed, ended):
    pick, tally = random.Random(seed), collections.Counter()
    # Clients think between their turns. Every fourth keeps to the clock, so that there are bursts too.
    while not ended.wait(60 - time.time() % 60 if seed % 4 == 0 else pick.expovariate(1 / 90)):
        (path, body), leaves = make_mixed_request(pick), pick.random() < 0.3
        with server.send(path, body) as connection:
            if leaves and not body["stream"]:
                time.sleep(pick.random() / 10)
            else:
                response = connection.getresponse()
                text = response.read(pick.randrange(1, 500) if leaves else None)
                assert response.status == (400 if body.get("temperature") == -1 else 200), text
                assert response.status == 400 or b'"error":{' not in text, text
        tally["left" if leaves else "finished"] += 1
    return tally


@pytest.mark.slow
def test_twenty_minutes_of_mixed_clients(serve, models):
    ended, resident_kb = threading.Event(), []
    with serve(models / "qwen3", "--cache-memory", "32MB") as server, ThreadPoolExecutor(256) as pool:
        clients = [pool.submit(run_mixed_client, server, seed, ended) for seed in range(256)]
        try:
            for _ in range(20):
                time.sleep(60)
                resident_kb.append(server.memory_kb())
                print("resident kB:", resident_kb[-1], flush=True)
        finally:
            ended.set()
        tally = sum((client.result() for client in clients), collections.Counter())
        metrics = server.wait_for_load(running=0)
        wait_for(lambda: (now := server.metrics())["cache_used_bytes"] == now["cache_prefix_bytes"])
    print(dict(tally), {name: count for name, count in metrics.items() if "responses_total" in name})
    assert not [name for name in metrics if 'status="5' in name]
    assert min(tally["left"], tally["finished"]) > 256
    assert max(resident_kb[10:]) <= 1.05 * max(resident_kb[:10])
