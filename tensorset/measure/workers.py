"""Worker processes, which are where everything that can crash or hang is done.

A worker is a fresh interpreter, never a fork, so it is safe to start after CUDA or threads have.
It does not import the user's script, and it ends as soon as its parent does.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

from tensorset.errors import TensorSetError
from tensorset.measure import system

Job = TypeVar("Job")
Result = TypeVar("Result")

_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from tensorset.measure.workers import serve; serve(int(sys.argv[1]))"
)
# BLAS threads spin for a while after their work, which would disturb a timing.
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"), "1")
_LAST_WORDS_BYTES = 2000
_LONGEST_WAIT_S = 2**21  # that `poll` takes: 24 days


class WorkerError(TensorSetError):
    """A call did not return."""


class WorkerTimeout(WorkerError):
    pass


class WorkerDied(WorkerError):
    def __init__(self, returncode: int, last_words: str) -> None:
        # These signals come from outside: a user, a batch scheduler, or a lack of memory.
        self.from_outside = -returncode in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
        if returncode >= 0:
            how = f"exited with status {returncode}"
        else:
            how = f"was ended by {signal.Signals(-returncode).name}"
        if -returncode == signal.SIGKILL:
            how += ", perhaps for lack of memory"
        super().__init__(f"the worker process {how}\n{last_words}".strip())


class WorkerFault(WorkerError):
    """The function raised an exception that it does not mean to. This holds the traceback."""


class WorkerClosed(Exception):
    """The worker was closed by another thread, because the command is ending."""


class Worker:
    """A process that runs module-level functions, one at a time. It restarts when it must."""

    def __init__(self, cores: Sequence[int] = ()) -> None:
        self._cores = cores
        self._lock = threading.Lock()
        self._closed = False
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None

    def start(self) -> None:
        with self._lock:
            if self._closed:
                raise WorkerClosed
            if self._process is not None:
                return
            self._connection, theirs = Pipe()
            self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `stop`)
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
                    stdin=subprocess.PIPE,
                    stdout=self._output,
                    stderr=self._output,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | _ONE_THREAD,
                    start_new_session=True,  # Ctrl-C is for the parent to handle
                )
            self._connection.send(self._cores)

    def call(
        self, function: Callable[..., Result], *args: Any, timeout: float | None = None
    ) -> Result:
        """`function(*args)` in the worker. The `TensorSetError`s that it raises are raised here."""
        self.start()
        try:
            self._connection.send((function, args))
            if not self._connection.poll(timeout and min(timeout, _LONGEST_WAIT_S)):
                self.stop()
                raise WorkerTimeout(f"no answer within {timeout:g} s")
            failed, result = self._connection.recv()
        except (EOFError, ConnectionError):
            death = self.stop(grace=1)
            raise WorkerClosed if self._closed else death from None
        if failed:
            raise result
        return result

    def stop(self, grace: float = 0) -> WorkerDied:
        """End the process, and say how it ended. Only for the thread that makes the calls."""
        with self._lock:
            process, self._process = self._process, None
        if process is None:
            return WorkerDied(0, "")
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(grace)
        process.kill()
        process.communicate()
        with self._connection, self._output as output:
            output.seek(max(output.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES, 0))
            return WorkerDied(process.returncode, output.read().decode(errors="replace"))

    def close(self) -> None:
        """From any thread: kill the process for good. A call in progress raises WorkerClosed."""
        with self._lock:
            self._closed = True
            if self._process is not None:
                self._process.kill()


class WorkerPool:
    """Workers that share a queue of jobs. They start when they are first needed."""

    def __init__(self, size: int, cores: Sequence[int] = ()) -> None:
        self._workers = [Worker(cores) for _ in range(size)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(size)

    def submit(self, job: Callable[..., Result], *args: Any) -> Future[Result]:
        """Run `job(worker, *args)` on a thread of this process, with a worker to itself."""

        def run() -> Result:
            worker = self._idle.get()
            try:
                return job(worker, *args)
            finally:
                self._idle.put(worker)

        return self._threads.submit(run)

    def interrupt(self) -> None:
        """From any thread: make every job, now or later, raise WorkerClosed."""
        for worker in self._workers:
            worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.interrupt()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.stop()


def call_in_worker(
    function: Callable[..., Result], *args: Any, timeout: float | None = None
) -> Result:
    """One call, in a worker of its own."""
    worker = Worker()
    try:
        return worker.call(function, *args, timeout=timeout)
    finally:
        worker.stop()


def map_in_workers(function: Callable[[Job], Result], jobs: Iterable[Job]) -> Generator[Result]:
    """`map` on all usable cores: in order, and with only a few jobs taken ahead."""
    size = len(system.usable_cores())
    with WorkerPool(size) as pool:
        pending: deque[Future[Result]] = deque()
        for job in jobs:
            pending.append(pool.submit(Worker.call, function, job))
            if len(pending) > 4 * size:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def serve(descriptor: int) -> None:
    """The worker's main function."""

    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe closes
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    system.prepare_worker(connection.recv())
    while True:
        request = connection.recv_bytes()
        try:
            function, args = pickle.loads(request)
            reply: tuple[bool, Any] = False, function(*args)
        except TensorSetError as error:
            reply = True, error
        except MemoryError as error:
            reply = True, WorkerError(f"out of memory\n{error}".strip())
        except Exception:  # passed on whole, so that a bug never looks like anything else
            reply = True, WorkerFault(traceback.format_exc().strip())
        connection.send(reply)
