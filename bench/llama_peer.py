"""A peer: llama.cpp, through the C interface that the llama-cpp-python package binds.

pip builds that package from source for this processor. LLAMA_CPP_LIB_PATH names another build of the same version.
"""

import argparse
import ctypes
import logging
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import llama_cpp as llama
import numpy as np
from gguf_files import write_smollm

SMOLLM_SIZES = ("135M", "360M", "1.7B")
VERSION = f"llama-cpp-python {llama.__version__}"

# llama.cpp's usual Q4_0 file keeps the head in more bits. The pure one has 4.5 bits a weight throughout, as int4 does.
FILE_TYPES = {
    "Q8_0": (llama.LLAMA_FTYPE_MOSTLY_Q8_0, False),
    "Q4_0": (llama.LLAMA_FTYPE_MOSTLY_Q4_0, False),
    "pure Q4_0": (llama.LLAMA_FTYPE_MOSTLY_Q4_0, True),
    "Q4_K_M": (llama.LLAMA_FTYPE_MOSTLY_Q4_K_M, False),
}

logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
llama.llama_backend_init()


def add_threads_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="for both engines")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_threads_flag(parser)
    parser.add_argument("--gguf", type=Path, help="the folder that keeps converted models (default: gguf in --build)")


def converted_path(arguments: argparse.Namespace, name: str) -> Path:
    folder: Path = arguments.gguf or arguments.build / "gguf"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name.replace(" ", "-")


def gguf_file(arguments: argparse.Namespace, name: str, write_bf16: Callable[[Path], None], kind: str) -> Path:
    """Makes the file unless an earlier run did."""
    path = converted_path(arguments, f"{name}-{kind}.gguf")
    if path.exists():
        return path
    unfinished = path.with_suffix(".part")
    if kind == "BF16":
        write_bf16(unfinished)
    else:
        options = llama.llama_model_quantize_default_params()
        options.ftype, options.pure = FILE_TYPES[kind]
        source = gguf_file(arguments, name, write_bf16, "BF16")
        if llama.llama_model_quantize(bytes(source), bytes(unfinished), ctypes.byref(options)) != 0:
            raise OSError(f"llama.cpp could not quantize {source}")
    return unfinished.rename(path)


def smollm_folder(build: Path, size: str) -> Path:
    """Has Stretto fetch the model into the Hub's cache."""
    pull = [str(build / "stretto"), "pull", f"HuggingFaceTB/SmolLM2-{size}-Instruct"]
    return Path(subprocess.check_output(pull, text=True).strip())


def smollm_file(arguments: argparse.Namespace, size: str, kind: str) -> Path:
    def write(path: Path) -> None:
        write_smollm(smollm_folder(arguments.build, size), path)

    return gguf_file(arguments, f"smollm2-{size.lower()}", write, kind)


class Model:
    """One sequence of up to `context` tokens, with llama.cpp's defaults for all else."""

    def __init__(self, file: Path, threads: int, context: int) -> None:
        self.model = llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params())
        if not self.model:
            raise OSError(f"llama.cpp could not load {file}")
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = context, threads, threads
        self.context = llama.llama_init_from_model(self.model, options)
        self.vocabulary = llama.llama_model_get_vocab(self.model)
        self.batch = llama.llama_batch_init(context, 0, 1)

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        llama.llama_batch_free(self.batch)
        llama.llama_free(self.context)
        llama.llama_model_free(self.model)

    def tokenize(self, text: str) -> list[int]:
        data = text.encode()
        tokens = (llama.llama_token * len(data))()
        return list(tokens[: llama.llama_tokenize(self.vocabulary, data, len(data), tokens, len(data), False, True)])

    def decode(self, tokens: Sequence[int], position: int, scored: int) -> float:
        """Runs the tokens from `position` on, with logits for the last `scored`. Returns its seconds."""
        llama.llama_memory_seq_rm(llama.llama_get_memory(self.context), 0, position, -1)
        batch = self.batch
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens):
            batch.token[i], batch.pos[i], batch.logits[i] = token, position + i, i >= len(tokens) - scored
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
        started = time.perf_counter()
        if llama.llama_decode(self.context, batch) != 0:
            raise OSError("llama.cpp could not decode")
        llama.llama_synchronize(self.context)
        return time.perf_counter() - started

    def fill(self, tokens: int) -> None:
        """Puts so many tokens in the cache. llama.cpp aborts on more than its batch size at once."""
        step = llama.llama_n_batch(self.context)
        for position in range(0, tokens, step):
            self.decode(range(position, min(position + step, tokens)), position, 1)

    def logits(self, rows: int) -> np.ndarray:
        shape = rows, llama.llama_vocab_n_tokens(self.vocabulary)
        return np.ctypeslib.as_array(llama.llama_get_logits(self.context), shape).copy()

    def median_ms(self, rows: int, position: int, scored: int, warm_up: int, repeats: int) -> float:
        times = [self.decode(range(100, 100 + rows), position, scored) for _ in range(warm_up + repeats)]
        return statistics.median(times[warm_up:]) * 1e3
