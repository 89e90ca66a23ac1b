import importlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy
import pytest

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
