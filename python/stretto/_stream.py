"""The events of a running request, for threads and for asyncio."""

import asyncio
import json
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator

from . import _core
from ._types import Event, Result, read_event, read_result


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


class _Pump:
    """Reads a Stream on a thread of its own, since the loop's executor has too few for many requests at once."""

    def __init__(self, start: Callable[[], Stream]) -> None:
        self.items: asyncio.Queue[Event | Result | Exception] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._stream: Stream | None = None
        self._cancelled = False
        threading.Thread(target=self._run, args=(start,), name="stretto-stream").start()

    def cancel(self) -> None:
        self._cancelled = True
        if stream := self._stream:
            stream.cancel()

    def _run(self, start: Callable[[], Stream]) -> None:
        try:
            stream = self._stream = start()
            if self._cancelled:
                stream.cancel()
            for event in stream:
                self._put(event)
            self._put(stream.result())
        except Exception as error:
            self._put(error)
        finally:
            self._stream = None

    def _put(self, item: Event | Result | Exception) -> None:
        try:
            self._loop.call_soon_threadsafe(self.items.put_nowait, item)
        except RuntimeError:  # The loop is closed, so nobody will read on.
            self.cancel()


class AsyncStream(AsyncIterator[Event]):
    """A Stream for asyncio. Cancelling the task that waits on it cancels the request, as does its timeout."""

    def __init__(self, start: Callable[[], Stream], timeout: float | None) -> None:
        self._pump = _Pump(start)
        self._end: Result | Exception | None = None
        self._timer: asyncio.TimerHandle | None = None
        weakref.finalize(self, self._pump.cancel)
        if timeout is not None:
            pump = self._pump

            def expire() -> None:
                pump.items.put_nowait(TimeoutError(f"the request did not end within {timeout} s"))
                pump.cancel()

            self._timer = asyncio.get_running_loop().call_later(timeout, expire)

    async def __anext__(self) -> Event:
        if self._end is None:
            try:
                item = await self._pump.items.get()
            except asyncio.CancelledError:
                self.cancel()
                raise
            if isinstance(item, Event):
                return item
            self._end = item
            if self._timer:
                self._timer.cancel()
        raise self._end if isinstance(self._end, Exception) else StopAsyncIteration

    async def __aenter__(self) -> "AsyncStream":
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()

    async def result(self) -> Result:
        """Waits for the end, passing over any events that have not been read."""
        async for _ in self:
            pass
        assert isinstance(self._end, Result)
        return self._end

    def cancel(self) -> None:
        """Ends the request soon, with what it has so far."""
        self._pump.cancel()
