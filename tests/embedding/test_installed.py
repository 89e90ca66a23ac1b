"""`cmake --install`, and the C++ and C examples built against what it gives."""

import json
import re
import subprocess
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
COUNTED = "3, 4, 5, 6, 7, 8, 9.\n"


def run(*line, status=0):
    done = subprocess.run(line, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def prefix(build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", build_dir, "--prefix", folder)
    return folder


@pytest.fixture(scope="module")
def examples(prefix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    run("cmake", "-S", EXAMPLES, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", folder)
    return folder


def test_the_program_needs_only_its_prefix_and_the_system(prefix, models):
    program = prefix / "bin" / "stretto"
    assert run(program, "generate", "--model", models / "qwen3", "--prompt", "Count from 3 to 9.").stdout == COUNTED
    for file in (program, prefix / "lib" / "libstretto.so"):
        places = re.findall(r"=> (\S+)", run("ldd", file).stdout)
        assert places
        assert all(place.startswith((str(prefix), "/lib", "/usr/lib")) for place in places), places


def test_no_run_path_reaches_the_current_folder(build_dir, prefix):
    for file in (build_dir / "stretto", build_dir / "libstretto.so", prefix / "bin" / "stretto"):
        (path,) = re.findall(r"R(?:UN)?PATH.*\[(.*)\]", run("readelf", "--dynamic", file).stdout)
        assert all(entry.startswith(("/", "$ORIGIN")) for entry in path.split(":")), path


def test_the_library_exports_only_its_api(prefix):
    symbols = run("nm", "--dynamic", "--defined-only", "--demangle", prefix / "lib" / "libstretto.so").stdout
    for name in ("stretto_submit", "Engine::submit", "inspect", "request_options", "write_quantized_model"):
        assert name in symbols
    assert not re.search(r"Scheduler|Tokenizer|Backend|cuda", symbols)


def test_the_cpp_example(examples, models):
    assert run(examples / "stream_cpp", models / "qwen3").stdout == COUNTED + "stop\n"
    assert "no-such-folder" in run(examples / "stream_cpp", "./no-such-folder", status=1).stderr


def test_the_c_example(examples, models):
    assert run(examples / "stream_c", json.dumps({"model": str(models / "qwen3")})).stdout == COUNTED
    assert "did you mean threads" in run(examples / "stream_c", '{"model": "m", "thread": 1}', status=1).stderr
