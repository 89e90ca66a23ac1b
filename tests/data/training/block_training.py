"""The data packing, attention and training loop that the diffusion checkpoints share.

Shapes are static, so that on a GPU a whole step replays as one CUDA graph.
"""

import json
import math
import multiprocessing
import random
import time

import corpus
import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.nn.attention import SDPBackend, sdpa_kernel

GPU = torch.cuda.device_count() > 0
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
ROW = 256
SYSTEM = ["You are a helpful assistant.", "Be brief.", ""]


def exchange(rng, family):
    """corpus.sample, but some lists to repeat hold a run of one word, which gives the repeat guard something to cut."""
    user, answer = corpus.sample(rng, family)
    if user.startswith("Repeat:") and rng.random() < 0.15:
        words = answer.split()[:6]
        at = rng.randrange(1, len(words))
        answer = " ".join(words[:at] + [words[at]] * rng.randint(3, 20) + words[at + 1 :])
        user = "Repeat: " + answer
    return user, answer


def pack(family, seed, rows):
    """[rows, 5, ROW]: token, conversation number, position in it, offset in the answer (else -1), column of its end."""
    rng, tok = random.Random(seed), corpus.load_tokenizer(family)
    bos, newline = int(family == "gemma"), tok.encode("\n").ids
    opening = "<bos><|turn>" if bos else "<|im_start|>"
    systems = [tok.encode(f"{opening}system\n{text}{corpus.END[family]}\n").ids for text in SYSTEM]
    out, waiting = np.zeros((rows, 5, ROW), np.int16), []
    out[:, 3] = -1
    for row in out:
        at = number = position = 0
        waiting += [corpus.encode(tok, family, *exchange(rng, family)) for _ in range(8 - len(waiting))]
        for item in list(waiting):
            prompt, answer = item
            follows = at > 0 and rng.random() < 0.25
            if follows:
                prompt = newline + prompt[bos:]
            elif rng.random() < 0.1:
                prompt = rng.choice(systems) + prompt[bos:]
            end = at + len(prompt) + len(answer)
            if end > ROW:
                continue
            waiting.remove(item)
            if not follows:
                number, position = number + 1, 0
            row[0, at:end], row[1, at:end], row[4, at:end] = prompt + answer, number, end - 1
            row[2, at:end], row[3, end - len(answer) : end] = position + np.arange(end - at), np.arange(len(answer))
            at, position = end, position + end - at
    return out


def dataset(family):
    with multiprocessing.Pool(7 if GPU else 1) as pool:
        parts = pool.starmap(pack, [(family, seed, 10000) for seed in range(7)] if GPU else [(family, 0, 50)])
    return torch.from_numpy(np.concatenate(parts)).to(DEVICE)


def rand(*shape):
    return torch.rand(*shape, device=DEVICE)


class Batch:
    """Packed conversations, and in each row `blocks` blocks of up to `width` tokens that start inside an answer."""

    def __init__(self, data, rows, blocks, width, pad, start_weight):
        drawn = data[torch.randint(len(data), (rows,), device=DEVICE)].long()
        self.tokens, number, self.position, offset, end = drawn.unbind(1)
        column, inside = torch.arange(ROW, device=DEVICE), torch.arange(width, device=DEVICE)
        self.distance = column[:, None] - column
        self.causal = (number[:, :, None] == number[:, None]) & (self.distance >= 0)
        self.is_answer = offset >= 0
        start = (
            rand(rows, blocks, ROW).clamp_min(1e-9).log() / (start_weight(offset) * self.is_answer)[:, None]
        ).argmax(-1)
        index = start[..., None] + inside
        self.past_end = index > end.gather(1, start)[..., None]
        self.target = (
            self.tokens.gather(1, index.clamp_max(ROW - 1).flatten(1)).view_as(index).masked_fill(self.past_end, pad)
        )
        self.block_position = (self.position.gather(1, start)[..., None] + inside).flatten(1)
        self.live = inside < torch.where(
            rand(rows, blocks, 1) < 0.5, width, 8 + (rand(rows, blocks, 1) * (width - 7)).long()
        )
        self.behind = start[..., None] - column
        self.prefix = (number[:, None] == number.gather(1, start)[..., None]) & (self.behind > 0)

    def block_mask(self, window=ROW):
        """[rows, blocks * width, ROW + blocks * width]: a block sees its clean prefix and itself."""
        _, blocks, width = self.live.shape
        own = torch.eye(blocks, dtype=torch.bool, device=DEVICE)[:, :, None] & self.live[:, None]
        return torch.cat([self.prefix & (self.behind < window), own.flatten(2)], -1).repeat_interleave(width, 1)


def additive(mask):
    return torch.zeros_like(mask, dtype=DTYPE).masked_fill(~mask, -1e4)[:, None]


def rotation(position, frequencies):
    angle = position[:, None, :, None] * frequencies
    return angle.cos().tile(2).to(DTYPE), torch.cat([-angle.sin(), angle.sin()], -1).to(DTYPE)


def rotate(x, turn):
    return x * turn[0] + x.roll(x.shape[-1] // 2, -1) * turn[1]


def heads(x, size):
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def attend(q, k, v, mask, scale):
    k, v = (t[:, :, None].expand(-1, -1, q.shape[1] // t.shape[1], -1, -1).flatten(1, 2) for t in (k, v))
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2).flatten(2)


def cross_entropy(logits, target, weight):
    each = F.cross_entropy(logits.float().flatten(0, -2), target.flatten(), reduction="none")
    return (each * weight.flatten()).sum() / weight.sum()


def fit(trained, losses, seconds, rate=0.004):
    """Minimises sum(losses()) for `seconds`: orthogonalised momentum on the layers' matrices, AdamW on the rest."""
    groups, rest = {}, []
    for name, p in trained.items():
        p.requires_grad_()
        is_matrix = p.ndim > 1 and not any(word in name for word in ("embed", "head", "router", "lora"))
        (groups.setdefault(p.shape, []) if is_matrix else rest).append(p)
    momentum = {shape: torch.zeros(len(ps), *shape, device=DEVICE) for shape, ps in groups.items()}
    lr = torch.zeros((), device=DEVICE)
    adam = torch.optim.AdamW(rest, lr, betas=(0.9, 0.98), weight_decay=0.0, capturable=GPU, fused=GPU)

    def step():
        for p in trained.values():
            p.grad = None
        parts = torch.stack(losses())
        parts.sum().backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        adam.step()
        with torch.no_grad():
            for shape, ps in groups.items():
                grad = torch.stack([p.grad for p in ps])
                x = grad.lerp(momentum[shape].lerp_(grad, 0.05), 0.95)
                x = (x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-9)).to(DTYPE)
                for _ in range(5):
                    gram = x @ x.mT
                    x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
                update = (x.float() * 0.2 * max(shape[-2:]) ** 0.5 + 0.1 * torch.stack(ps)) * lr
                torch._foreach_sub_(ps, update.unbind())
        return parts.detach()

    if GPU:
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            parts = step()
    began, count, shown = time.time(), 0, 0
    while (done := (time.time() - began) / seconds) < 1:
        count += 1
        lr.fill_(rate * min(count / 100, 1, (1 - done) / 0.6 + 0.003))
        if GPU:
            graph.replay()
        else:
            parts = step()
        values = parts.tolist()
        assert math.isfinite(sum(values))
        if done >= shown:
            shown += 0.09
            print(f"step {count}", *(f"{v:.4f}" for v in values), flush=True)
    for p in trained.values():
        p.requires_grad_(False)


def write(out, family, weights, **files):
    out.mkdir(parents=True, exist_ok=True)
    save_file(
        {k: v.to("cpu", torch.bfloat16).contiguous() for k, v in weights.items()},
        out / "model.safetensors",
        {"format": "pt"},
    )
    for name, content in files.items():
        (out / f"{name}.json").write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
    corpus.copy_tokenizer(family, out)
