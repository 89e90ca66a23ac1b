#!/usr/bin/env python3
"""Measures what a schema costs where the model would have complied anyway.

Each prompt runs free, and then with the schema of the reply that it gave, in turns. Flags that this script does not
know go to `stretto batch`, such as --threads 2 or --draft-kind none.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

Object = dict[str, Any]
EXAMPLE = [
    {"role": "user", "content": "Write JSON for June the owl, age 97, from Oslo."},
    {"role": "assistant", "content": '{"name": "June", "kind": "owl", "age": 97, "city": "Oslo"}'},
]
PROMPTS = [
    "Write JSON for Hana the whale, age 49, from Lima.",
    "Write JSON for Gus the crab, age 68, from Cairo.",
    "Write JSON for Emil the fox, age 12, from Berlin.",
]


def schema_of(value: Any) -> Object:
    if isinstance(value, dict):
        properties = {key: schema_of(member) for key, member in value.items()}
        return {"type": "object", "properties": properties, "required": list(value)}
    return {"type": "string"} if isinstance(value, str) else {"type": "integer"} if type(value) is int else {}


def run(batch: "subprocess.Popen[str]", request: Object) -> Object:
    """The result, with the whole time that it took as `seconds`."""
    assert batch.stdin is not None
    assert batch.stdout is not None
    started = time.perf_counter()
    print(json.dumps(request), file=batch.stdin, flush=True)
    result: Object = json.loads(batch.stdout.readline())
    if "error" in result:
        sys.exit(result["error"])
    return result | {"seconds": time.perf_counter() - started}


def measure(batch: "subprocess.Popen[str]", prompt: str, repeats: int) -> None:
    free = {"messages": [*EXAMPLE, {"role": "user", "content": prompt}], "max_tokens": 200, "temperature": 0, "seed": 1}
    reply = run(batch, free)
    try:
        schema = schema_of(json.loads(reply["text"]))
    except ValueError:
        print(f"Skipped, since the free reply is not JSON: {prompt}", file=sys.stderr)
        return
    shaped = free | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    first = run(batch, shaped)
    if first["token_ids"] != reply["token_ids"]:
        sys.exit(f"The schema changed a valid reply: {reply['text']!r} became {first['text']!r}")
    pairs = [(run(batch, free)["seconds"], run(batch, shaped)["seconds"]) for _ in range(repeats)]
    without, with_schema = (statistics.median(times) * 1e3 for times in zip(*pairs, strict=True))
    cost = statistics.median(second / one - 1 for one, second in pairs)
    tokens = len(reply["token_ids"])
    print(f"| {tokens} | {without:.1f} | {with_schema:.1f} | {cost:+.1%} | {first['seconds'] * 1e3:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--stretto", type=Path, default=Path("build/stretto"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=5)
    arguments, flags = parser.parse_known_args()
    command = [arguments.stretto, "batch", "--model", arguments.model, *flags, "-"]
    print("| Tokens | Free, ms | With the schema, ms | Cost | First use of the schema, ms |\n|---|---|---|---|---|")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as batch:
        for prompt in PROMPTS:
            measure(batch, prompt, arguments.repeats)


if __name__ == "__main__":
    main()
