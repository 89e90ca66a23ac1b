"""The same two tasks through each client, as its own manual would do them, and on its defaults.

A client finds the server through its usual environment variables. `tool_loop` answers a question with the help of one
function, and `structured` gives an instance of a pydantic class.
"""

import asyncio
import functools
import json

import pytest

MODEL = "local"


@functools.cache
def event_loop():
    """The frameworks keep connections open from one run to the next, and those belong to a loop."""
    return asyncio.new_event_loop()


def chat_tool(function):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    return {"name": function.__name__, "description": function.__doc__, "parameters": parameters}


def chat_loop(complete, question, function):
    """`complete` gives the next message of a conversation."""
    messages = [{"role": "user", "content": question}]
    while (message := complete(messages, [{"type": "function", "function": chat_tool(function)}])).tool_calls:
        messages.append(message)
        for call in message.tool_calls:
            result = function(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


class OpenAIChat:
    def __init__(self):
        self.library = pytest.importorskip("openai")

    def tool_loop(self, question, function, stream):
        def complete(messages, tools):
            request = {"model": MODEL, "messages": messages, "tools": tools}
            if not stream:
                return client.chat.completions.create(**request).choices[0].message
            with client.chat.completions.stream(**request) as events:
                return events.get_final_completion().choices[0].message

        with self.library.OpenAI() as client:
            return chat_loop(complete, question, function)

    def structured(self, question, kind):
        with self.library.OpenAI() as client:
            messages = [{"role": "user", "content": question}]
            reply = client.chat.completions.parse(model=MODEL, messages=messages, response_format=kind)
        return reply.choices[0].message.parsed


class OpenAIResponses(OpenAIChat):
    def tool_loop(self, question, function, stream):
        def respond(**request):
            request |= {"model": MODEL, "tools": [{"type": "function"} | chat_tool(function)]}
            if not stream:
                return client.responses.create(**request)
            with client.responses.stream(**request) as events:
                return events.get_final_response()

        def result_of(call):
            output = function(**json.loads(call.arguments))
            return {"type": "function_call_output", "call_id": call.call_id, "output": output}

        with self.library.OpenAI() as client:
            reply = respond(input=question)
            while results := [result_of(item) for item in reply.output if item.type == "function_call"]:
                reply = respond(input=results, previous_response_id=reply.id)
        return reply.output_text

    def structured(self, question, kind):
        with self.library.OpenAI() as client:
            return client.responses.parse(model=MODEL, input=question, text_format=kind).output_parsed


class Anthropic:
    def __init__(self):
        self.library = pytest.importorskip("anthropic")

    def request(self, question):
        return {"model": MODEL, "max_tokens": 1024, "messages": [{"role": "user", "content": question}]}

    def tool_loop(self, question, function, stream):
        with self.library.Anthropic() as client:
            tools = [self.library.beta_tool(function)]
            reply = client.beta.messages.tool_runner(**self.request(question), tools=tools, stream=stream).until_done()
        return reply.content[-1].text

    def structured(self, question, kind):
        with self.library.Anthropic() as client:
            return client.messages.parse(**self.request(question), output_format=kind).parsed_output


class OpenAIAgents:
    def __init__(self):
        self.library = pytest.importorskip("agents")

    def run(self, question, stream=False, **settings):
        async def run():
            agent = self.library.Agent(name="Assistant", model=MODEL, **settings)
            if not stream:
                return await self.library.Runner.run(agent, question)
            result = self.library.Runner.run_streamed(agent, question)
            assert [event async for event in result.stream_events()]
            return result

        return event_loop().run_until_complete(run()).final_output

    def tool_loop(self, question, function, stream):
        return self.run(question, stream, tools=[self.library.function_tool(function)])

    def structured(self, question, kind):
        return self.run(question, output_type=kind)


class PydanticAI:
    def __init__(self):
        self.library = pytest.importorskip("pydantic_ai")

    def tool_loop(self, question, function, stream):
        async def run():
            agent = self.library.Agent(f"openai:{MODEL}", tools=[function])
            if not stream:
                return (await agent.run(question)).output
            async with agent.run_stream(question) as result:
                return await result.get_output()

        return event_loop().run_until_complete(run())

    def structured(self, question, kind):
        return (
            event_loop()
            .run_until_complete(self.library.Agent(f"openai:{MODEL}", output_type=kind).run(question))
            .output
        )


class LangChain:
    def __init__(self):
        self.model = pytest.importorskip("langchain_openai").ChatOpenAI(model=MODEL)
        self.overflow_error = pytest.importorskip("langchain_core.exceptions").ContextOverflowError

    def tool_loop(self, question, function, stream):
        tool = pytest.importorskip("langchain_core.tools").tool(function)
        model, messages = self.model.bind_tools([tool]), [("user", question)]
        while True:
            first, *rest = model.stream(messages) if stream else [model.invoke(messages)]
            reply = sum(rest, first)
            if not reply.tool_calls:
                return reply.text
            messages += [reply, *map(tool.invoke, reply.tool_calls)]

    def structured(self, question, kind):
        return self.model.with_structured_output(kind).invoke(question)


class LiteLLM:
    def __init__(self):
        self.library = pytest.importorskip("litellm")
        self.library.telemetry = False
        self.overflow_error = self.library.ContextWindowExceededError

    def tool_loop(self, question, function, stream):
        def complete(messages, tools):
            reply = self.library.completion(f"openai/{MODEL}", messages, tools=tools, stream=stream)
            return (self.library.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message

        return chat_loop(complete, question, function)

    def structured(self, question, kind):
        reply = self.library.completion(
            f"openai/{MODEL}", [{"role": "user", "content": question}], response_format=kind
        )
        return kind.model_validate_json(reply.choices[0].message.content)
