"""Which GPUs a build compiles for, with stand-ins for nvcc and nvidia-smi."""

import os
import subprocess
from pathlib import Path

import pytest

MODULE = Path(__file__).resolve().parents[2] / "cmake" / "cuda.cmake"
WORKS = 'echo "release {}, V"'
TOO_NEW = '[ "$1" = --version ] && echo "release 12.0, V" || { echo "error: unsupported GNU version" >&2; exit 1; }'


@pytest.mark.parametrize(
    ("nvcc", "gpus", "flags", "outcome"),
    [
        (WORKS.format(12.4), None, [], "cuda ON 80;86-real;89-real;90a-real\n"),
        (WORKS.format(13.0), "8.9", [], "cuda ON 80;86-real;89-real;90a-real;100-real;120-real\n"),
        (WORKS.format(13.0), "9.0 8.9 9.0", ["-DSTRETTO_NATIVE=ON"], "cuda ON 90a-real;89-real\n"),
        (WORKS.format(12.4), "12.0", ["-DSTRETTO_NATIVE=ON"], "cuda ON 80\n"),
        (WORKS.format(13.0), None, ["-DCMAKE_CUDA_ARCHITECTURES=90a-real"], "cuda ON 90a-real\n"),
        (WORKS.format(13.0), None, ["-DSTRETTO_NATIVE=ON"], "cuda  \n"),
        (WORKS.format(13.0), "9.0", ["-DSTRETTO_CUDA=OFF"], "cuda OFF \n"),
        (WORKS.format(11.8), None, [], "is not CUDA 12 or later\ncuda  \n"),
        (TOO_NEW, None, [], "cannot compile: error: unsupported GNU version\ncuda  \n"),
        (TOO_NEW, None, ["-DSTRETTO_CUDA=ON"], "STRETTO_CUDA is on, but"),
    ],
)
def test_the_choice(tmp_path, nvcc, gpus, flags, outcome):
    for name, script in {"nvcc": nvcc, "nvidia-smi": f"printf '%s\\n' {gpus}" if gpus else "exit 9"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "CMakeLists.txt").write_text(f"""cmake_minimum_required(VERSION 3.25)
        project(trial NONE)
        macro(enable_language)
        endmacro()
        include({MODULE})
        message("cuda ${{STRETTO_CUDA}} ${{CMAKE_CUDA_ARCHITECTURES}}")""")
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    line = ["cmake", "-S", tmp_path, "-B", tmp_path / "build", *flags]
    assert outcome in subprocess.run(line, env=environment, capture_output=True, text=True, check=False).stderr
