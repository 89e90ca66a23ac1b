"""What the engine gives back, and what it raises."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ._options import Statistics


class Error(RuntimeError):
    """Something failed: a damaged checkpoint, no network, too little memory. The message names the cause."""


class InvalidArgumentError(Error, ValueError):
    """The call is wrong: an unknown option, a value out of range, a prompt that is too long."""


class BusyError(Error):
    """The queue is full; the same call may succeed later."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON text.


@dataclass(frozen=True)
class DraftSpan:
    """Neighbouring tokens of a draft that are in the same state. Unsettled ones show the model's present guess."""

    text: str
    tokens: int
    settled: bool


@dataclass(frozen=True)
class DraftFrame:
    """The tokens after the reply so far that are not final yet. `total_steps` is 0 for speculative drafts."""

    spans: list[DraftSpan]
    step: int
    total_steps: int


@dataclass(frozen=True)
class Event:
    """What a reply grew by and, with `draft_frames=True`, the draft that now follows it."""

    text: str
    reasoning_content: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    frame: DraftFrame | None
    logprobs: list[float] = field(default_factory=list)  # One for each token.
    top_logprobs: list[dict[int, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Result:
    text: str
    reasoning_content: str
    tool_calls: list[ToolCall]
    token_ids: list[int]  # The stop token is among these, but not in the text.
    prompt_token_ids: list[int]
    finish_reason: Literal["stop", "length", "repetition", "cancelled"]
    seed: int
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    stats: Statistics
    id: Any
    prompt_logprobs: list[float | None] | None = None  # The first token has none.
    prompt_top_logprobs: list[dict[int, float] | None] | None = None


def _tool_calls(fields: dict[str, Any]) -> list[ToolCall]:
    return [ToolCall(**call["function"]) for call in fields.get("tool_calls", [])]


def _alternatives(row: list[dict[str, Any]]) -> dict[int, float]:
    return {top["id"]: top["logprob"] for top in row}


def read_event(fields: dict[str, Any]) -> Event:
    frame = fields["frame"]
    if frame is not None:
        frame = DraftFrame([DraftSpan(**span) for span in frame["spans"]], frame["step"], frame["total_steps"])
    return Event(
        fields["text"],
        fields["reasoning_content"],
        _tool_calls(fields),
        fields["token_ids"],
        frame,
        fields["logprobs"],
        [_alternatives(row) for row in fields["top_logprobs"]],
    )


def read_result(fields: dict[str, Any]) -> Result:
    tops = fields.get("top_logprobs")
    prompt_tops = fields.get("prompt_top_logprobs")
    return Result(
        text=fields["text"],
        reasoning_content=fields.get("reasoning_content", ""),
        tool_calls=_tool_calls(fields),
        token_ids=fields["token_ids"],
        prompt_token_ids=fields["prompt_token_ids"],
        finish_reason=fields["finish_reason"],
        seed=fields["seed"],
        logprobs=fields.get("logprobs"),
        top_logprobs=None if tops is None else [_alternatives(row) for row in tops],
        stats=fields["stats"],
        id=fields.get("id"),
        prompt_logprobs=fields.get("prompt_logprobs"),
        prompt_top_logprobs=prompt_tops and [None, *map(_alternatives, prompt_tops[1:])],
    )
