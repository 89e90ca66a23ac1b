#!/usr/bin/env python3
"""Measures `stretto serve` on a GPU from outside, and prints one line of JSON.

transformers writes a checkpoint of random weights at the published widths into /dev/shm, and a test model lends its
tokenizer. Needs PyTorch, transformers and aiohttp.
"""

import argparse
import asyncio
import contextlib
import gc
import json
import random
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import torch
import transformers
import transformers_gemma
from harness import ROOT

Json = dict[str, Any]
TOKENIZER = ROOT / "tests" / "data" / "models" / "qwen3"
TOKENIZER_SIZE = 1024
PROMPT_TOKENS = 1024
REPLY_TOKENS = 256
USED_EXPERTS = 84  # About as many as DiffusionGemma's trained routers are reported to use in a layer.


@dataclass
class Workload:
    request: Json  # Without `max_tokens`, replies vary about REPLY_TOKENS.
    servers: dict[str, list[tuple[int, int]]]  # For each server's flags: clients, and the requests that each sends.
    summary: dict[str, int]  # The servers that --summary runs, each with one number of clients.


WORKLOADS = {
    "qwen3-8b": Workload(
        {},
        {
            "--draft-kind none": [(1, 4), (8, 3), (64, 3), (256, 3)],
            "--draft-kind none --quantize fp8": [(256, 3)],
            "--draft-kind none --quantize fp8 --activations fp8 --kv-cache fp8": [(256, 3)],
        },
        {"--draft-kind none": 256, "--draft-kind none --quantize fp8 --activations fp8 --kv-cache fp8": 256},
    ),
    # Four canvases of 16 steps each, as in vLLM's own benchmark. Random weights never settle sooner.
    "diffusion-gemma": Workload(
        {"max_tokens": 1024, "max_denoising_steps": 16},
        {"--quantize fp8": [(1, 3), (4, 1), (16, 1)], "--quantize fp8 --activations fp8": [(1, 3), (4, 1), (16, 1)]},
        {"--quantize fp8": 1, "--quantize fp8 --activations fp8": 16},
    ),
}


def empty_model(name: str) -> Any:
    if name == "qwen3-8b":
        sizes = {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8}
        return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes))
    return transformers.DiffusionGemmaForBlockDiffusion(transformers_gemma.published_config())


def random_tensor(module_path: str, empty: Any) -> Any:
    tensor = torch.ones(empty.shape, dtype=empty.dtype, device="cuda")
    if tensor.ndim > 1:
        tensor.normal_(0, 0.02)
    if module_path.endswith("router.proj"):
        tensor[USED_EXPERTS:] = 0
    return torch.nn.Parameter(tensor, requires_grad=False) if isinstance(empty, torch.nn.Parameter) else tensor


def write_weights(name: str, folder: Path) -> int:
    """Returns the size of the vocabulary."""
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("meta"):
        model = empty_model(name)
    model.tie_weights()
    filled: dict[Any, Any] = {}  # By the empty tensor, so that tied ones stay one.
    for path, module in model.named_modules():
        for key, empty in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if empty not in filled:
                filled[empty] = random_tensor(path, empty)
            setattr(module, key, filled[empty])
    model.save_pretrained(folder, max_shard_size="2GB")
    return int(model.config.get_text_config().vocab_size)


@contextlib.contextmanager
def checkpoint(name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as path:
        folder = Path(path)
        vocabulary = write_weights(name, folder)
        gc.collect()
        torch.cuda.empty_cache()
        for file in ("tokenizer_config.json", "chat_template.jinja"):
            shutil.copy(TOKENIZER / file, folder)
        tokenizer = json.loads((TOKENIZER / "tokenizer.json").read_text())
        known = tokenizer["model"]["vocab"]
        known.update({token["content"]: token["id"] for token in tokenizer["added_tokens"]})
        known.update({f"w{token}x": token for token in range(TOKENIZER_SIZE, vocabulary)})
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        yield folder


@contextlib.contextmanager
def server(stretto: Path, folder: Path, flags: list[str]) -> Iterator[str]:
    """Gives its address once the model is loaded."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    command = [str(word) for word in (stretto, "serve", "--model", folder, "--device", "cuda", "--port", port, *flags)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while True:
                if process.poll() is not None:
                    log.seek(0)
                    raise OSError(f"the server did not start: {log.read()}")
                with contextlib.suppress(OSError), urllib.request.urlopen(f"{address}/health", timeout=120):
                    break
                time.sleep(0.05)
            yield address
        finally:
            process.kill()


async def run_clients(address: str, clients: int, each: int, request: Json) -> Json:
    """Each client streams `each` requests in turn, with lengths from half to one and a half times the usual."""
    first_seconds, token_seconds, reply_tokens = [], [], []

    async def client(session: aiohttp.ClientSession, index: int) -> None:
        draw = random.Random(f"{clients} {index}")
        for _ in range(each):
            prompt_tokens, tokens = (
                draw.randint(usual // 2, 3 * usual // 2) for usual in (PROMPT_TOKENS, REPLY_TOKENS)
            )
            prompt = draw.choices(range(TOKENIZER_SIZE, 100000), k=prompt_tokens)
            body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0} | request
            tokens = request.get("max_tokens", tokens)
            sent, first = time.perf_counter(), 0.0
            async with session.post(
                f"{address}/v1/completions", json=body | {"model": "m", "stream": True}
            ) as response:
                async for chunk in response.content.iter_any():
                    if response.status != 200 or b'"error"' in chunk:
                        raise OSError(f"a request failed: {chunk!r}")
                    first = first or time.perf_counter()
            first_seconds.append(first - sent)
            token_seconds.append((time.perf_counter() - first) / (tokens - 1))
            reply_tokens.append(tokens)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        started = time.perf_counter()
        await asyncio.gather(*(client(session, index) for index in range(clients)))
        seconds = time.perf_counter() - started
    return {
        "clients": clients,
        "tokens_per_second": sum(reply_tokens) / seconds,
        "first_ms": 1e3 * statistics.median(first_seconds),
        "token_ms": 1e3 * statistics.median(token_seconds),
    }


def measure(stretto: Path, folder: Path, flags: str, loads: list[tuple[int, int]], request: Json) -> list[Json]:
    parallel = max(clients for clients, _ in loads)
    with server(stretto, folder, [*flags.split(), "--parallel", str(parallel)]) as address:
        return [{"flags": flags} | asyncio.run(run_clients(address, clients, each, request)) for clients, each in loads]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stretto", type=Path, help="the program")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--summary", action="store_true", help="run only the loads in gpu.py's summary")
    arguments = parser.parse_args()
    workload = WORKLOADS[arguments.workload]
    rows = []
    with checkpoint(arguments.workload) as folder:
        for flags, loads in workload.servers.items():
            if chosen := [load for load in loads if not arguments.summary or load[0] == workload.summary.get(flags)]:
                rows += measure(arguments.stretto, folder, flags, chosen, workload.request)
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
