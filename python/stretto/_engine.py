"""A loaded model."""

from __future__ import annotations

import json
import operator
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any, Literal

from . import _core
from ._options import Options
from ._request import Chat, make_request, to_json
from ._stream import AsyncStream, Stream
from ._types import Error, InvalidArgumentError, Result

if TYPE_CHECKING:
    from typing import Unpack

Requests = Iterable[Chat | Mapping[str, Any]]


class Engine:
    """A loaded model, made by `load`. Any thread may use it, and requests that overlap share passes."""

    def __init__(self, core: _core.Engine, batch_window: int) -> None:
        self._core: _core.Engine | None = core
        self._batch_window = batch_window
        self.info: dict[str, Any] = json.loads(core.info())

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the model, once its streams are gone too."""
        self._core = None

    def stream(self, chat: Chat | None = None, /, **options: Unpack[Options]) -> Stream:
        """Starts a request. `chat` is a user's message or a list of messages; `prompt=` gives raw text instead."""
        return Stream(self._open(), make_request(chat, options))

    def generate(self, chat: Chat | None = None, /, **options: Unpack[Options]) -> Result:
        """Runs a request to its end. The arguments are those of `stream`."""
        with self.stream(chat, **options) as stream:
            return stream.result()

    def astream(
        self, chat: Chat | None = None, /, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncStream:
        """As `stream`, inside a running event loop. After `timeout` seconds it raises TimeoutError."""
        core = self._open()
        request = make_request(chat, options)
        return AsyncStream(lambda: Stream(core, request), timeout)

    async def agenerate(
        self, chat: Chat | None = None, /, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Result:
        """As `generate`, for asyncio."""
        async with self.astream(chat, timeout=timeout, **options) as stream:
            return await stream.result()

    def batch(self, requests: Requests, /, **options: Unpack[Options]) -> list[Result]:
        """Runs many requests together, each a chat or a mapping of options over `options`, and keeps their order."""
        results: list[Result] = []
        running: deque[Stream] = deque()
        try:
            for index, request in _numbered(requests):
                if len(running) >= self._batch_window:
                    results.append(running.popleft().result())
                try:
                    running.append(self._start(request, options))
                except InvalidArgumentError as error:
                    raise InvalidArgumentError(f"request {index}: {error}") from None
            return results + [stream.result() for stream in running]
        finally:
            for stream in running:
                stream.cancel()

    def as_completed(self, requests: Requests, /, **options: Unpack[Options]) -> Iterator[tuple[int, Result | Error]]:
        """As `batch`, but yields each request's index and result as it ends, or its error if it fails."""
        numbered = _numbered(requests)
        window = min(self._batch_window, 2 * self.info["parallel"])
        running: dict[Future[Result], tuple[int, Stream]] = {}
        with ThreadPoolExecutor(window) as pool:
            try:
                while True:
                    while len(running) < window and (entry := next(numbered, None)):
                        try:
                            stream = self._start(entry[1], options)
                        except Error as error:
                            yield entry[0], error
                        else:
                            running[pool.submit(stream.result)] = entry[0], stream
                    if not running:
                        return
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        failure = future.exception()
                        yield running.pop(future)[0], failure if isinstance(failure, Error) else future.result()
            finally:
                for _, stream in running.values():
                    stream.cancel()

    def tokenize(self, chat: Chat | None = None, /, **options: Unpack[Options]) -> list[int]:
        """The tokens that `generate` would take as its prompt. `prompt=` gives those of raw text."""
        return self._open().tokenize(make_request(chat, options))

    def detokenize(self, tokens: Iterable[int], /) -> str:
        """Special tokens are part of the text."""
        ids = [operator.index(token) for token in tokens]
        if outside := [token for token in ids if not 0 <= token < 2**31]:
            raise InvalidArgumentError(f"token {outside[0]} is outside the vocabulary")
        return self._open().detokenize(ids)

    def _open(self) -> _core.Engine:
        if self._core is None:
            raise Error("the engine is closed")
        return self._core

    def _start(self, request: Chat | Mapping[str, Any], options: Mapping[str, Any]) -> Stream:
        if isinstance(request, Mapping):
            return Stream(self._open(), make_request(None, {**options, **request}))
        return Stream(self._open(), make_request(request, options))


def _numbered(requests: Requests) -> Iterator[tuple[int, Chat | Mapping[str, Any]]]:
    if isinstance(requests, str | Mapping):
        raise InvalidArgumentError("batch takes a list of requests; use generate for one")
    return enumerate(requests)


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
    draft_quantize: Literal["none", "fp8", "int8", "int4"] | None = None,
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
    core = _core.Engine(to_json(options), on_progress)
    # In a batch, enough wait their turn that a long request at the front does not leave slots idle.
    return Engine(core, batch_window=max_queue or 32 * json.loads(core.info())["parallel"])
