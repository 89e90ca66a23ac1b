"""The C ABI and the C++ source interface of the first release."""

import json
import subprocess
from ctypes import CDLL, CFUNCTYPE, POINTER, Structure, byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

OK, DONE, TIMEOUT, INVALID_ARGUMENT, BUSY, FAILURE = 0, 1, 2, -1, -2, -3


class Event(Structure):
    _fields_ = (("text", c_char_p), ("text_size", c_size_t), ("json", c_char_p))


def test_the_cpp_interface(build_dir, models, tmp_path):
    line = [build_dir / "tests" / "released_cpp", models / "qwen3", tmp_path / "int8"]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_the_c_abi(build_dir, models):
    """It goes by symbols, numbers and layouts, as a program that was compiled with the old header does."""
    c = CDLL(str(build_dir / "libstretto.so.0"))
    for name in ("stretto_version", "stretto_last_error", "stretto_engine_info"):
        getattr(c, name).restype = c_char_p
    assert c.stretto_api_version() == 1
    assert c.stretto_version().count(b".") == 2

    engine = c_void_p()
    progress = CFUNCTYPE(c_int, c_void_p, c_char_p, c_uint64, c_uint64)(lambda *_: 0)

    def open_engine(**options):
        return c.stretto_engine_open(json.dumps(options).encode(), progress, None, byref(engine))

    assert open_engine(model=str(models / "qwen3"), threads=-1) == INVALID_ARGUMENT
    assert b"threads" in c.stretto_last_error()
    assert open_engine(model=str(models / "qwen3"), cache_bytes=2**60) == FAILURE
    options = {"draft_model": None, "revision": None, "device": "cpu", "threads": 1, "quantize": "none"}
    options |= {"max_context": 0, "parallel": 1, "max_queue": 1, "cache_bytes": 10**8, "prefix_cache": True}
    assert open_engine(model=str(models / "qwen3"), **options) == OK
    assert json.loads(c.stretto_engine_info(engine))["family"] == "qwen3"

    def submit(**request):
        generation = c_void_p()
        return c.stretto_submit(engine, json.dumps(request).encode(), byref(generation)), generation

    status, generation = submit(messages=[{"role": "user", "content": "Count from 3 to 5."}])
    assert status == OK
    event, text = POINTER(Event)(), b""
    while (status := c.stretto_next(generation, -1, byref(event))) == OK:
        assert len(event.contents.text) == event.contents.text_size
        assert json.loads(event.contents.json).keys() >= {
            "text",
            "reasoning_content",
            "tool_calls",
            "token_ids",
            "frame",
        }
        text += event.contents.text
    assert (status, text) == (DONE, b"3, 4, 5.")
    result = c_char_p()
    assert c.stretto_result(generation, byref(result)) == OK
    assert json.loads(result.value)["text"] == "3, 4, 5."
    c.stretto_generation_free(generation)

    # One runs, one waits, and there is no room for the third.
    long = [submit(prompt="a", max_tokens=4000, ignore_eos=True, draft_kind="none") for _ in range(3)]
    assert long[0][0] == OK
    assert BUSY in [status for status, _ in long]
    while (status := c.stretto_next(long[0][1], 0, byref(event))) == OK:
        pass
    assert status == TIMEOUT
    for _, generation in long:
        c.stretto_cancel(generation)
        c.stretto_generation_free(generation)
    c.stretto_engine_close(engine)
