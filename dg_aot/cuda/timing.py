"""Times launches as a server runs them: in a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from dg_aot.cuda.driver import check, cuda


def new_stream(owner: ExitStack) -> Any:
    """A stream that does not wait for the default one, and ends with `owner`."""
    stream = check(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING), "make a stream")
    owner.callback(cuda.cuStreamDestroy, stream)
    return stream


class Stopwatch(ExitStack):
    """A private stream with its graphs, all freed on exit. The context must be current."""

    def __init__(self) -> None:
        super().__init__()
        self._stream = new_stream(self)
        self._start = self._own(cuda.cuEventCreate(0), cuda.cuEventDestroy, "an event")
        self._stop = self._own(cuda.cuEventCreate(0), cuda.cuEventDestroy, "an event")

    def _own(self, result: tuple[Any, ...], destroy: Callable[[Any], Any], what: str) -> Any:
        handle = check(result, f"create {what}")
        self.callback(destroy, handle)
        return handle

    def record(self, launches: Callable[[int], None]) -> Any:
        """Captures what `launches` starts on the stream that it is given."""
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        check(cuda.cuStreamBeginCapture(self._stream, relaxed), "begin a capture")
        try:
            self._mark(self._start)
            launches(int(self._stream))
            self._mark(self._stop)
        finally:
            ended = cuda.cuStreamEndCapture(self._stream)
            if not ended[0]:
                self.callback(cuda.cuGraphDestroy, ended[1])
        graph = check(ended, "end a capture")
        replay = self._own(cuda.cuGraphInstantiate(graph, 0), cuda.cuGraphExecDestroy, "a graph")
        check(cuda.cuGraphUpload(replay, self._stream), "upload a graph")
        return replay

    def _mark(self, event: Any) -> None:
        # Inside the graph, so that the host's delay in starting a replay is not timed.
        external = cuda.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
        check(cuda.cuEventRecordWithFlags(event, self._stream, external), "record an event")

    def time_us(self, replay: Any) -> float:
        check(cuda.cuGraphLaunch(replay, self._stream), "replay a graph")
        check(cuda.cuStreamSynchronize(self._stream), "run a kernel")
        return 1e3 * float(check(cuda.cuEventElapsedTime(self._start, self._stop), "time a graph"))
