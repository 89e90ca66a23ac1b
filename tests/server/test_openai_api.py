"""The official client against the small checkpoint of each family."""

import json
import shutil
import subprocess

import openai
import pytest
from serving import CHAT, FAMILIES, STORY, events, join_chat, picture, tool, user, wait_for
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

WEATHER = tool("get_weather", "city")
# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
each_family = pytest.mark.parametrize("family", FAMILIES)


def chat(server, messages, **request):
    """Asks for the reply whole and streamed, and checks that the two agree."""
    request = {"model": "any", "messages": messages, "seed": 3, "max_completion_tokens": 200} | request
    with server.client() as client:
        whole = client.chat.completions.create(**request)
        chunks = list(client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    for choice in whole.choices:
        pieces = [chunk.model_dump() for chunk in chunks]
        assert join_chat(pieces, choice.index) == join_chat([whole.model_dump()], choice.index)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert len({chunk.id for chunk in chunks}) == 1
    assert [chunk.usage for chunk in chunks[:-1]] == [None] * (len(chunks) - 1)
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)
    return whole


@each_family
def test_reply_is_the_one_that_batch_gives(shared_server, build_dir, models, family):
    request = {"messages": user(STORY), "max_tokens": 200, "seed": 3}
    command = [build_dir / "stretto", "batch", "--model", models / family, "--threads", "1", "-"]
    expected = json.loads(subprocess.check_output(command, input=json.dumps(request), text=True))

    reply = chat(shared_server(family), user(STORY), extra_body={"return_token_ids": True})
    [choice] = reply.choices
    assert (choice.message.content, choice.token_ids) == (expected["text"], expected["token_ids"])
    assert (choice.finish_reason, choice.seed) == ("stop", 3)
    assert reply.usage.prompt_tokens == len(expected["prompt_token_ids"])
    assert reply.usage.completion_tokens == len(expected["token_ids"])
    assert reply.stats["tokens_per_pass"] > 0


@each_family
def test_reasoning(shared_server, family):
    message = chat(shared_server(family), user("What is 6 plus 9?")).choices[0].message
    assert (message.reasoning_content, message.content) == ("I add 6 and 9 and get 15.", "The answer is 15.")


@each_family
def test_tool_call_and_its_result(shared_server, family):
    server, messages = shared_server(family), user("What is the weather in Quito?")
    [choice] = chat(server, messages, tools=[WEATHER]).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Quito"})

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    reply = chat(server, messages, tools=[WEATHER], max_completion_tokens=8, extra_body={"return_token_ids": True})
    assert "sunny" in server.post("/detokenize", tokens=reply.choices[0].prompt_token_ids)["prompt"]


@each_family
def test_logprobs(shared_server, family):
    reply = chat(shared_server(family), user(STORY), logprobs=True, top_logprobs=3)
    tokens = reply.choices[0].logprobs.content
    assert len(tokens) == reply.usage.completion_tokens
    assert b"".join(bytes(token.bytes) for token in tokens[:-1]).decode() == reply.choices[0].message.content
    assert any(token.token.startswith("bytes:\\x") for token in tokens)
    for token in tokens:
        top = [other.logprob for other in token.top_logprobs]
        assert len(top) == 3
        assert top == sorted(top, reverse=True)
        assert token.logprob <= top[0] <= 0


@each_family
def test_defaults_of_ordinary_clients(shared_server, family):
    """With no limit given, the reply runs past DiffusionGemma's default length of 64."""
    body = {
        "model": "gpt-4o",
        "messages": [{"role": "user", "content": [{"type": "text", "text": STORY}], "name": "ann"}],
        "temperature": 1,
        "top_p": 1,
        "n": 1,
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "logit_bias": {},
        "stop": [],
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "logprobs": False,
        "max_tokens": None,
        "top_logprobs": None,
        "stream": False,
        "stream_options": None,
        "seed": -1,
        "response_format": {"type": "text"},
        "modalities": ["text"],
        "reasoning_effort": "medium",
        "user": "ann",
        "store": False,
        "metadata": {"a": "b"},
        "service_tier": "auto",
        "prompt_cache_key": "k",
        "top_k": -1,
        "min_p": 0,
        "repetition_penalty": 1,
    }
    reply = shared_server(family).post(CHAT, **body)
    assert reply["choices"][0]["finish_reason"] == "stop"
    assert reply["usage"]["completion_tokens"] > 64


@each_family
def test_images(shared_server, family):
    server = shared_server(family)

    def ask(part):
        return chat(server, user([part, {"type": "text", "text": "What is it?"}]), logprobs=True, max_tokens=4)

    if not server.fetch("/v1/models").json["data"][0]["takes_images"]:
        assert family != "diffusion-gemma"
        with pytest.raises(openai.BadRequestError, match="image"):
            ask(picture("red"))
        return
    red, blue = ask(picture("red")), ask(picture("blue"))
    assert red.usage.prompt_tokens > 60
    assert red.choices[0].logprobs != blue.choices[0].logprobs
    for url in (f"{server.url}/health", f"file://{__file__}", __file__):
        with pytest.raises(openai.BadRequestError, match="data"):
            ask({"type": "image_url", "image_url": {"url": url}})


@each_family
def test_errors_name_the_field(shared_server, family):
    server = shared_server(family)
    before = server.metrics()["passes_total"]
    wrong = {
        "temperature": -1,
        "top_p": "high",
        "n": 0,
        "best_of": 2,
        "seed": 1.5,
        "stream": "yes",
        "temprature": 1,
        "max_completion_tokens": -1,
        "reasoning_effort": "some",
        "verbosity": "low",
        "stream_options": 1,
        "modalities": ["audio"],
        "functions": [{"name": "f"}],
        "web_search_options": {},
        "prompt": "Hi",
        "messages": "Hi",
        "draft_block_size" if family == "diffusion-gemma" else "turbo_topk": 8,
    }
    with server.client() as client:
        for field, value in wrong.items():
            with pytest.raises(openai.BadRequestError, match=field) as caught:
                client.chat.completions.create(model="any", messages=user("Hi"), stream=True, extra_body={field: value})
            assert (caught.value.param, caught.value.type) == (field, "invalid_request_error")
        with pytest.raises(openai.BadRequestError) as caught:
            client.chat.completions.create(model="any", messages=user("owl " * 5000))
        assert caught.value.code == "context_length_exceeded"
    assert server.metrics()["passes_total"] == before


@each_family
def test_draft_frames_are_opt_in_and_change_nothing(shared_server, family):
    request = {"model": "any", "messages": user(STORY), "seed": 3, "stream": True}
    fixed = {} if family == "diffusion-gemma" else {"draft_policy": "fixed"}
    with shared_server(family).client() as client:
        plain = [chunk.model_dump() for chunk in client.chat.completions.create(**request, extra_body=fixed)]
        assert not any("draft_frame" in chunk["choices"][0] for chunk in plain)

        def shows_a_guess():
            stream = client.chat.completions.create(**request, extra_body=fixed | {"draft_frames": True})
            chunks = [chunk.model_dump() for chunk in stream]
            assert join_chat(chunks) == join_chat(plain)
            assert "draft_frame" not in chunks[-1]["choices"][0]
            frames = [frame for chunk in chunks if (frame := chunk["choices"][0].get("draft_frame"))]
            return any(span["text"] and not span["settled"] for frame in frames for span in frame["spans"])

        wait_for(shows_a_guess)  # On a busy machine a reply can end before its first frame is read.


def test_one_nemotron_serves_every_method(shared_server):
    server = shared_server("nemotron")
    plain, drafted, diffused = (
        chat(server, user(STORY), extra_body={"generation_mode": mode})
        for mode in ("ar", "linear_speculative", "diffusion")
    )
    assert [reply.stats["method"] for reply in (plain, drafted, diffused)] == ["plain", "self", "diffusion"]
    assert plain.choices[0].message == drafted.choices[0].message
    metrics = server.metrics()
    assert 0 < metrics['draft_tokens_accepted_total{method="self"}'] <= metrics['draft_tokens_total{method="self"}']
    assert metrics['denoising_steps_total{method="diffusion"}'] >= diffused.stats["diffusion_denoise_nfe"] > 0
    assert metrics['tokens_per_pass_count{method="plain"}'] >= 2
    assert metrics["time_to_first_token_seconds_count"] >= 6
    assert metrics["queue_seconds_count"] >= 6


def test_choice_i_has_seed_plus_i(server):
    def ask(**request):
        return chat(server, user(STORY), temperature=2, max_completion_tokens=24, **request)

    several = ask(n=3, seed=10)
    alone = [ask(seed=seed) for seed in (10, 11, 12)]
    assert [choice.message for choice in several.choices] == [reply.choices[0].message for reply in alone]
    assert len({choice.message.content for choice in several.choices}) > 1
    assert several.usage.prompt_tokens == alone[0].usage.prompt_tokens
    assert several.usage.completion_tokens == sum(reply.usage.completion_tokens for reply in alone)
    first, second = server.post(CHAT, messages=user("Hi"), n=2, max_tokens=1)["choices"]
    assert second["seed"] == first["seed"] + 1


def test_stop_length_and_cached_tokens(server):
    messages = [{"role": "developer", "content": "You are a helpful assistant. " * 20}, *user(STORY)]
    story = chat(server, user(STORY)).choices[0].message.content
    [stopped] = chat(server, user(STORY), stop=" the").choices
    assert (stopped.message.content, stopped.finish_reason) == (story.partition(" the")[0], "stop")
    first, again = (chat(server, messages, max_completion_tokens=1) for _ in range(2))
    assert (first.choices[0].finish_reason, first.usage.completion_tokens) == ("length", 1)
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert again.usage.prompt_tokens_details.cached_tokens >= again.usage.prompt_tokens - 32


def test_repetition_ends_as_length(shared_server):
    options = {"diffusion_turbo": True, "turbo_repeat_guard": 4, "ignore_eos": True, "max_tokens": 512}
    [choice] = chat(shared_server("diffusion-gemma"), user(STORY), extra_body=options).choices
    assert (choice.finish_reason, choice.native_finish_reason) == ("length", "repetition")


def test_the_clients_own_stream_reader(server):
    request = {"model": "any", "messages": user("What is the weather in Quito?")}
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    with server.client() as client, client.chat.completions.stream(**request, tools=[strict]) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.parsed_arguments == {"city": "Quito"}


def test_running_usage(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    with server.client() as client:
        stream = client.chat.completions.create(model="any", messages=user(STORY), stream=True, stream_options=options)
        usages = [chunk.usage for chunk in stream]
    counts = [usage.completion_tokens for usage in usages]
    assert counts == sorted(counts)
    assert {usage.prompt_tokens for usage in usages} == {server.post("/tokenize", messages=user(STORY))["count"]}


@each_family
def test_text_completions(shared_server, family):
    server = shared_server(family)
    tokens = server.post("/tokenize", messages=user(STORY))["tokens"]
    story = chat(server, user(STORY), max_completion_tokens=40).choices[0].message.content
    request = {"model": "any", "prompt": tokens, "max_tokens": 40, "seed": 3, "logprobs": 2}
    with server.client() as client:
        [choice] = client.completions.create(**request).choices
        # The client's type demands a finish reason even of a chunk, which OpenAI's own chunks lack.
        lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
        pieces = [chunk.choices[0] for chunk in lenient.completions.create(**request, stream=True)]
    assert choice.text == "".join(piece.text for piece in pieces) == story
    assert choice.finish_reason == pieces[-1].finish_reason == "length"
    for field, whole in choice.logprobs:
        assert [item for piece in pieces for item in getattr(piece.logprobs, field)] == whole
    scored = choice.logprobs
    for token, offset, top in zip(scored.tokens, scored.text_offset, scored.top_logprobs, strict=True):
        assert token.startswith("bytes:") or story.startswith(token, offset)
        assert token in top
        assert len(top) in (2, 3)


def test_prompt_lists_and_echo(server):
    prompts = ["One night", "The road was"]
    with server.client() as client:

        def texts(prompt, **request):
            reply = client.completions.create(model="any", prompt=prompt, max_tokens=6, **request)
            assert [choice.index for choice in reply.choices] == list(range(len(reply.choices)))
            return [choice.text for choice in reply.choices]

        first, second = (texts(prompt)[0] for prompt in prompts)
        assert texts(prompts, n=2, best_of=2, suffix="") == [first, first, second, second]
        ids = [server.post("/tokenize", prompt=prompt)["tokens"] for prompt in prompts]
        assert texts(ids, echo=True) == texts(prompts, echo=True) == [prompts[0] + first, prompts[1] + second]
        for wrong in ({"suffix": "."}, {"best_of": 3}):
            with pytest.raises(openai.BadRequestError) as caught:
                texts(prompts, **wrong)
            assert caught.value.param == next(iter(wrong))
        for wrong in ([], [[]], [1, "a"], ["a", 1], [10**6], 5, ["a"] * 129):
            with pytest.raises(openai.BadRequestError, match="prompt"):
                texts(wrong, echo=True)


def test_echo_scores_the_prompt_as_it_was_generated(server):
    route, common = "/v1/completions", {"logprobs": 2, "return_token_ids": True}
    [written] = server.post(route, prompt="One night", max_tokens=40, ignore_eos=True, **common)["choices"]
    start, tokens = len(written["prompt_token_ids"]), written["prompt_token_ids"] + written["token_ids"]
    for chunking in ({}, {"prefill_step_size": 7}):
        request = {"prompt": tokens, "max_tokens": 0, "echo": True} | common | chunking
        reply = server.post(route, **request)
        [choice], scored = reply["choices"], reply["choices"][0]["logprobs"]
        assert (reply["usage"]["completion_tokens"], choice["finish_reason"]) == (0, "length")
        assert scored["token_logprobs"][0] is scored["top_logprobs"][0] is None
        for name in ("tokens", "token_logprobs", "top_logprobs"):
            assert scored[name][start:] == written["logprobs"][name]
        for token, offset in zip(scored["tokens"], scored["text_offset"], strict=True):
            assert token.startswith("bytes:") or choice["text"].startswith(token, offset)
        with server.send(route, request | {"stream": True}) as connection:
            [chunk] = events(connection.getresponse())
        assert chunk["choices"][0]["logprobs"] == scored

    [choice] = server.post(route, prompt=tokens, max_tokens=1, prompt_logprobs=2)["choices"]
    assert choice["prompt_logprobs"] == scored["token_logprobs"]
    assert [len(top) for top in choice["prompt_top_logprobs"][1:]] == [2] * (len(tokens) - 1)
    assert server.post(route, prompt="One night", max_tokens=0, echo=True)["choices"][0]["text"] == "One night"


def test_echo_offsets_leave_out_an_added_token(serve, models, tmp_path):
    folder = shutil.copytree(models / "gemma4", tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", tokenizer.token_to_id("<bos>"))]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    with serve(folder) as server:
        request = {"prompt": "One night the", "max_tokens": 2, "echo": True, "logprobs": 0}
        [choice] = server.post("/v1/completions", **request)["choices"]
    scored = choice["logprobs"]
    assert scored["tokens"][0] == "<bos>"
    for token, offset in zip(scored["tokens"][1:], scored["text_offset"][1:], strict=True):
        assert choice["text"].startswith(token, offset)


def test_equal_prompts_without_a_seed_get_different_ones(server):
    choices = server.post("/v1/completions", prompt=["One"] * 3, n=2, max_tokens=1)["choices"]
    assert len({choice["seed"] for choice in choices}) == 6


def test_other_engines_fields(server):
    request = {"messages": user(STORY), "max_tokens": 8, "seed": 1}
    harmless = {"cache_prompt": True, "keep_alive": "5m", "typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5}
    harmless |= {"use_beam_search": False, "bad_words": [], "continue_final_message": False, "suffix": None}
    assert server.post(CHAT, **request, **harmless)["choices"] == server.post(CHAT, **request)["choices"]
    assert server.post(CHAT, messages=user(STORY), vllm_xargs={"max_tokens": 3})["usage"]["completion_tokens"] == 3
    for field, value in {"typical_p": 0.5, "mirostat": 2, "bad_words": ["a"], "repeat_penalty": 1.1}.items():
        assert server.fetch(CHAT, request | {field: value}).json["error"]["param"] == field


def test_cache_salt_keeps_prefixes_apart(server):
    def cached(salt):
        reply = server.post(CHAT, messages=user("Salt. " + STORY * 8), max_tokens=1, cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached(salt) for salt in ("a", "b", "a", None)] == [False, False, True, False]


def test_thought_tokens_are_told_apart(server):
    reply = chat(server, user("What is 6 plus 9?"), logprobs=True)
    [choice] = reply.choices
    thought = [token.token for token in choice.logprobs.content if token.part == "reasoning"]
    answer = [token.token for token in choice.logprobs.content if token.part == "content"]
    assert choice.message.reasoning_content in "".join(thought)
    assert "".join(answer[:-1]).strip() == choice.message.content
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(thought)
    assert {"refusal"} <= choice.message.model_fields_set & choice.logprobs.model_fields_set


def test_prediction(server):
    story = chat(server, user(STORY)).choices[0].message.content
    reply = chat(server, user(STORY), prediction={"type": "content", "content": story})
    assert reply.choices[0].message.content == story
    details = reply.usage.completion_tokens_details
    assert details.accepted_prediction_tokens == reply.stats["accepted_prediction_tokens"] > 0
    assert details.rejected_prediction_tokens == reply.stats["rejected_prediction_tokens"]


def test_suffix_and_named_tokens_reach_the_engine(shared_server):
    server = shared_server("nemotron")
    request = {"prompt": "One night", "max_tokens": 4, "generation_mode": "diffusion", "logprob_token_ids": [300, 301]}
    first, second = (server.post("/v1/completions", **request, suffix=text)["choices"][0] for text in (" ran.", "?"))
    named = {server.post("/detokenize", tokens=[token])["prompt"] for token in (300, 301)}
    assert named <= first["logprobs"]["top_logprobs"][0].keys()
    assert first["logprobs"]["token_logprobs"] != second["logprobs"]["token_logprobs"]


def test_constraints_and_prefill_reach_the_engine(server):
    def text(**fields):
        return server.post("/v1/completions", prompt="One night", max_tokens=16, **fields)["choices"][0]["text"]

    assert text(regex="[0-9]{3}").isdigit()
    assert text(structured_outputs={"choice": ["yes", "no"]}) in ("yes", "no")
    assert text(continue_final_message=False) == text()  # vllm-router adds it to every request.
    messages = [*user("Count from 3 to 9."), {"role": "assistant", "content": "3, 4,"}]
    reply = chat(server, messages, extra_body={"continue_final_message": True, "add_generation_prompt": False})
    assert reply.choices[0].message.content == " 5, 6, 7, 8, 9."


def test_models_and_tokens(server):
    with server.client() as client:
        [model] = client.models.list().data
        assert client.models.retrieve(model.id) == model
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("another")
    assert {"plain", "ngram", "dflash"} <= set(model.methods)
    tokenized = server.post("/tokenize", model=model.id, prompt=STORY)
    assert (tokenized["count"], tokenized["max_model_len"]) == (len(tokenized["tokens"]), 4096)
    assert server.post("/detokenize", model=model.id, tokens=tokenized["tokens"]) == {"prompt": STORY}
    assert server.post("/tokenize", prompt="owl " * 5000)["count"] > 4096
    for wrong in ([-1], [1.5], [2**40], [2**63], "1", None):
        assert server.fetch("/detokenize", {"tokens": wrong}).json["error"]["param"] == "tokens"


def test_template_variables_of_client_and_operator_are_merged(serve, models, tmp_path):
    folder = shutil.copytree(models / "qwen3", tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ a }} {{ b }} {{ enable_thinking }}")
    with serve(folder, "--enable-thinking", "--chat-template-kwargs", '{"a": 1, "b": 2}') as server:

        def rendered(**fields):
            tokens = server.post("/tokenize", messages=user("Hi"), **fields)["tokens"]
            return server.post("/detokenize", tokens=tokens)["prompt"]

        assert rendered() == rendered(reasoning_effort="low") == "1 2 True"
        assert rendered(chat_template_kwargs={"b": 3, "enable_thinking": False}) == "1 3 False"


def test_flags_set_defaults(serve, models):
    with serve(models / "qwen3", "--max-tokens", 5, "--no-enable-thinking", "--served-model-name", "mine") as server:
        reply = server.post(CHAT, messages=user(STORY), max_tokens=None)
        assert (reply["model"], reply["usage"]["completion_tokens"]) == ("mine", 5)
        assert server.post("/v1/completions", prompt="One", max_tokens=7.0)["usage"]["completion_tokens"] == 7
