"""A loaded model, and the replies that it is writing."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from . import _core
from ._types import Error, Event, InvalidArgumentError, Result, read_event, read_result

Chat = str | Sequence[Mapping[str, Any]]


def _plain(value: Any) -> Any:
    """Paths, other mappings, and NumPy's and PyTorch's numbers and arrays, as JSON can hold them."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a value of type {type(value).__name__} cannot be an option")


def _to_json(fields: Mapping[str, Any]) -> str:
    try:
        return json.dumps(fields, default=_plain, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(str(error)) from None


class Stream(Iterator[Event]):
    """The events of one running request. Dropping it, or leaving its `with` block, cancels the request."""

    def __init__(self, engine: _core.Engine, request: str) -> None:
        self._engine = engine  # Kept, so that a stream may outlive its Engine object.
        self._generation = engine.submit(request)

    def __next__(self) -> Event:
        try:
            event = self._generation.next()
        except KeyboardInterrupt:
            self.cancel()
            raise
        if event is None:
            raise StopIteration
        return read_event(json.loads(event))

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def result(self) -> Result:
        """Waits for the end, passing over any events that have not been read."""
        try:
            while self._generation.next() is not None:
                pass
        except KeyboardInterrupt:
            self.cancel()
            raise
        return read_result(json.loads(self._generation.result()))

    def cancel(self) -> None:
        """Ends the request soon, with what it has so far."""
        self._generation.cancel()


class Engine:
    """A loaded model, made by `load`. Any thread may use it, and requests that overlap share passes."""

    def __init__(self, core: _core.Engine, batch_window: int) -> None:
        self._core: _core.Engine | None = core
        self._batch_window = batch_window
        self.info: dict[str, Any] = json.loads(core.info())

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the model, once its streams are gone too."""
        self._core = None

    def stream(self, chat: Chat | None = None, /, **options: Any) -> Stream:
        """Starts a request. `chat` is a user's message or a list of messages; `prompt=` gives raw text instead."""
        if self._core is None:
            raise Error("the engine is closed")
        if chat is not None:
            if "messages" in options:
                raise InvalidArgumentError("the messages were given twice")
            options["messages"] = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
        return Stream(self._core, _to_json(options))

    def generate(self, chat: Chat | None = None, /, **options: Any) -> Result:
        """Runs a request to its end. The arguments are those of `stream`."""
        with self.stream(chat, **options) as stream:
            return stream.result()

    def batch(self, requests: Iterable[Chat | Mapping[str, Any]], /, **options: Any) -> list[Result]:
        """Runs many requests together, each a chat or a mapping of options over `options`, and keeps their order."""
        if isinstance(requests, str | Mapping):
            raise InvalidArgumentError("batch takes a list of requests; use generate for one")
        results: list[Result] = []
        running: deque[Stream] = deque()
        try:
            for index, request in enumerate(requests):
                if len(running) >= self._batch_window:
                    results.append(running.popleft().result())
                try:
                    if isinstance(request, Mapping):
                        running.append(self.stream(**{**options, **request}))
                    else:
                        running.append(self.stream(request, **options))
                except InvalidArgumentError as error:
                    raise InvalidArgumentError(f"request {index}: {error}") from None
            return results + [stream.result() for stream in running]
        finally:
            for stream in running:
                stream.cancel()


def load(
    model: str | os.PathLike[str],
    *,
    draft_model: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    device: Literal["auto", "cpu", "cuda"] | None = None,
    threads: int | None = None,
    quantize: Literal["none", "fp8", "int8", "int4", "int4-calibrated"] | None = None,
    max_context: int | None = None,
    parallel: int | None = None,
    max_queue: int | None = None,
    cache_bytes: int | None = None,
    prefix_cache: bool | None = None,
    kv_cache: Literal["auto", "f32", "f16", "bf16", "fp8"] | None = None,
    activations: Literal["auto", "fp8"] | None = None,
    draft_quantize: Literal["none", "fp8", "int8", "int4", "int4-calibrated"] | None = None,
    calibration: str | os.PathLike[str] | None = None,
    adapter: str | os.PathLike[str] | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    lenient: bool | None = None,
    on_progress: Callable[[str, int, int], object] | None = None,
) -> Engine:
    """Loads a folder or a Hub name. An option that is None has the engine's default.

    `on_progress` gets a file's name, its bytes done and its size during a download.
    """
    options = {name: value for name, value in locals().items() if name != "on_progress"}
    core = _core.Engine(_to_json(options), on_progress)
    # In a batch, enough wait their turn that a long request at the front does not leave slots idle.
    return Engine(core, batch_window=max_queue or 32 * json.loads(core.info())["parallel"])
