"""`stretto quantize` as a process: its threads, and what it leaves when it is killed."""

import contextlib
import re
import shutil
import signal
import subprocess
from pathlib import Path

import numpy
import pytest
from safetensors.numpy import save_file


@pytest.fixture(scope="module")
def quantize(build_dir, models, tmp_path_factory):
    """The command line for a checkpoint that is large enough to be cut into tasks, and to be caught at work."""
    folder = shutil.copytree(models / "qwen3", tmp_path_factory.mktemp("large") / "model")
    matrix = numpy.random.default_rng(0).standard_normal((2048, 2048), numpy.float32).astype(numpy.float16)
    save_file({f"model.layers.{i}.mlp.up_proj.weight": matrix for i in range(8)}, folder / "model.safetensors")
    return lambda output: [build_dir / "stretto", "quantize", folder, "--quantize=int4", "--threads=1", "-o", output]


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc")
def test_threads_bounds_it(quantize, tmp_path):
    counts = set()
    with subprocess.Popen(quantize(tmp_path / "out")) as process:
        while process.poll() is None:
            counts.add(re.search(r"Threads:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
    assert (process.returncode, counts) == (0, {"1"})


def test_it_clears_away_a_killed_run_but_not_a_live_one(quantize, run, tmp_path):
    def staged():
        return {file.parent for file in tmp_path.glob(".out.*/config.json")}

    @contextlib.contextmanager
    def caught_at_work():
        before = staged()
        with subprocess.Popen(quantize(tmp_path / "out")) as process:
            while not (new := staged() - before):
                assert process.poll() is None
            process.send_signal(signal.SIGSTOP)
            try:
                yield new
            finally:
                process.kill()

    (tmp_path / ".out.notes").mkdir()
    with caught_at_work() as first, caught_at_work() as second:
        assert staged() == first | second
    run(quantize(tmp_path / "out"))
    assert sorted(path.name for path in tmp_path.iterdir()) == [".out.notes", "out"]
    assert not list((tmp_path / "out").glob(".*"))
