"""A peer: passes at Nemotron 8B's shape in plain PyTorch, on random BF16 weights under a CUDA graph. Prints JSON."""

import argparse
import json
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

HIDDEN, INTERMEDIATE, LAYERS, VOCABULARY = 4096, 14336, 34, 131072
HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
CONTEXT, ROWS, PREFILL = 1024, (1, 16, 32), 2048

Layer = tuple[torch.Tensor, ...]


def random(*shape: int) -> torch.Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(0, 0.02)


def graph_ms(work: Callable[[], object], repeats: int) -> float:
    for _ in range(3):
        work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    times: list[float] = []
    for _ in range(repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        torch.cuda.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times)


def rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def block(x: torch.Tensor, layer: Layer, cos: torch.Tensor, sin: torch.Tensor, context: int) -> torch.Tensor:
    """Rows after a context attend without a mask, which lets PyTorch use its fastest kernel."""
    gain, qkv, out, gate_up, down, keys, values = layer
    rows = x.shape[0]
    end = context + rows
    heads = F.linear(F.rms_norm(x, (HIDDEN,), gain), qkv).view(1, rows, -1, HEAD_SIZE).transpose(1, 2)
    q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)
    keys[:, :, context:end] = rope(k, cos, sin)
    values[:, :, context:end] = v
    attended = F.scaled_dot_product_attention(
        rope(q, cos, sin), keys[:, :, :end], values[:, :, :end], is_causal=context == 0, enable_gqa=True
    )
    x = x + F.linear(attended.transpose(1, 2).reshape(rows, -1), out)
    gate, up = F.linear(F.rms_norm(x, (HIDDEN,), gain), gate_up).chunk(2, -1)
    return x + F.linear(F.silu(gate) * up, down)


def random_layer(gain: torch.Tensor) -> Layer:
    attention = random((HEADS + 2 * KV_HEADS) * HEAD_SIZE, HIDDEN), random(HIDDEN, HEADS * HEAD_SIZE)
    mlp = random(2 * INTERMEDIATE, HIDDEN), random(HIDDEN, INTERMEDIATE)
    return gain, *attention, *mlp, *(random(1, KV_HEADS, PREFILL, HEAD_SIZE) for _ in range(2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="also with torch.compile, which is slow to start")
    arguments = parser.parse_args()

    torch.set_grad_enabled(False)
    gain = random(HIDDEN).fill_(1)
    layers = [random_layer(gain) for _ in range(LAYERS)]
    head = random(VOCABULARY, HIDDEN)

    def forward(step: Callable[..., torch.Tensor], x: torch.Tensor, angles: Layer, context: int) -> None:
        for layer in layers:
            x = step(x, layer, *angles, context)
        F.linear(F.rms_norm(x if context else x[-1:], (HIDDEN,), gain), head).argmax(-1)

    def pass_ms(step: Callable[..., torch.Tensor], rows: int, context: int) -> float:
        angles = random(rows, HEAD_SIZE // 2), random(rows, HEAD_SIZE // 2)
        return graph_ms(partial(forward, step, random(rows, HIDDEN), angles, context), 20 if context else 5)

    steps = {"graph": block} | ({"compiled": torch.compile(block, dynamic=False)} if arguments.compile else {})
    times = {
        name: {"passes": {rows: pass_ms(step, rows, CONTEXT) for rows in ROWS}, "prefill": pass_ms(step, PREFILL, 0)}
        for name, step in steps.items()
    }
    print(json.dumps({"device": torch.cuda.get_device_name(), "version": torch.__version__, "ms": times}))


if __name__ == "__main__":
    main()
