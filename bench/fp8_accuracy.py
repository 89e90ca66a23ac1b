#!/usr/bin/env python3
"""Prints what `--activations fp8` and `--kv-cache fp8` cost in accuracy, without a GPU.

transformers runs a Llama-style checkpoint in F32 on the CPU, with the roundings that the GPU makes put in at the same
places. Each variant's whole distribution is compared with the unrounded model's, at every position of a text. Needs
PyTorch and transformers.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import ROOT, Cell, table

WINDOW = 512
LARGEST = 448  # Of FP8.
VARIANTS = {
    "BF16": set(),
    "`--kv-cache fp8`": {"kv"},
    "`--quantize fp8`": {"weights"},
    "and `--activations fp8`": {"weights", "activations"},
    "and `--kv-cache fp8`": {"weights", "activations", "kv"},
}


def to_fp8(x: Any, power_of_two: bool = False) -> Any:
    """Rounds each row under a scale of its own."""
    scale = (x.abs().amax(-1, keepdim=True) / LARGEST).clamp_min(2.0**-100)
    if power_of_two:
        scale = scale.log2().ceil().exp2()
    return (x / scale).clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn).float() * scale


def attend_to_fp8(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> Any:
    attend = transformers.AttentionInterface()["sdpa"]
    return attend(module, query, to_fp8(key, power_of_two=True), to_fp8(value, power_of_two=True), mask, **options)


def load(name: str, rounded: set[str]) -> Any:
    attention = "fp8_kv" if "kv" in rounded else "sdpa"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation=attention)
    if "weights" in rounded:
        for weight in model.parameters():
            if weight.ndim == 2:
                weight.copy_(to_fp8(weight))
    if "activations" in rounded:
        # The head is not among the layers, and keeps its rows.
        for module in model.model.layers.modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(lambda _, inputs: to_fp8(inputs[0].bfloat16().float()))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=ROOT / "LICENSE")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    transformers.AttentionInterface.register("fp8_kv", attend_to_fp8)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer.encode(arguments.text.read_text(), add_special_tokens=False))
    windows = tokens.unfold(0, WINDOW, WINDOW)
    following = windows[:, 1:].reshape(-1, 1)

    rows: list[list[Cell]] = []
    exact = None
    for name, rounded in VARIANTS.items():
        model = load(arguments.model, rounded)
        rough = torch.cat([model(window[None], use_cache=False).logits[0, :-1].log_softmax(-1) for window in windows])
        exact = rough if exact is None else exact
        divergence = torch.nn.functional.kl_div(rough, exact, reduction="batchmean", log_target=True)
        agreement = (exact.argmax(-1) == rough.argmax(-1)).float().mean()
        perplexity = float((-rough.gather(1, following).mean()).exp())
        rows.append([name, f"{divergence:.5f}", f"{agreement:.1%}", perplexity, len(following)])
    print(
        table(arguments.model, ["Variant", "KL divergence, nats", "Top-1 agreement", "Perplexity", "Positions"], rows),
        end="",
    )


if __name__ == "__main__":
    main()
