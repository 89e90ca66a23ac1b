import asyncio
import importlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy
import pydantic
import pytest
from PIL import Image

COUNT, COUNTED = "Count from 3 to 9.", "3, 4, 5, 6, 7, 8, 9."
STORY = "Tell a long story about Chen the owl in Quito."


@pytest.fixture(scope="module")
def stretto(build_dir):
    if not list((build_dir / "python" / "stretto").glob("_core*")):
        pytest.skip("the module was not built: it needs Python's headers")
    sys.path.insert(0, str(build_dir / "python"))
    return importlib.import_module("stretto")


@pytest.fixture(scope="module")
def model(stretto, models):
    with stretto.load(models / "nemotron", device="cpu", threads=1) as engine:
        yield engine


def test_generate_takes_each_kind_of_input(model):
    result = model.generate(COUNT, top_logprobs=2, id=[7])
    assert (result.text, result.finish_reason, result.id) == (COUNTED, "stop", [7])
    assert result.top_logprobs[0][result.token_ids[0]] == result.logprobs[0]
    assert model.generate([{"role": "user", "content": COUNT}]).text == COUNTED
    assert model.generate(prompt_token_ids=numpy.array(result.prompt_token_ids)).text == COUNTED
    assert model.generate(COUNT, logit_bias={numpy.int64(17): 100}, max_tokens=2).token_ids == [17, 17]
    assert model.info["family"] == "nemotron_labs_diffusion"


def test_a_stream_gives_frames_and_adds_up_to_its_result(model):
    stream = model.stream(STORY, generation_mode="diffusion", draft_frames=True)
    events = list(stream)
    assert "".join(event.text for event in events) == stream.result().text
    frames = [event.frame for event in events if event.frame]
    assert {span.settled for frame in frames for span in frame.spans} == {True, False}
    assert (frames[0].step, frames[0].total_steps) == (0, 32)


def test_a_batch_keeps_its_order(model):
    results = model.batch([STORY, {"messages": [{"role": "user", "content": COUNT}], "max_tokens": 50}], max_tokens=3)
    assert len(results[0].token_ids) == 3
    assert results[1].text == COUNTED


def test_a_batch_fits_a_short_queue_and_names_a_wrong_request(stretto, models):
    with stretto.load(models / "qwen3", threads=1, parallel=1, max_queue=2) as small:
        assert len(small.batch(["Hi"] * 40, max_tokens=20)) == 40
        with pytest.raises(stretto.InvalidArgumentError, match="request 1: top_p is 7"):
            small.batch(["Hi", {"prompt": "One", "top_p": 7}])
        with pytest.raises(stretto.InvalidArgumentError, match="a list of requests"):
            small.batch("Hi")
        streams = []
        with pytest.raises(stretto.BusyError):
            for _ in range(10):
                streams.append(small.stream("Hi", ignore_eos=True))


def test_errors_name_their_cause(stretto, model, tmp_path):
    with pytest.raises(ValueError, match="did you mean temperature"):
        model.generate(COUNT, temprature=1)
    with pytest.raises(stretto.InvalidArgumentError, match="type object"):
        model.generate(COUNT, stop=object())
    with pytest.raises(stretto.InvalidArgumentError, match="the class Path is not a Pydantic model"):
        model.generate(COUNT, response_format=Path)
    with pytest.raises(stretto.Error, match=r"config\.json"):
        stretto.load(tmp_path)


def test_other_threads_run_while_it_waits_and_ctrl_c_stops_it(stretto, models):
    engine = stretto.load(models / "qwen3", device="cpu", threads=1, parallel=1)
    ahead = [engine.stream(STORY, ignore_eos=True) for _ in range(500)]  # Minutes of work.
    waiting = engine.stream(COUNT)
    # The timer's thread runs only if the wait releases the GIL.
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        waiting.result()
    assert (waiting.result().finish_reason, waiting.result().token_ids) == ("cancelled", [])
    ahead.clear()
    assert engine.generate(COUNT).text == COUNTED


def test_a_cancelled_stream_keeps_what_it_has(model):
    stream = model.stream(STORY, ignore_eos=True, draft_kind="none")
    first = next(stream)
    stream.cancel()
    assert stream.result().finish_reason == "cancelled"
    assert stream.result().text.startswith(first.text)


@pytest.mark.usefixtures("stretto")
def test_the_python_example(build_dir, models):
    example = Path(__file__).resolve().parents[2] / "examples" / "stream.py"
    environment = os.environ | {"PYTHONPATH": str(build_dir / "python")}
    output = subprocess.check_output([sys.executable, example, models / "qwen3"], text=True, env=environment)
    assert output.startswith(COUNTED + "\n")


ENDLESS = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "draft_kind": "none"}


def test_asyncio_gives_the_same_replies_at_once(model):
    async def main():
        results = await asyncio.gather(*(model.agenerate(COUNT) for _ in range(40)))
        async with model.astream(COUNT) as stream:
            return results, [event.text async for event in stream], await stream.result()

    results, pieces, result = asyncio.run(main())
    assert {result.text for result in results} == {"".join(pieces), result.text} == {COUNTED}


def test_asyncio_raises_refusals_and_timeouts_and_cancels(stretto, model):
    async def main():
        with pytest.raises(stretto.InvalidArgumentError, match="top_p"):
            await model.agenerate(COUNT, top_p=2)
        with pytest.raises(TimeoutError):
            await model.agenerate(timeout=0, **ENDLESS)

        stream = model.astream(**ENDLESS)
        task = asyncio.create_task(stream.result())
        await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return await stream.result()

    assert asyncio.run(main()).finish_reason == "cancelled"


def test_as_completed_keeps_the_others_when_one_is_wrong(stretto, model):
    ended = list(model.as_completed([ENDLESS, {"prompt": "a", "top_p": 2}, COUNT]))
    assert ended[0][0] == 1, "the refusal should not wait for the long reply before it"
    long, wrong, short = (outcome for _, outcome in sorted(ended, key=lambda pair: pair[0]))
    assert isinstance(wrong, stretto.InvalidArgumentError)
    assert (len(long.token_ids), short.text) == (1000, COUNTED)


def test_tokenize_and_detokenize(stretto, model):
    assert model.tokenize(COUNT) == model.generate(COUNT, max_tokens=1).prompt_token_ids
    for text in ("", "Chen 東京 🦉\0", " lantern" * 50 + "<|im_start|>" * 50):
        assert model.detokenize(numpy.array(model.tokenize(prompt=text), int)) == text
    for token in (-1, 5000, 2**40):
        with pytest.raises(stretto.InvalidArgumentError, match="outside the vocabulary"):
            model.detokenize([token])


def test_events_carry_log_probabilities(model):
    with model.stream(COUNT, top_logprobs=2, prompt_logprobs=1) as stream:
        events = list(stream)
        result = stream.result()
    assert [value for event in events for value in event.logprobs] == result.logprobs
    assert [top for event in events for top in event.top_logprobs] == result.top_logprobs
    assert [top and len(top) for top in result.prompt_top_logprobs] == [None] + [1] * len(result.prompt_logprobs[1:])


def test_options_and_statistics_are_typed(stretto, model):
    assert stretto.Options.__annotations__["temperature"] == float | None
    for mode in ("linear_speculative", "diffusion"):
        for name, value in model.generate(COUNT, generation_mode=mode).stats.items():
            assert type(value) is stretto.Statistics.__annotations__[name], name


def test_a_pydantic_model_is_a_response_format(model):
    class Animal(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=8)
        tame: bool

    Animal.model_validate_json(model.generate("Write JSON for Ada the fox.", response_format=Animal).text)


def test_pil_images_are_parts_of_a_message(stretto, models):
    red, blue = Image.new("RGB", (96, 96), "red"), Image.new("RGBA", (96, 96), "blue")
    options = {"max_tokens": 4, "max_denoising_steps": 1, "seed": 1, "logprobs": True}
    with stretto.load(models / "diffusion-gemma", device="cpu", threads=1) as engine:
        parts = [{"type": "image", "image": red}, {"type": "text", "text": COUNT}]
        chats = [[red, COUNT], [{"role": "user", "content": parts}], [blue, COUNT]]
        short, long, other = (result.logprobs for result in engine.batch(chats, **options))
        assert engine.tokenize(red) == engine.tokenize([red])
    assert short == long != other
