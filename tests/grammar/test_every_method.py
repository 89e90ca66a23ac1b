import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from drawn_schemas import DIFFUSION, METHODS, ask, calls_of, draw_cases, objects, tool
from serving import CHAT, Server

PROMPT = "Write JSON for June the owl, age 26, from Perth."
ANIMAL = {
    "type": "object",
    "properties": {key: {"type": "integer" if key == "age" else "string"} for key in ("name", "kind", "age", "city")},
    "required": ["name", "kind", "age", "city"],
}
VERDICT = {"type": "object", "properties": {"verdict": {"enum": ["yes", "no"]}}, "required": ["verdict"]}


@pytest.fixture(params=METHODS)
def method(request):
    return request.param


@pytest.fixture
def run(batch, method):
    model, drafter, options = METHODS[method]

    def call(requests, *flags):
        results = batch(model, [options | request for request in requests], *flags, drafter=drafter)
        assert [result["error"] for result in results if "error" in result] == []
        return results

    return call


def validate(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)


def outcome(result):
    return result["token_ids"], result.get("logprobs"), result["finish_reason"]


@pytest.mark.parametrize("count", [10, pytest.param(200, marks=pytest.mark.slow)])
def test_replies_follow_drawn_schemas(run, method, count, record_property):
    schemas, requests = zip(*draw_cases(count), strict=True)
    results = run(requests)
    stopped = [pair for pair in zip(schemas, results, strict=True) if pair[1]["finish_reason"] == "stop"]
    for schema, result in stopped:
        validate(result["text"], schema)
    passes, tokens = (sum(result["stats"][key] for result in results[::2]) for key in ("passes", "generation_tokens"))
    record_property("stopped, passes, tokens", (len(stopped), passes, tokens))
    assert len(stopped) >= 0.9 * count
    assert method not in DIFFUSION or passes < tokens


@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("plain", *DIFFUSION)])
def test_speculation_equals_plain_decoding(run, batch, method):
    requests = [request | {"logprobs": True, "max_tokens": 60} for _, request in draw_cases(4)]
    requests.append(ask(PROMPT, ANIMAL, logprobs=True, repetition_penalty=1.1))
    drafted = run(requests)
    plain = batch(METHODS[method][0], [request | {"draft_kind": "none"} for request in requests])
    assert list(map(outcome, drafted)) == list(map(outcome, plain))
    assert sum(result["stats"]["draft_n"] for result in drafted) > 0


def test_a_valid_reply_is_unchanged_and_costs_no_pass(run):
    free = ask(PROMPT, logprobs=True)
    shaped = [ask(PROMPT, ANIMAL, logprobs=True), free | {"response_format": {"type": "json_object"}}]
    expected, *results = run([free, *shaped], "--no-prefix-cache")
    validate(expected["text"], ANIMAL)
    for result in results:
        assert outcome(result) == outcome(expected)
        assert result["stats"]["passes"] == expected["stats"]["passes"]


def test_a_reply_that_is_cut_says_length(run):
    (result,) = run([ask(PROMPT, VERDICT, max_tokens=3)])
    assert (result["finish_reason"], len(result["token_ids"])) == ("length", 3)
    assert '{"verdict"'.startswith("".join(result["text"].split()))


def test_the_shape_starts_where_the_thought_ends(run, method, models):
    model = METHODS[method][0]
    tokens = json.loads((models / model / "tokenizer.json").read_text())["added_tokens"]
    ids = {token["content"]: token["id"] for token in tokens}
    opening, closing = ("<|channel>", "<channel|>") if "gemma" in model else ("<think>", "</think>")
    whole_vocabulary = {"turbo_topk": 1024} if method == "turbo" else {}  # A bias moves only the top tokens.
    bias = {ids[opening]: 90, ids[closing]: 200}
    (result,) = run([ask(PROMPT, VERDICT, enable_thinking=True, logit_bias=bias, **whole_vocabulary)])
    assert result["token_ids"][:2] == [ids[opening], ids[closing]]
    assert result["finish_reason"] == "stop"
    validate(result["text"], VERDICT)

    endless = ask(PROMPT, VERDICT, enable_thinking=True, logit_bias={ids[opening]: 90}, max_tokens=12)
    thinking, barred = run([endless, endless | {"enable_thinking": False}])
    assert (thinking["finish_reason"], thinking["text"]) == ("length", "")
    assert ids[opening] not in barred["token_ids"]


@pytest.mark.parametrize("method", ["ngram", *DIFFUSION])
def test_a_preemption_changes_nothing(run, method, build_dir, models):
    model, _, options = METHODS[method]
    long_list = {"type": "array", "items": VERDICT, "minItems": 40}  # It outgrows what admission sets aside.
    requests = [ask(PROMPT, long_list, seed=seed, temperature=1, max_tokens=400) for seed in range(3)]
    expected = [result["text"] for result in run(requests)]
    with (
        Server(build_dir, models / model, "--cache-memory", "5MB" if model == "qwen3" else "3MB") as server,
        ThreadPoolExecutor(3) as pool,
    ):
        replies = list(pool.map(lambda request: server.post(CHAT, **options | request), requests))
        assert server.metrics()["preemptions_total"] > 0
    assert [reply["choices"][0]["message"]["content"] or "" for reply in replies] == expected


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "judge"}}])
def test_a_tool_call_can_be_forced(run, choice):
    tools = [{"type": "function", "function": {"name": "judge", "parameters": VERDICT}}]
    request = {"messages": [{"role": "user", "content": PROMPT}], "tools": tools, "tool_choice": choice}
    (result,) = run([request | {"enable_thinking": False, "max_tokens": 400, "seed": 1}])
    assert result["tool_calls"]
    for call in result["tool_calls"]:
        assert call["function"]["name"] == "judge"
        validate(call["function"]["arguments"], VERDICT)


def test_regex_choice_and_grammar(run):
    nested = 'root ::= "(" root ")" | [a-c]{1,3} "é"'
    cases = [
        ({"regex": r" \d{2}\n[A-Z]{2}"}, r" \d{2}\n[A-Z]{2}"),
        ({"choice": ["north", 'so"uth', "東"]}, 'north|so"uth|東'),
        ({"grammar": nested}, r"\(*[a-c]{1,3}é\)*"),
        ({"structured_outputs": {"choice": ["up", "down"], "regex": None}}, "up|down"),
        ({"structured_outputs": {"json": '{"enum": [1, 2]}'}}, r"\s*[12]\s*"),
    ]
    for (_, pattern), result in zip(cases, run([ask(PROMPT, **options) for options, _ in cases]), strict=True):
        assert result["finish_reason"] == "stop"
        assert re.fullmatch(pattern, result["text"])
        assert result["text"].count("(") == result["text"].count(")")


def test_min_tokens_and_the_thinking_budget(run, method, models):
    tokens = json.loads((models / METHODS[method][0] / "tokenizer.json").read_text())["added_tokens"]
    ids = {token["content"]: token["id"] for token in tokens}
    opening, closing = (
        (ids["<|channel>"], ids["<channel|>"]) if "<channel|>" in ids else (ids["<think>"], ids["</think>"])
    )
    whole_vocabulary = {"turbo_topk": 1024, "turbo_repeat_guard": 0} if method == "turbo" else {}
    thinker = {"logit_bias": {opening: 90}, "thinking_budget": 5, "max_tokens": 12, **whole_vocabulary}
    free = run([ask(PROMPT, max_tokens=80)])[0]["token_ids"]
    exact, longer, thought = run(
        [ask(PROMPT, min_tokens=len(free) + extra, max_tokens=len(free) + 8) for extra in (-1, 8)]
        + [ask(PROMPT, **thinker)]
    )
    assert exact["token_ids"][-1] == free[-1]
    assert (len(longer["token_ids"]), longer["finish_reason"]) == (len(free) + 8, "length")
    assert thought["token_ids"][:7] == [opening] * 6 + [closing]
    assert opening not in thought["token_ids"][7:8]


def test_calls_are_held_from_where_they_open(run):
    weather = "What is the weather in Oslo?"
    city = objects(city={"enum": ["Lima"]})
    loose, strict, other = tool("get_weather", city), tool("get_weather", city, strict=True), tool("judge", VERDICT)
    allowed = {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "auto", "tools": [{"type": "function", "function": {"name": "judge"}}]},
    }
    free, held, narrowed, none, chat, strict_chat = run(
        [
            ask(weather, tools=[loose]),
            ask(weather, tools=[strict]),
            ask(weather, tools=[loose, other], tool_choice=allowed, parallel_tool_calls=False),
            ask(weather, tools=[loose], tool_choice="none", max_tokens=30),
            ask(PROMPT, logprobs=True),
            ask(PROMPT, logprobs=True, tools=[strict]),
        ]
    )
    assert calls_of(free) == [("get_weather", {"city": "Oslo"})]
    assert calls_of(held)[0] == ("get_weather", {"city": "Lima"})
    assert [name for name, _ in calls_of(narrowed)] == ["judge"]
    assert free["token_ids"][0] not in none["token_ids"]
    assert outcome(chat) == outcome(strict_chat)
