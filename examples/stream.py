"""Streams one reply: python stream.py MODEL"""

import sys

import stretto

model = stretto.load(sys.argv[1])
with model.stream("Count from 3 to 9.", max_tokens=64) as stream:
    for event in stream:
        print(event.text, end="", flush=True)
    print(f"\n{stream.result().stats['tokens_per_pass']:.1f} tokens per pass")
