"""Agents' clients, unchanged, against a scripted model and a real one.

scripts/release/server_tools.sh installs the heavy ones.
"""

import socket

import clients
import pydantic
import pytest
from scripted_model import write_scripted_model

LIGHT = [clients.OpenAIChat, clients.OpenAIResponses, clients.Anthropic]
HEAVY = [clients.OpenAIAgents, clients.PydanticAI, clients.LangChain, clients.LiteLLM]
each_client = pytest.mark.parametrize("kind", LIGHT + [pytest.param(kind, marks=pytest.mark.slow) for kind in HEAVY])

NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OTEL_SDK_DISABLED": "true",
}

# The prompt ends with a token that cues one of the replies. pydantic-ai asks for its result as a call.
TEMPLATE = """
{%- for message in messages %}<|im_start|>{{ message.role }}: {{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{%- endfor %}
{%- if messages[-1].role == 'tool' and 'sunny' in messages[-1].content and messages[-2].tool_calls %}<answer>
{%- elif not tools %}<object>
{%- elif tools[0].function.name == 'final_result' %}<result>
{%- else %}<call>
{%- endif %}"""
PLACE = '{"city": "Paris", "country": "France"}'
REPLIES = {
    "<call>": '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>',
    "<answer>": "It is sunny in Paris.",
    "<object>": PLACE,
    "<result>": f'<tool_call>\n{{"name": "final_result", "arguments": {PLACE}}}\n</tool_call>',
}


class Place(pydantic.BaseModel):
    city: str
    country: str


@pytest.fixture(scope="module")
def scripted(serve, tmp_path_factory):
    tokens = ["<|im_end|>", "<|im_start|>"], ["<tool_call>", "</tool_call>", *REPLIES]
    with serve(write_scripted_model(tmp_path_factory.mktemp("scripted"), TEMPLATE, REPLIES, *tokens)) as server:
        yield server


@pytest.fixture(scope="module")
def smollm(serve):
    with serve("HuggingFaceTB/SmolLM2-1.7B-Instruct", "--max-tokens", 200) as server:
        yield server


@pytest.fixture(params=["scripted", pytest.param("smollm", marks=pytest.mark.slow)])
def model(request):
    return request.param


@pytest.fixture
def client(request, monkeypatch, kind, model):
    """Points a client at the model's server, and fails any attempt to look up another host."""
    look_up = socket.getaddrinfo

    def loopback_only(host, *arguments, **settings):
        assert host in ("127.0.0.1", b"127.0.0.1"), f"the client tried to reach {host}"
        return look_up(host, *arguments, **settings)

    server = request.getfixturevalue(model)
    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    addresses = {"OPENAI_BASE_URL": f"{server.url}/v1", "ANTHROPIC_BASE_URL": server.url}
    for name, value in (NO_TELEMETRY | addresses | {"OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused"}).items():
        monkeypatch.setenv(name, value)
    return kind()


@each_client
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_tool_loop(client, stream):
    cities = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        assert len(cities) < 4, "the loop does not end"
        return "sunny"

    answer = client.tool_loop("What is the weather in Paris?", get_weather, stream)
    assert cities == ["Paris"]
    assert "sunny" in answer.lower()


@each_client
def test_structured_reply(client):
    place = client.structured("Which city is the capital of France? Give the city and its country.", Place)
    assert place == Place(city="Paris", country="France")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [clients.LangChain, clients.LiteLLM])
@pytest.mark.parametrize("model", ["scripted"])
def test_overflow_is_recognized(client):
    with pytest.raises(client.overflow_error):
        client.structured("owl " * 5000, Place)
