#!/bin/sh
# `make run`: a small chat model edits a text. Most of its reply repeats the prompt, so lookup drafting pays.
set -eu
stretto=$1
model=HuggingFaceTB/SmolLM2-135M-Instruct
prompt='Correct the spelling in this text. Reply with the corrected text only.

The library will be closed on Monday while the heating is repared. '\
'Books that are due on Monday may be returned the next day without a fine. '\
'The reading room, the map collection and the cafe on the ground floor will open again at nine in the morning, '\
'and all evening classes will take place at the usual times.'

if ! "$stretto" info "$model" >/dev/null; then
  echo "Could not get $model from the Hub. Running the toy Nemotron checkpoint of the tests instead:" >&2
  echo "it shows the engine at work, not what a real model writes." >&2
  model=$(dirname "$0")/../tests/data/models/nemotron
  prompt='Tell a long story about Chen the owl in Quito.'
fi

printf '%s\n\n' "$prompt" >&2
exec "$stretto" generate --model "$model" --prompt "$prompt"
