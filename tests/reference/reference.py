"""Random checkpoints that transformers writes, and the comparison of `stretto batch` with it on them.

Import this inside a test or through the `reference` fixture: it needs PyTorch, which the quick tests go without.
"""

import base64
import contextlib
import io
import os
import shutil

import numpy as np
import torch
import transformers
from PIL import Image

DEVICE = os.environ.get("STRETTO_DEVICE", "cpu")
TOP = 20  # Log-probabilities compared in each row.
LOGIT_SPREAD = 2.0
F32_TOLERANCE = 1e-3

torch.set_grad_enabled(False)
torch.backends.cudnn.allow_tf32 = False
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def stored_tensors(model):
    """What a checkpoint holds: the parameters, and buffers such as layer_scalar but not RoPE's frequencies."""
    saved = model.state_dict().keys()
    return [*model.named_parameters(), *((name, buffer) for name, buffer in model.named_buffers() if name in saved)]


def cast(model, dtype):
    for _, tensor in stored_tensors(model):
        tensor.data = tensor.data.to(dtype)


@contextlib.contextmanager
def running_in(model, dtype):
    cast(model, dtype)
    yield
    cast(model, torch.float32)


def random_values(name, tensor, model_type):
    """Values at which every tensor moves the logits. Those of transformers' own initialization leave the layers
    nearly idle, and make all norms alike."""
    noise = torch.randn_like(tensor)
    if name.endswith(("_min", "_max")):
        return (1.5 + 0.1 * noise) * (-1 if name.endswith("_min") else 1)
    if name.endswith(("bias", "A_log", "position_embedding_table")):
        return 0.5 * noise - (2 if name.endswith("A_log") else 0)
    if tensor.ndim > 1:
        is_vocabulary = "embed_tokens" in name or "lm_head" in name
        return noise.mul_((LOGIT_SPREAD if is_vocabulary else 1) / tensor.shape[-1] ** 0.5)

    values = 1 + 0.2 * noise
    if name.endswith("q_norm.weight"):  # For attention scores of spread 2; Gemma does not divide them by anything.
        values *= 2 / tensor.numel() ** 0.5 if "gemma" in model_type else 2
    if name.endswith(".norm.weight") and ".layers." not in name:  # Or a tied head would only repeat its input.
        values *= torch.randn_like(tensor).sign()
    return values - 1 if "qwen3_5" in model_type and "linear_attn" not in name else values


def random_model(model_class, config):
    """In F32, with values that BF16 holds exactly."""
    torch.manual_seed(0)
    config._experts_implementation = "eager"
    with torch.device(DEVICE):
        model = model_class(config).eval()
    for name, tensor in stored_tensors(model):
        tensor.copy_(random_values(name, tensor, config.model_type).bfloat16())
    return model


def save(model, folder, text_files, dtype=torch.bfloat16, **options):
    """`text_files` is the checkpoint whose tokenizer and chat template it gets."""
    with running_in(model, dtype):
        model.save_pretrained(folder, **options)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(text_files / name, folder)
    return folder


def random_tokens(count, vocab_size):
    return np.random.default_rng(count).integers(20, vocab_size, count).tolist()


def as_batch(tokens):
    return torch.tensor([tokens], device=DEVICE)


def random_image(width, height):
    coarse = np.random.default_rng(width).integers(0, 256, (height // 4, width // 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def chat_with_images(images):
    parts = []
    for image in images:
        file = io.BytesIO()
        image.save(file, "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        parts += [{"type": "text", "text": "Look at this."}, {"type": "image_url", "image_url": {"url": url}}]
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]}


def image_inputs(model, ids, images, budget):
    if not images:
        return {}
    processed = transformers.Gemma4ImageProcessorPil(max_soft_tokens=budget)(images, return_tensors="pt")
    return {
        "pixel_values": processed["pixel_values"].to(DEVICE),
        "image_position_ids": processed["image_position_ids"].to(DEVICE),
        "mm_token_type_ids": (ids == model.config.image_token_id).long(),
    }


def reply_logits(model, result, images=(), budget=70):
    """The logits from which each token of the reply was picked."""
    ids = as_batch(result["prompt_token_ids"] + result["token_ids"][:-1])
    inputs = image_inputs(model, ids, images, budget)
    return model(input_ids=ids, logits_to_keep=len(result["token_ids"]), **inputs).logits[0].float()


def canvas_noise(seed, position, size, vocab_size):
    def mix(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    return [mix(mix(mix(seed) + position + row)) % vocab_size for row in range(size)]


def denoising_requests(prompt, size):
    """Two requests, whose results hold the logits of the first step and of the second. The entropy bound accepts every
    row, so the second step reads the first request's tokens, whatever near-ties there were among them."""
    options = {"max_tokens": size, "seed": 7, "temperature": 0, "entropy_bound": 1e4, "t_max": 0.8}
    return [{**prompt, **options, "max_denoising_steps": steps} for steps in (1, 2)]


def denoising_logits(model, first, images=(), budget=70, self_conditioning=True):
    """The rows of both steps. `first` is the result of the first of `denoising_requests`."""
    ids = as_batch(first["prompt_token_ids"])
    text = model.config.text_config
    inputs = image_inputs(model, ids, images, budget)
    # `generate` builds the mask like this. In transformers 5.17, a bare `forward` leaves images causal.
    embeddings = torch.empty((*ids.shape, 0), dtype=model.dtype, device=DEVICE)
    inputs["attention_mask"] = model.model.encoder.create_masks_for_generate(
        text, embeddings, None, None, None, inputs.pop("mm_token_type_ids", None)
    )
    noise = canvas_noise(first["seed"], ids.shape[1], len(first["token_ids"]), text.vocab_size)
    logits = model(input_ids=ids, decoder_input_ids=as_batch(noise), **inputs).logits
    if self_conditioning:
        inputs["self_conditioning_logits"] = logits / 0.8
    second = model(input_ids=ids, decoder_input_ids=as_batch(first["token_ids"]), **inputs).logits
    return torch.cat([logits[0], second[0]])


class Comparison:
    """Stretto's largest log-probabilities in each row, against `logits()` of the model in F32.

    The CPU computes in F32, and must agree to F32_TOLERANCE everywhere. The GPU multiplies in BF16, and its yardstick
    is how far transformers itself moves in BF16: the median row may be off by 1.25 times as much as there, and the
    worst row by twice as much.
    """

    def __init__(self, model, results, logits):
        rows = [row for result in results for row in result["top_logprobs"]]
        self.model = model
        self.logits = logits
        self.ids = torch.tensor([[entry["id"] for entry in row] for row in rows], device=DEVICE)
        self.actual = torch.tensor([[entry["logprob"] for entry in row] for row in rows], device=DEVICE)
        exact = logits().log_softmax(-1)
        self.expected = exact.gather(1, self.ids)
        self.best = exact.max(-1).values

    def select(self, logits):
        return logits.log_softmax(-1).gather(1, self.ids)

    def row_errors(self, logprobs):
        return (logprobs - self.expected).square().mean(-1).sqrt()

    def bf16_bounds(self):
        with running_in(self.model, torch.bfloat16):
            errors = self.row_errors(self.select(self.logits()))
        return 1.25 * errors.median().item(), 2 * errors.max().item()

    def check(self, near_tied_experts=False):
        """A row whose last chosen expert is nearly tied with the next may go either way in BF16, and then moves far. If
        the model has such rows, only the median is bounded on the GPU."""
        errors = self.row_errors(self.actual)
        print(f"{len(errors)} rows: median error {errors.median():.2g}, worst {errors.max():.2g}")
        if DEVICE == "cpu":
            assert (self.actual - self.expected).abs().max() < F32_TOLERANCE
            return
        median, worst = self.bf16_bounds()
        print(f"allowed: median {median:.2g}, worst {worst:.2g}")
        assert errors.median() <= median
        assert near_tied_experts or errors.max() <= worst

    def check_sensitivity(self, faults):
        """Shows that each of `faults`, which maps names to functions like `logits`, would fail on the GPU too."""
        median, worst = self.bf16_bounds()
        for name, logits in faults.items():
            errors = self.row_errors(self.select(logits()))
            print(f"with {name}: median {errors.median():.2g} of {median:.2g}, worst {errors.max():.2g} of {worst:.2g}")
            assert errors.median() > median or errors.max() > worst, name
