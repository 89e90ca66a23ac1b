"""The replies that mlx-vlm, diffusers and SGLang give on a random LLaDA2. Run this to store them for the quick tests.

mlx-vlm runs its own model. The other two only supply their rules, and take their logits from numpy_llada2.
"""

import importlib.util
import json
import runpy
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from numpy_llada2 import DELETE, MASK, SPLIT, chatterer

STORED = Path(__file__).parent.parent / "data" / "llada2-rules.jsonl"


def load_in_mlx(model, folder):
    from mlx_vlm.utils import load_model

    return load_model(model.write(folder, np.float32)).language_model


def by_mlx_vlm(model, request):
    """It cuts `steps` to `gen_length`, and counts the passes that edit against them, so both are set high."""
    import mlx.core as mx

    options = {key: request[key] for key in ("block_length", "threshold", "editing_threshold", "max_post_steps")}
    prompt = mx.array([request["prompt_token_ids"]])
    options |= {"on_block": lambda reply: len(reply) < request["max_tokens"]}
    reply = model.generate(prompt, gen_length=64, steps=64, stability_steps=1, **options)
    return reply[0].tolist()[: request["max_tokens"]]


class Logits(torch.nn.Module):
    def __init__(self, model, block):
        super().__init__()
        self.logits, self.block, self.device = model.logits, block, torch.device("cpu")

    def forward(self, ids, **_):
        return SimpleNamespace(logits=torch.from_numpy(self.logits(ids[0].tolist(), self.block))[None])


def by_diffusers(model, request):
    """With editing, it needs a step to spare, and it runs one post step more than it is told to."""
    from diffusers import BlockRefinementScheduler, LLaDA2Pipeline

    block, edits = request["block_length"], request["editing_threshold"] is not None
    pipeline = LLaDA2Pipeline(Logits(model, block), BlockRefinementScheduler())
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(
        input_ids=torch.tensor(request["prompt_token_ids"]), gen_length=request["max_tokens"], block_length=block,
        num_inference_steps=block + 1 if edits else request["steps"], threshold=request["threshold"],
        editing_threshold=request["editing_threshold"], max_post_steps=request["max_post_steps"] - 1,
        mask_token_id=MASK, eos_early_stop=False, output_type="seq",
    ).sequences[0].tolist()  # fmt: skip


class SglangBase:
    def __init__(self, config):
        self.block_size, self.mask_id, self.fdfo = config.block_size, MASK, False

    def _prompt_mask(self, batch):
        return batch.dllm_prompt_mask


def by_sglang(model, request):
    """Its algorithms are loaded alone, since the rest of it needs a GPU."""
    file = "joint_threshold_indel.py" if "delete_token_id" in model.config else "joint_threshold.py"
    folder = Path(importlib.util.find_spec("sglang").origin).parent / "srt" / "dllm" / "algorithm"
    stub = mock.Mock(DllmAlgorithm=SglangBase, is_npu=lambda: False)
    names = ("dllm.algorithm.base", "dllm.config", "model_executor.forward_batch_info", "utils")
    with mock.patch.dict(sys.modules, {f"sglang.srt.{name}": stub for name in names}):
        algorithm_class = runpy.run_path(str(folder / file))["Algorithm"]

    block, tokens = request["block_length"], list(request["prompt_token_ids"])
    settings = {"threshold": request["threshold"], "edit_threshold": request["editing_threshold"]}
    settings["max_post_edit_steps"] = request["max_post_steps"]
    algorithm = algorithm_class(
        SimpleNamespace(block_size=block, algorithm_config=settings, delete_token_id=DELETE, split_token_id=SPLIT)
    )
    end = len(tokens) + request["max_tokens"]
    while len(tokens) < end:
        start = len(tokens) - len(tokens) % block
        ids = torch.tensor((tokens[start:] + [MASK] * block)[:block])
        batch = SimpleNamespace(batch_size=1, input_ids=ids, dllm_prompt_mask=(ids != MASK)[None])
        states, done = algorithm.init_step_state(batch), False
        while not done:
            (done,) = algorithm.step(
                batch, torch.from_numpy(model.logits(tokens[:start] + ids.tolist(), block)), states
            )
        tokens[start:] = ids.tolist()
    return tokens[len(request["prompt_token_ids"]) : end]


def make_cases(folder):
    plain, indel = {}, {"delete_token_id": DELETE, "split_token_id": SPLIT}
    model = chatterer()
    filling = [(0.95, None, 16), (0.5, None, 16)]
    editing = [(0.7, 0.5, 16), (0.9, 0.8, 2)]
    speedy = [(0.5, 0, 16), (0.5, 0, 1)]
    sources = [
        ("mlx-vlm", by_mlx_vlm, load_in_mlx(model, folder / "model"), plain, filling + editing + speedy),
        ("diffusers", by_diffusers, model, plain, filling + editing),
        ("sglang", by_sglang, model, plain, editing + speedy),
        ("sglang", by_sglang, chatterer(**indel), indel, (editing + speedy) * 2),
    ]
    rng = np.random.default_rng(0)
    for source, generate, runs, config, settings in sources:
        for block in (8, 12):
            for threshold, editing_threshold, post_steps in settings:
                prompt = rng.integers(20, 32, rng.integers(3, 20)).tolist()
                request = {"prompt_token_ids": prompt, "max_tokens": 3 * block - len(prompt) % block}
                request |= {"block_length": block, "threshold": threshold, "editing_threshold": editing_threshold}
                request |= {"max_post_steps": post_steps}
                if source == "diffusers" and editing_threshold is None:
                    request["steps"] = 5  # So that a pass must fill more than one mask.
                yield {"source": source, "config": config, "request": request, "token_ids": generate(runs, request)}


def as_lines(folder):
    return "".join(json.dumps(case, separators=(",", ":")) + "\n" for case in make_cases(folder))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        STORED.write_text(as_lines(Path(scratch)))
