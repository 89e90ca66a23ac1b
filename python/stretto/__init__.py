"""Inference for language models that produce many tokens per forward pass.

model = stretto.load("HuggingFaceTB/SmolLM2-135M-Instruct")
print(model.generate("What is a stretto?", max_tokens=64).text)
"""

from . import _core
from ._engine import Engine, load
from ._options import Options, Statistics
from ._stream import AsyncStream, Stream
from ._types import BusyError, DraftFrame, DraftSpan, Error, Event, InvalidArgumentError, Result, ToolCall

__version__: str = _core.version()

__all__ = [
    "AsyncStream",
    "BusyError",
    "DraftFrame",
    "DraftSpan",
    "Engine",
    "Error",
    "Event",
    "InvalidArgumentError",
    "Options",
    "Result",
    "Statistics",
    "Stream",
    "ToolCall",
    "load",
]
