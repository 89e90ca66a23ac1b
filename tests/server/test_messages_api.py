"""/v1/messages through Anthropic's client, which checks every reply and event against its own types."""

import json

import anthropic
import pytest
from serving import CHAT, PATIENCE, STORY, named_events, picture, png, tool, user

ROUTE = "/v1/messages"
SUM = "What is 6 plus 9?"
QUITO = "What is the weather in Quito?"
CHAT_WEATHER = tool("get_weather", "city")
WEATHER = {"name": "get_weather", "description": "get_weather", "input_schema": CHAT_WEATHER["function"]["parameters"]}


def client_of(server, api_key="unused"):
    return anthropic.Anthropic(
        base_url=server.url, api_key=api_key, max_retries=0, timeout=PATIENCE, _strict_response_validation=True
    )


def blocks(message):
    return [block.model_dump(include={"type", "text", "thinking", "name", "input"}) for block in message.content]


def all_input(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def ask(server, messages, max_tokens=200, **request):
    """Asks for the reply whole and streamed, and checks that the two agree."""
    request |= {"model": "any", "messages": messages, "max_tokens": max_tokens}
    with client_of(server) as client:
        whole = client.messages.create(**request)
        with client.messages.stream(**request) as stream:
            streamed = stream.get_final_message()
    assert blocks(streamed) == blocks(whole)
    assert (streamed.stop_reason, streamed.stop_sequence) == (whole.stop_reason, whole.stop_sequence)
    assert all_input(streamed.usage) == all_input(whole.usage)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def count(server, messages, **request):
    with client_of(server) as client:
        return client.messages.count_tokens(model="any", messages=messages, **request).input_tokens


def test_reply_is_the_chat_routes(server):
    chat = server.post(CHAT, messages=[{"role": "system", "content": "Be brief."}, *user(SUM)])
    note = {"type": "text", "text": "x-anthropic-billing-header: cch=1;"}
    cached = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    for system in ("Be brief.", [note, cached]):
        reply = ask(server, user(SUM), system=system, metadata={"user_id": "ann"})
        thought, answer = reply.content
        assert (thought.thinking, answer.text) == ("I add 6 and 9 and get 15.", "The answer is 15.")
        assert all_input(reply.usage) == count(server, user(SUM), system=system) == chat["usage"]["prompt_tokens"]
    assert (reply.stop_reason, reply.usage.output_tokens) == ("end_turn", chat["usage"]["completion_tokens"])
    thought_tokens = chat["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert reply.usage.output_tokens_details.thinking_tokens == thought_tokens > 0


def test_thinking_switch(switch_server):
    for kind in ("disabled", "adaptive"):
        expected = switch_server.post("/tokenize", messages=user(SUM), enable_thinking=kind != "disabled")["count"]
        assert count(switch_server, user(SUM), thinking={"type": kind}) == expected


def test_thinking(server):
    hidden = ask(server, user(SUM), thinking={"type": "adaptive", "display": "omitted"})
    assert (hidden.content[0].thinking, hidden.content[1].text) == ("", "The answer is 15.")
    full, brief = (ask(server, user(SUM), thinking={"type": "enabled", "budget_tokens": n}) for n in (1024, 4))
    assert full.content[0].thinking == "I add 6 and 9 and get 15."
    assert len(brief.content[0].thinking) < len(full.content[0].thinking)


def test_stop_reasons(server):
    story = ask(server, user(STORY)).content[-1].text
    stopped = ask(server, user(STORY), stop_sequences=["never", " the"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " the")
    assert stopped.content[-1].text == story.partition(" the")[0]
    assert ask(server, user(STORY), max_tokens=3).stop_reason == "max_tokens"


def test_reply_that_fills_the_context(serve, models):
    with serve(models / "qwen3", "--max-context", 64) as server:
        assert ask(server, user(STORY)).stop_reason == "model_context_window_exceeded"


def test_cached_tokens_are_counted_apart(server):
    messages = user("Cached. " + STORY * 8)
    first, again = (ask(server, messages, max_tokens=1).usage for _ in range(2))
    assert first.cache_read_input_tokens == 0
    assert again.input_tokens <= 32 < all_input(again) == first.input_tokens


def test_tool_use_and_its_result(server):
    first = ask(server, user(QUITO), tools=[WEATHER])
    call = first.content[-1]
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Quito"})

    assistant = {"role": "assistant", "tool_calls": [{"function": {"name": call.name, "arguments": call.input}}]}
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "sunny"}]}
    chat_messages = [*user(QUITO), assistant, {"role": "tool", "content": "sunny"}, *user("Thanks.")]
    expected = server.post("/tokenize", messages=chat_messages, tools=[CHAT_WEATHER])["count"]
    for failed in (False, True):
        turn = user([result | {"is_error": failed}, {"type": "text", "text": "Thanks."}])
        messages = [*user(QUITO), {"role": "assistant", "content": first.content}, *turn]
        assert (count(server, messages, tools=[WEATHER]) == expected) != failed


def test_schema_and_tool_choice(server):
    schema = {"type": "object", "properties": {"sum": {"enum": [15]}}, "required": ["sum"]}
    schema["additionalProperties"] = False
    reply = ask(server, user(SUM), output_config={"format": {"type": "json_schema", "schema": schema}})
    assert json.loads(reply.content[-1].text) == {"sum": 15}

    add = {"name": "add", "input_schema": schema}
    for tools, choice, expected in (
        ([WEATHER, add], {"type": "tool", "name": "add"}, ["add"]),
        ([add], {"type": "any", "disable_parallel_tool_use": True}, ["add"]),
        ([WEATHER], {"type": "none"}, []),
    ):
        reply = ask(server, user(QUITO), tools=tools, tool_choice=choice)
        assert [block.name for block in reply.content if block.type == "tool_use"] == expected


def test_last_assistant_message_is_a_prefill(server):
    reply = ask(server, [*user("Count from 3 to 9."), {"role": "assistant", "content": "3, 4,"}])
    assert reply.content[0].text == " 5, 6, 7, 8, 9."


def test_image(shared_server):
    server, question = shared_server("diffusion-gemma"), {"type": "text", "text": "What?"}
    chat = server.post(CHAT, messages=user([picture("red"), question]), max_tokens=4, seed=1)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png("red")}}
    reply = ask(server, user([image, question]), max_tokens=4, extra_body={"seed": 1})
    assert all_input(reply.usage) == chat["usage"]["prompt_tokens"] > 60
    assert reply.content[-1].text == chat["choices"][0]["message"]["content"]


def test_events_are_named_and_in_order(server):
    events = named_events(server.fetch(f"{ROUTE}?beta=true", {"messages": user(SUM), "stream": True}).text)
    block = ["content_block_start", "content_block_stop"]
    types = [event["type"] for event in events if event["type"] != "content_block_delta"]
    assert types == ["message_start", *block, *block, "message_delta", "message_stop"]


def test_key_and_models(serve, models):
    with serve(models / "qwen3", "--api-key", "sesame", "--served-model-name", "mine") as server:
        with client_of(server, "sesame") as client:
            assert [model.id for model in client.models.list()] == ["mine"]
        with client_of(server) as client, pytest.raises(anthropic.AuthenticationError) as caught:
            client.messages.create(model="any", messages=user("Hi"), max_tokens=1)
    assert caught.value.body["error"]["type"] == "authentication_error"
    assert caught.value.request_id == caught.value.body["request_id"]


@pytest.mark.parametrize(
    ("words", "fields"),
    [
        ("prompt is too long", {"messages": user("owl " * 5000)}),
        ("messages", {"messages": []}),
        ("messages must be a list", {"messages": "Hi"}),
        ("messages[0].role", {"messages": [{"role": "tool", "content": "Hi"}]}),
        ("messages[0].content[0].type", {"messages": user([{"type": "tool_use"}])}),
        ("source.type", {"messages": user([{"type": "document", "source": {"type": "base64", "data": ""}}])}),
        ("tools[0].type", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
        ("tool_choice.type", {"tool_choice": {"type": "required"}}),
        ("thinking.type", {"thinking": {"type": "on"}}),
        ("context_management", {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}),
        ("temperature", {"temperature": -1}),
    ],
)
def test_errors_have_anthropics_shape(server, words, fields):
    response = server.fetch(ROUTE, {"messages": user("Hi"), "max_tokens": 1, "stream": True} | fields)
    error = anthropic.types.ErrorResponse.model_validate(response.json).error
    assert (response.status, error.type, words in error.message) == (400, "invalid_request_error", True), error
