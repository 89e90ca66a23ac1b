#!/usr/bin/env python3
"""Checks a checkpoint against transformers, and prints a report to paste into a bug.

It compares prompts, greedy tokens and log-probabilities, and measures speed and, with a drafter, acceptance. Flags
that it does not know, such as --quantize or --threads, go to `stretto batch`. It needs PyTorch and transformers, and
memory for one copy of the model at a time. The exit status is 0 only if every comparison was made and agreed.
"""

import argparse
import json
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import ROOT, Cell, Results, table

CONVERSATIONS = [
    ["Explain why the sky is blue, and why sunsets are red."],
    ["Write a Python function that merges two sorted lists."],
    ["A train covers 1,094.5 km in 7 hours. What is its mean speed? Show each step."],
    ["Übersetze ins Englische: Größere Äpfel kosten 3,50 €. 请再用中文说一遍。🍎"],
    ["My name is Ada.", "Hello, Ada!", "  Write a story about me,\tin three paragraphs.\n"],
    ["Repeat this list, and then go on with it: " + ", ".join(f"item {i}" for i in range(60))],
]
TOP = 5  # Log-probabilities compared at each position of a reply.


@dataclass
class Report:
    checks: list[list[Cell]] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    passed: bool = True

    def add(self, name: str, finding: str, agrees: bool | None) -> None:
        """`agrees` is None for a comparison that could not be made."""
        self.checks.append([name, finding, {True: "ok", False: "**differs**", None: "**not compared**"}[agrees]])
        self.passed &= bool(agrees)


class Stretto:
    def __init__(self, arguments: argparse.Namespace, flags: Sequence[str]) -> None:
        self.program = str(arguments.program)
        self.flags = ["--model", arguments.model, "--device", arguments.device, *flags]
        if arguments.draft_model:
            self.flags += ["--draft-model", arguments.draft_model]
        self.warnings: set[str] = set()

    def run(self, *words: str, text: str = "") -> str:
        done = subprocess.run([self.program, *words], input=text, capture_output=True, encoding="utf-8", check=False)
        if done.returncode not in (0, 1) or not done.stdout:
            sys.exit(f"{shlex.join([self.program, *words])} failed:\n{done.stderr}")
        self.warnings.update(line for line in done.stderr.splitlines() if "warning" in line)
        return done.stdout

    def batch(self, requests: Sequence[Results]) -> list[Results]:
        """One request at a time and with no reuse of prompts, so that each one's speed is its own."""
        lines = "".join(json.dumps(request) + "\n" for request in requests)
        output = self.run("batch", *self.flags, "--parallel", "1", "--no-prefix-cache", "--lenient", "-", text=lines)
        results = [json.loads(line) for line in output.split("\n") if line]
        if errors := [result["error"] for result in results if "error" in result]:
            sys.exit(f"stretto refused a request: {errors[0]}")
        return results


def make_prompts(tokenizer: Any) -> list[tuple[Results, list[int]]]:
    """Each prompt as a request, and the tokens that transformers makes of it."""
    if not tokenizer.chat_template:
        return [({"prompt": turns[-1]}, tokenizer.encode(turns[-1])) for turns in CONVERSATIONS]
    prompts: list[tuple[Results, list[int]]] = []
    for turns in CONVERSATIONS:
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompts.append(({"messages": messages}, tokenizer.encode(text, add_special_tokens=False)))
    return prompts


def compare_prompts(report: Report, tokenizer: Any, expected: list[list[int]], results: list[Results]) -> None:
    pairs = [(result["prompt_token_ids"], ids) for result, ids in zip(results, expected, strict=True)]
    differing = [pair for pair in pairs if pair[0] != pair[1]]
    report.add("Prompts", f"{len(pairs) - len(differing)} of {len(pairs)} have the same tokens", not differing)
    if differing:
        for engine, ids in zip(("Stretto", "transformers"), differing[0], strict=True):
            report.details.append(f"{engine}'s prompt: {tokenizer.decode(ids)!r} {ids}")


def compare_scores(report: Report, model: Any, results: list[Results], tolerance: float) -> None:
    """transformers reads Stretto's own tokens, so one different pick does not spoil the positions after it."""
    prompt_errors, reply_errors, leads = [], [], []
    for result in results:
        start = len(result["prompt_token_ids"]) - 1
        ids = torch.tensor(result["prompt_token_ids"] + result["token_ids"], device=model.device)
        with torch.inference_mode():
            logprobs = model(input_ids=ids[None, :-1]).logits[0].float().log_softmax(-1).cpu()
        of_next = logprobs.gather(1, ids[1:, None].cpu())[:, 0]
        prompt_errors.append(of_next[:start] - torch.tensor(result["prompt_logprobs"][1:]))
        top = {
            key: torch.tensor([[e[key] for e in row] for row in result["top_logprobs"]]) for key in ("id", "logprob")
        }
        reply_errors.append((logprobs[start:].gather(1, top["id"]) - top["logprob"]).flatten())
        leads.append(logprobs[start:].max(-1).values - of_next[start:])

    lead = torch.cat(leads)
    finding = (
        f"{int((lead == 0).sum())} of {len(lead)} are transformers' choice, which leads by at most {lead.max():.2g}"
    )
    report.add("Greedy tokens", finding, bool(lead.mean() <= tolerance))
    for name, errors in (
        ("Prompts' log-probabilities", prompt_errors),
        (f"Replies' top {TOP} log-probabilities", reply_errors),
    ):
        error = torch.cat(errors).abs()
        finding = f"mean difference {error.mean():.2g}, largest {error.max():.2g}, over {len(error):,}"
        report.add(name, finding, bool(error.mean() <= tolerance))


def speed_row(results: list[Results]) -> list[Cell]:
    def total(name: str) -> float:
        return float(sum(result["stats"].get(name, 0) for result in results))

    stats = [result["stats"] for result in results]
    generated = sum(s["generation_tps"] * s["generation_time"] for s in stats)
    passes = sum(s["generation_tokens"] / s["tokens_per_pass"] for s in stats)
    return [
        stats[0]["method"],
        total("prompt_tokens") / total("prompt_time"),
        generated / total("generation_time"),
        total("generation_tokens") / passes,
        f"{total('draft_n_accepted') / total('draft_n'):.0%}" if total("draft_n") else None,
    ]


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model", help="a folder, a GGUF file or a name on the Hub")
    parser.add_argument("--draft-model")
    parser.add_argument(
        "--reference", help="what transformers loads, such as a quantized model's original (default: MODEL)"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="bfloat16", help="of transformers")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument(
        "--tolerance",
        type=float,
        default=0.1,
        help="for mean differences, in nats; 4-bit weights need more (default: 0.1)",
    )
    parser.add_argument("--trust-remote-code", action="store_true", help="let transformers run the checkpoint's code")
    built = ROOT / "build" / "stretto"
    parser.add_argument("--program", type=Path, default=built if built.exists() else shutil.which("stretto"))
    arguments, flags = parser.parse_known_args()
    if arguments.program is None:
        parser.error("stretto is neither built nor on the PATH; name it with --program")
    return arguments, flags


def main() -> int:
    arguments, flags = parse_arguments()
    transformers.logging.disable_progress_bar()
    reference = arguments.reference or arguments.model
    trust = {"trust_remote_code": arguments.trust_remote_code}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(reference, **trust)
    except (OSError, ValueError) as error:
        sys.exit(f"transformers cannot load the tokenizer of {reference}; name another with --reference.\n{error}")
    prompts = make_prompts(tokenizer)

    stretto, report = Stretto(arguments, flags), Report()
    info = json.loads(stretto.run("info", arguments.model, "--device", arguments.device, "--json"))
    greedy = {"temperature": 0, "seed": 0, "max_tokens": arguments.max_tokens}
    ways: list[Results] = [{}]  # The model's default method, with its drafter if it has one.
    causal = "plain" in info["methods"]
    if causal:
        greedy["repetition_penalty"] = 1
        plain = {"generation_mode": "ar", "draft_kind": "none"}
        # The default policy stops drafting where that does not pay, so acceptance is measured with a fixed block.
        ways = [plain | {"top_logprobs": TOP, "prompt_logprobs": 0}, plain, {}, {"draft_policy": "fixed"}]
    # Each way's first request is run twice, the first time to warm up.
    requests = [prompt | greedy | way for way in ways for prompt, _ in [prompts[0], *prompts]]
    results = stretto.batch(requests)
    runs = [results[first + 1 : first + 1 + len(prompts)] for first in range(0, len(results), 1 + len(prompts))]

    compare_prompts(report, tokenizer, [ids for _, ids in prompts], runs[0])
    if any(result["stats"].get("draft_n") for result in runs[-1]):
        same = sum(a["token_ids"] == b["token_ids"] for a, b in zip(runs[0], runs[-1], strict=True))
        report.add("Speculation", f"{same} of {len(prompts)} replies are those of plain decoding", same == len(prompts))
    if causal:
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(reference, dtype=arguments.dtype, **trust)
        except (ImportError, OSError, ValueError) as error:
            report.add("Log-probabilities", "transformers cannot load the model; try --reference", None)
            report.details.append(str(error).splitlines()[0])
        else:
            device = arguments.device if torch.cuda.is_available() else "cpu"
            compare_scores(report, model.to(device).eval(), runs[0], arguments.tolerance)
    else:
        report.add("Log-probabilities", "the model does not decode token by token", None)

    print(f"`{shlex.join(['bench/verify.py', *sys.argv[1:]])}`\n")
    print(f"- {stretto.run('--version').strip()} on {info['device']}, {platform.platform()}")
    print(f"- {info['family']}, {info['parameters']:,} parameters")
    print(f"- transformers {transformers.__version__} in {arguments.dtype}, PyTorch {torch.__version__}\n")
    print(table("Against transformers", ["What", "Finding", "Verdict"], report.checks), end="")
    labels = ["No drafts", "Defaults", "Fixed block"] if causal else ["Defaults"]
    speeds = [[label, *speed_row(run)] for label, run in zip(labels, runs[-len(labels) :], strict=True)]
    headings = ["Options", "Method", "Prompt tokens/s", "Reply tokens/s", "Tokens a pass", "Drafts accepted"]
    print(table("Speed, one request at a time", headings, speeds), end="")
    print("```", *sorted(stretto.warnings), *report.details, f"First reply: {runs[0][0]['text']!r}", "```", sep="\n")
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
