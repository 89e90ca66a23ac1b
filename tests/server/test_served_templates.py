"""Published chat templates, from the trl package, through the whole server."""

import itertools
from importlib.metadata import distribution

import pytest
from scripted_model import write_scripted_model
from serving import CHAT, FAMILIES, STORY, drafter_flags, join_chat, tool, user, with_long_context

TOOLS = [tool("get_weather", "city"), tool("call_taxi", "zip")]
CALLS = [("get_weather", {"city": "Malmö"}), ("call_taxi", {"zip": "211"})]
THOUGHT = "Two things to do."

# A family's special tokens, of which the first ends a reply, and its other added tokens.
CHATML = (["<|im_end|>", "<|im_start|>"], ["<think>", "</think>", "<tool_call>", "</tool_call>"])
LLAMA = (["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"], [])
GEMMA = (["<|tool_response>", "<|turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'], [])

JSON_CALLS = (
    '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Malmö"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "call_taxi", "arguments": {"zip": "211"}}\n</tool_call>'
)
XML_CALLS = (
    "<tool_call>\n<function=get_weather>\n<parameter=city>\nMalmö\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=call_taxi>\n<parameter=zip>\n211\n</parameter>\n</function>\n</tool_call>"
)
GEMMA_REPLY = (
    f"<|channel>thought\n{THOUGHT}\n<channel|>"
    '<|tool_call>call:get_weather{city:<|"|>Malmö<|"|>}<tool_call|><|tool_call>call:call_taxi{zip:<|"|>211<|"|>}<tool_call|>'
)
SCRIPTS = {
    "qwen2_5": (CHATML, JSON_CALLS),
    "qwen3": (CHATML, f"<think>\n{THOUGHT}\n</think>\n\n{JSON_CALLS}"),
    # These two open the thought in the prompt.
    "qwen3_5_think": (CHATML, f"{THOUGHT}\n</think>\n\n{XML_CALLS}"),
    "nemotron_3_nano": (CHATML, f"{THOUGHT}\n</think>\n{XML_CALLS}\n"),
    "llama3_1": (LLAMA, '{"name": "get_weather", "parameters": {"city": "Malmö"}}'),
    "gemma4": (GEMMA, GEMMA_REPLY),
    "diffusion_gemma": (GEMMA, GEMMA_REPLY),
}


def published(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def prompt_of(server, **request):
    return server.post("/detokenize", tokens=server.post("/tokenize", **request)["tokens"])["prompt"]


@pytest.mark.parametrize("name", SCRIPTS)
def test_calls_and_their_results(serve, tmp_path, name):
    tokens, script = SCRIPTS[name]
    expected = {
        "content": "",
        "reasoning_content": THOUGHT if THOUGHT in script else "",
        "calls": [call for call in CALLS if call[0] in script],
        "logprobs": [],
        "finish_reason": "tool_calls",
    }
    messages = [{"role": "developer", "content": "Be brief."}, *user("Go.")]
    request = {"model": "any", "tools": TOOLS, "reasoning_effort": "high", "max_tokens": 64}
    with serve(write_scripted_model(tmp_path, published(name), script, *tokens)) as server, server.client() as client:
        reply = client.chat.completions.create(**request, messages=messages)
        stream = client.chat.completions.create(**request, messages=messages, stream=True)
        chunks = [chunk.model_dump() for chunk in stream]
        assert join_chat([reply.model_dump()]) == join_chat(chunks) == expected
        indexes = [call["index"] for chunk in chunks for call in chunk["choices"][0]["delta"]["tool_calls"] or []]
        assert indexes == list(range(len(expected["calls"])))
        single = server.post(CHAT, **request, messages=messages, parallel_tool_calls=False)
        assert join_chat([single])["calls"] == CALLS[:1]

        # Sent back as a client would, the reply reads as the model wrote it.
        first = prompt_of(server, **request, messages=messages)
        answer = reply.choices[0].message
        results = [{"role": "tool", "tool_call_id": call.id, "content": f"<{call.id}>"} for call in answer.tool_calls]
        second = prompt_of(server, **request, messages=[*messages, answer.model_dump(), *results])
        renamed = {name.removesuffix("_content"): value for name, value in answer.model_dump().items()}
        assert prompt_of(server, **request, messages=[*messages, renamed, *results]) == second
        assert "Be brief." in first
        assert second.startswith(first + script)
        assert all(second.count(result["content"]) == 1 for result in results)


def test_ways_to_turn_thinking_off(serve, tmp_path):
    with serve(write_scripted_model(tmp_path, published("qwen3"), "Hello.", *CHATML)) as server:
        thinking = prompt_of(server, messages=user("Go."))
        for switch in (
            {"reasoning_effort": "none"},
            {"enable_thinking": False},
            {"chat_template_kwargs": {"enable_thinking": False}},
            {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low"},
        ):
            assert prompt_of(server, messages=user("Go."), **switch) == thinking + "<think>\n\n</think>\n\n"


@pytest.mark.parametrize("family", FAMILIES)
def test_second_turn_prefills_only_what_changed(serve, models, tmp_path, family):
    """Published templates rewrite an earlier turn, so the second prompt need not continue the first reply."""
    page_tokens = 32
    template = {"nemotron": "nemotron_3_nano", "qwen3.5": "qwen3_5_think", "diffusion-gemma": "diffusion_gemma"}
    model = with_long_context(models / family, tmp_path / family)
    (model / "chat_template.jinja").write_text(published(template.get(family, family)))
    request = {"enable_thinking": True, "max_tokens": 48, "seed": 1, "logprobs": True, "return_token_ids": True}
    with serve(model, *drafter_flags(models, family)) as server:
        messages = user(STORY)
        while server.post("/tokenize", messages=messages)["count"] < 4000:
            messages[0]["content"] += f" {STORY}"
        [first] = server.post(CHAT, **request, messages=messages)["choices"]
        messages += [{"reasoning_content": "A long request."} | first["message"], *user("What is 6 plus 9?")]
        reply = server.post(CHAT, **request, messages=messages)
    with serve(model, *drafter_flags(models, family), "--no-prefix-cache") as server:
        assert server.post(CHAT, **request, messages=messages)["choices"] == reply["choices"]
    [second] = reply["choices"]
    pairs = zip(first["prompt_token_ids"], second["prompt_token_ids"], strict=False)
    shared = list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    total, cached = reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    print(f"{reply['stats']['method']}: {total} tokens, {total - len(shared)} changed, {total - cached} prefilled")
    assert reply["stats"]["method"] != "plain"
    assert len(shared) > 3950
    assert cached >= len(shared) - page_tokens
