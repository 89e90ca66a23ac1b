"""Trains a tiny DFlash 2 or DSpark drafter for the small Qwen3, and writes it in its published layout.

    python train_path_drafters.py qwen3-dflash2|qwen3-dspark MODELS_DIR

Both start from the layers of qwen3-dflash, with a narrower MLP, so that a minute or two on one core is enough.
"""

import argparse
import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from train_drafters import POSITIONS, Drafter, H, attend, rope
from train_targets import DEVICE, ROW_TOKENS, chat_rows, fit, load, masked_loss, observe, write_model

ANCHORS, DRAFTS, RANK, INTERMEDIATE = 24, 7, 32, 192
TAPS, GROUP, TOP_K = 2, 16, 8


class PathDrafter(Drafter):
    def __init__(self, dflash: Path, embedding: torch.Tensor, is_dspark: bool) -> None:
        super().__init__("qwen3", None, embedding, None, None)
        self.is_dspark = is_dspark
        self.config = json.loads((dflash / "config.json").read_text()) | {"intermediate_size": INTERMEDIATE}
        self.own = self.config.pop("dflash_config")
        for name, value in load_file(dflash / "model.safetensors").items():
            if ".mlp." in name:
                value = value[:, :INTERMEDIATE] if "down_proj" in name else value[:INTERMEDIATE]
            self.weight(name, value.float().clone)

    def published_config(self) -> dict[str, object]:
        if self.is_dspark:
            heads = {"markov_rank": RANK, "enable_confidence_head": True, "confidence_head_with_markov": True}
            return {**self.config, **self.own, **heads, "architectures": ["Qwen3DSparkModel"], "block_size": DRAFTS}
        parts = {"conv_kernel_size": TAPS, "conv_group_size": GROUP, "selector_rank": RANK, "selector_top_k": TOP_K}
        top = {"architectures": ["DFlash2DraftModel"], "block_size": DRAFTS + 1, "is_causal": False}
        return {**self.config, **top, "dflash_config": self.own | parts}

    def convolutions(self, name, u):
        """What goes before a sublayer and what goes after it, for its normed input u [B, anchors * slots, H]."""
        if self.is_dspark:
            return (lambda v: v), (lambda v: v)
        identity = torch.eye(TAPS)[0][None, :, None]
        base = self.weight(name + "base_kernel", lambda: identity + 0.1 * torch.randn(2, TAPS, H))
        projection = self.weight(
            name + "kernel_projection.weight", lambda: 0.01 * torch.randn(2 * TAPS * H // GROUP, H)
        )
        dynamic = F.linear(u, projection).view(len(u), ANCHORS, -1, 2, TAPS, H // GROUP).repeat_interleave(GROUP, -1)

        def convolve(v, side):
            v = v.view(len(v), ANCHORS, -1, H)
            shifted = [F.pad(v, (0, 0, tap, 0))[:, :, : v.shape[2]] for tap in range(TAPS)]
            return ((base[side] + dynamic[:, :, :, side]) * torch.stack(shifted, 3)).sum(3).flatten(1, 2)

        return (lambda v: convolve(v, 0)), (lambda v: convolve(v, 1))

    def final_states(self, ids, features, anchors):
        """[B, anchors, drafts, H]."""
        size = DRAFTS if self.is_dspark else DRAFTS + 1
        slots = torch.arange(size, device=DEVICE).repeat(ANCHORS)
        block = torch.arange(ANCHORS, device=DEVICE).repeat_interleave(size)
        start = anchors[:, block]
        at, theta = start + slots, self.config["rope_theta"]
        x = self.embedding[torch.where(slots == 0, ids.gather(1, start), self.own["mask_token_id"])]
        context = self.norm("hidden_norm", self.linear("fc", features, H))
        key_at = torch.cat([POSITIONS.expand(len(ids), -1), at], 1)
        visible = torch.cat([start[..., None] > POSITIONS, (block[:, None] == block).expand(len(ids), -1, -1)], -1)
        for layer in ("layers.0.", "layers.1."):
            u, p = self.norm(layer + "input_layernorm", x), layer + "self_attn."
            before, after = self.convolutions(layer + "attention_conv.", u)
            both = torch.cat([context, before(u)], 1)
            q = rope(self.norm(p + "q_norm", self.heads(p + "q_proj", both[:, ROW_TOKENS:], 4)), at, theta)
            k = rope(self.norm(p + "k_norm", self.heads(p + "k_proj", both, 2)), key_at, theta)
            x = x + after(
                self.linear(p + "o_proj", attend(q, k, self.heads(p + "v_proj", both, 2), visible[:, None]), H)
            )
            u = self.norm(layer + "post_attention_layernorm", x)
            before, after = self.convolutions(layer + "mlp_conv.", u)
            x = x + after(self.mlp(layer, before(u), INTERMEDIATE))
        return self.norm("norm", x).unflatten(1, (ANCHORS, size))[:, :, -DRAFTS:]

    def loss(self, ids, mask, features):
        """Each draft is biased by the true token before it."""
        anchors = (torch.rand(len(ids), ROW_TOKENS - DRAFTS, device=DEVICE) + mask[:, :-DRAFTS]).topk(ANCHORS).indices
        at = (anchors[..., None] + torch.arange(DRAFTS + 1, device=DEVICE)).flatten(1)
        tokens, valid = (t.gather(1, at).unflatten(1, (ANCHORS, -1)) for t in (ids, mask))
        previous, labels = tokens[..., :-1], tokens[..., 1:]
        weights = valid[..., 1:] * 0.85 ** torch.arange(DRAFTS, device=DEVICE)
        y = self.final_states(ids, features, anchors)
        logits = F.linear(y, self.embedding)

        def table(name):
            return self.weight(name, lambda: 0.1 * torch.randn(len(self.embedding), RANK))

        if not self.is_dspark:
            m = table("candidate_selector.predecessor_codebook")[previous]
            m = m * self.linear("candidate_selector.hidden_projection", y, RANK)
            biased = logits + F.linear(m, table("candidate_selector.successor_codebook"))
            # The logits alone must put the right token among the candidates.
            return masked_loss(biased, labels, weights) + masked_loss(logits, labels, weights) / 2
        e = table("markov_head.markov_w1.weight")[previous]
        biased = logits + F.linear(e, table("markov_head.markov_w2.weight"))
        confidence = self.linear("confidence_head.proj", torch.cat([y, e], -1).detach(), 1)[..., 0]
        confidence = confidence + self.weight("confidence_head.proj.bias", lambda: torch.zeros(1))
        right = (biased.argmax(-1) == labels).float()
        return masked_loss(biased, labels, weights) + F.binary_cross_entropy_with_logits(confidence, right, weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["qwen3-dflash2", "qwen3-dspark"])
    parser.add_argument("models", type=Path)
    parser.add_argument("--rows", type=int, default=64, help="conversations to train on")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=4)
    args = parser.parse_args()
    torch.manual_seed(0)
    model, stack = load(args.models / "qwen3")
    drafter = PathDrafter(args.models / "qwen3-dflash", stack.embed_tokens.weight, args.name == "qwen3-dspark")
    ids, mask = chat_rows("qwen3", args.rows, seed=3)
    streams = [observe(model, stack, part)["r"] for part in ids.split(32)]
    features = torch.cat([torch.cat([r[i + 1] for i in drafter.own["target_layer_ids"]], -1) for r in streams])

    def batch_loss():
        pick = torch.randint(len(ids), (args.batch,), device=DEVICE)
        return drafter.loss(ids[pick], mask[pick], features[pick])

    batch_loss()  # Makes the weights.
    fit(args.name, drafter.weights.values(), batch_loss, args.steps, float("inf"), rate=4e-3)
    write_model(args.models / args.name, drafter.published_config(), drafter.tensors())


if __name__ == "__main__":
    main()
