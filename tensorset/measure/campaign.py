"""Sharing batches among benches, breadth first, so that a run can stop at any time."""

from __future__ import annotations

import heapq
import queue
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorset.measure.bench import Batch, Bench, TaskError
from tensorset.measure.device import Slot
from tensorset.measure.trial import Trial

FIRST_BATCH = 16  # so that every task soon has some records; later batches grow


@dataclass
class Work:
    """What remains of one task."""

    task_id: str
    done: int  # programs, counting those of earlier runs
    left: int
    failures: list[str] = field(default_factory=list)  # the errors since the last good program
    unmeasurable: bool = False


class Visited(NamedTuple):
    """A program has had its first visit."""

    work: Work


class Finished(NamedTuple):
    work: Work
    bench: Bench
    trials: list[Trial]


class GaveUp(NamedTuple):
    work: Work
    reason: str


Event = Visited | Finished | GaveUp


@dataclass(frozen=True)
class Limits:
    batch_size: int
    max_errors: int
    deadline: float  # on the clock of time.monotonic


@contextmanager
def started(slots: Sequence[Slot]) -> Iterator[list[Bench]]:
    """Benches that have passed their self-test. Their workers end with the block."""
    with ExitStack() as stack:
        benches = [stack.enter_context(Bench(slot, len(slots))) for slot in slots]
        with _threads_for(benches) as threads:
            for future in [threads.submit(bench.start) for bench in benches]:
                future.result()
        yield benches


def run_campaign(
    benches: Sequence[Bench],
    works: Sequence[Work],
    take: Callable[[Work, int], Batch],
    limits: Limits,
) -> Generator[Event, None, None]:
    """`take(work, n)` gives the task's next n programs. It is called on the caller's thread."""
    waiting = [(work.done, number) for number, work in enumerate(works) if work.left]
    heapq.heapify(waiting)
    events: queue.Queue[Event | Future[Bench]] = queue.Queue()
    idle = [b for n in range(max(b.capacity for b in benches)) for b in benches if n < b.capacity]
    places = len(idle)
    with _threads_for(benches) as threads:
        while True:
            while idle and waiting and time.monotonic() < limits.deadline:
                number = heapq.heappop(waiting)[1]
                work = works[number]
                if len(work.failures) >= limits.max_errors or not work.left:
                    continue
                size = min(limits.batch_size, work.left)
                if waiting or len(benches) > 1:
                    size = min(size, max(FIRST_BATCH, 3 * work.done // len(benches)))
                batch = take(work, size)
                work.done, work.left = work.done + size, work.left - size
                if work.left:
                    heapq.heappush(waiting, (work.done, number))
                job = threads.submit(_measure, idle.pop(), work, batch, limits, events.put)
                job.add_done_callback(events.put)
            if len(idle) == places:
                return
            event = events.get()
            if isinstance(event, Future):
                idle.append(event.result())
            else:
                yield event


def _measure(
    bench: Bench, work: Work, batch: Batch, limits: Limits, report: Callable[[Event], None]
) -> Bench:
    def go_on(trial: Trial) -> bool:
        report(Visited(work))
        if len(work.failures) >= limits.max_errors:
            return False  # another bench has given up
        if trial.status == "ok":
            work.failures.clear()
        else:
            work.failures.append(f"{trial.status}: {trial.error}")
        if len(work.failures) == limits.max_errors:
            commonest = Counter(work.failures).most_common(1)[0][0]
            reason = f"{limits.max_errors} programs in a row failed, most often with {commonest}"
            report(GaveUp(work, reason))
        return is_wanted()

    def is_wanted() -> bool:
        given_up = work.unmeasurable or len(work.failures) >= limits.max_errors
        return not given_up and time.monotonic() < limits.deadline

    try:
        for trials in bench.measure(batch, go_on, is_wanted):
            report(Finished(work, bench, trials))
    except TaskError as error:
        if not work.unmeasurable:
            work.left, work.unmeasurable = 0, True
            report(GaveUp(work, str(error)))
    return bench


@contextmanager
def _threads_for(benches: Sequence[Bench]) -> Iterator[ThreadPoolExecutor]:
    """A thread for each batch in hand. An exception, such as Ctrl-C's, does not wait for them."""
    with ThreadPoolExecutor(sum(bench.capacity for bench in benches)) as threads:
        try:
            yield threads
        except BaseException:
            for bench in benches:
                bench.interrupt()
            raise
