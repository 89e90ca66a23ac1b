"""/v1/responses through the official client, which checks every reply and event against its own types."""

import json

import openai
import pytest
from serving import CHAT, STORY, named_events, picture, tool, user

ROUTE = "/v1/responses"
SUM = "What is 6 plus 9?"
QUITO = "What is the weather in Quito?"
CHAT_WEATHER = tool("get_weather", "city")
WEATHER = {"type": "function"} | CHAT_WEATHER["function"]


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


def respond(server, **request):
    """Asks for the reply whole and streamed, and checks that the two agree."""
    with server.client() as client:
        whole = client.responses.create(model="any", **request)
        events = list(client.responses.create(model="any", stream=True, **request))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    streamed = events[-1].response
    assert (without_ids(streamed), streamed.usage.total_tokens) == (without_ids(whole), whole.usage.total_tokens)
    for index, item in enumerate(streamed.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[0].item.id) == ("response.output_item.added", item.id)
        assert (own[-1].type, own[-1].item) == ("response.output_item.done", item)
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text
    return whole


def prompt_tokens(server, **request):
    with server.client() as client:
        return client.responses.input_tokens.count(**request).input_tokens


def test_reply_is_the_chat_routes(server):
    chat = server.post(CHAT, messages=[{"role": "system", "content": "Be brief."}, *user(SUM)], logprobs=True)
    reply = respond(server, instructions="Be brief.", input=SUM, include=["message.output_text.logprobs"])
    thought, answer = reply.output
    [choice] = chat["choices"]
    assert thought.content[0].text == choice["message"]["reasoning_content"]
    assert reply.output_text == choice["message"]["content"] == "The answer is 15."
    expected = [token["logprob"] for token in choice["logprobs"]["content"] if token["part"] == "content"]
    assert [token.logprob for token in answer.content[0].logprobs] == expected
    assert reply.usage.input_tokens == chat["usage"]["prompt_tokens"]
    assert reply.usage.output_tokens - reply.usage.output_tokens_details.reasoning_tokens == len(expected)
    assert reply.instructions == "Be brief."


def test_reasoning_effort(switch_server):
    for effort in ("none", "low"):
        expected = switch_server.post("/tokenize", messages=user(SUM), enable_thinking=effort != "none")["count"]
        assert prompt_tokens(switch_server, input=SUM, reasoning={"effort": effort}) == expected


def test_limit(server):
    cut = respond(server, input=STORY, max_output_tokens=20)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (cut.output[-1].status, cut.usage.output_tokens) == ("incomplete", 20)


def test_every_way_to_continue_gives_the_chat_routes_prompt(server):
    first = respond(server, input=QUITO, tools=[WEATHER], instructions="Not carried over.")
    call = first.output[-1]
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Quito"})

    assistant = {"role": "assistant", "tool_calls": [{"function": {"name": call.name, "arguments": call.arguments}}]}
    assistant["reasoning_content"] = "".join(item.content[0].text for item in first.output if item.type == "reasoning")
    messages = [*user(QUITO), assistant, {"role": "tool", "content": "sunny"}]
    chat = server.post(CHAT, messages=messages, tools=[CHAT_WEATHER], max_tokens=12)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    in_parts = result | {"output": [{"type": "input_text", "text": "sunny"}]}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for way in (
        {"input": [*user(QUITO), *first.output, result]},
        {"input": [*user([{"type": "input_text", "text": QUITO}]), *references, in_parts]},
        {"input": [result], "previous_response_id": first.id},
    ):
        second = respond(server, tools=[WEATHER], max_output_tokens=12, **way)
        assert second.usage.input_tokens == prompt_tokens(server, tools=[WEATHER], **way)
        assert second.usage.input_tokens == chat["usage"]["prompt_tokens"]
        assert second.output_text == (chat["choices"][0]["message"]["content"] or "")
    assert prompt_tokens(server, input=SUM, previous_response_id=second.id, tools=[WEATHER]) > second.usage.input_tokens


def test_cached_tokens(server):
    first, again = (respond(server, input="Twice. " + STORY * 8, max_output_tokens=1).usage for _ in range(2))
    assert first.input_tokens_details.cached_tokens == 0
    assert again.input_tokens_details.cached_tokens >= again.input_tokens - 32 > 0


def test_response_that_was_not_stored(server):
    unstored = respond(server, input=SUM, store=False)
    stored = respond(server, input=SUM)
    for wrong in (unstored.id, "resp_unknown", stored.output[0].id):
        with pytest.raises(openai.BadRequestError) as caught:
            respond(server, input=SUM, previous_response_id=wrong)
        assert (caught.value.param, caught.value.code) == ("previous_response_id", "previous_response_not_found")


@pytest.mark.slow
def test_store_drops_the_least_recently_used(serve, models):
    item = {"role": "user", "content": "Hi", "note": "x" * (30 << 20)}  # Four of these fill the store.
    with serve(models / "qwen3") as server:

        def is_kept(response_id):
            return server.fetch(f"{ROUTE}/input_tokens", {"previous_response_id": response_id}).status == 200

        def create():
            return server.post(ROUTE, input=[item], max_output_tokens=1)["id"]

        first, second, *_ = (create() for _ in range(4))
        assert is_kept(first)
        create()
        assert (is_kept(first), is_kept(second)) == (True, False)


def test_schema_and_tool_choice(server):
    schema = {"type": "object", "properties": {"sum": {"enum": [15]}}, "required": ["sum"]}
    schema["additionalProperties"] = False
    text = {"format": {"type": "json_schema", "name": "sum", "schema": schema, "strict": True}}
    assert json.loads(respond(server, input=SUM, text=text).output_text) == {"sum": 15}

    other = {"type": "function", "name": "add", "parameters": schema}
    named = {"type": "function", "name": "add"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        reply = respond(server, input=QUITO, tools=[WEATHER, other], tool_choice=choice, parallel_tool_calls=False)
        assert [item.name for item in reply.output if item.type == "function_call"] == ["add"]


def test_image(shared_server):
    server, part = shared_server("diffusion-gemma"), picture("red")
    options = {"max_tokens": 4, "seed": 1, "logprobs": True}
    chat = server.post(CHAT, messages=user([part, {"type": "text", "text": "What?"}]), **options)
    image = {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"}
    reply = respond(server, input=user([image, {"type": "input_text", "text": "What?"}]), extra_body=options)
    assert reply.usage.input_tokens == chat["usage"]["prompt_tokens"] > 60
    assert reply.output_text == chat["choices"][0]["message"]["content"]


def test_events_are_named(server):
    assert named_events(server.fetch(ROUTE, {"input": SUM, "stream": True}).text)[-1]["type"] == "response.completed"


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("input", {"input": None}),
        ("input", {"input": 5}),
        ("input", {"input": "owl " * 5000}),
        ("input", {"input": [{"type": "item_reference", "id": "msg_unknown"}]}),
        ("input[0]", {"input": ["Hi"]}),
        ("input[0].type", {"input": [{"type": "web_search_call"}]}),
        ("input[0].content[0].type", {"input": user([{"type": "input_file", "file_id": "f"}])}),
        ("input[0].content[0].file_id", {"input": user([{"type": "input_image", "file_id": "f"}])}),
        ("tools[0].type", {"tools": [{"type": "web_search"}]}),
        ("tools[0].name", {"tools": [{"type": "function"}]}),
        ("text.format.schema", {"text": {"format": {"type": "json_schema", "name": "a"}}}),
        ("text.format", {"text": {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}}),
        ("text.verbosity", {"text": {"verbosity": "low"}}),
        ("reasoning.effort", {"reasoning": {"effort": "some"}}),
        ("max_output_tokens", {"max_output_tokens": 0}),
        ("background", {"background": True}),
        ("conversation", {"conversation": "conv_1"}),
        ("temprature", {"temprature": 1}),
    ],
)
def test_errors_name_the_field(server, param, fields):
    response = server.fetch(ROUTE, {"input": "Hi", "stream": True} | fields)
    assert (response.status, response.json["error"]["param"]) == (400, param), response.text
