"""What commands print: results on standard output, progress and messages on standard error."""

import re
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

# Control characters but for newline and tab, those that reverse text, and undecodable bytes.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_LISTED = 20
_LOG_INTERVAL_S = 10
_BAR_DELAY_S = 0.3  # quicker work shows no bar


def harmless(text: str) -> str:
    """`text` with whatever could drive a terminal written out as an escape."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def report(result: Any, as_json: bool, summary: str) -> None:
    """End a command: `result`, a dataclass or a dict, as one JSON object, or else `summary`."""
    if not as_json:
        click.echo(harmless(summary))
        return
    import dataclasses
    import json

    fields = result if isinstance(result, Mapping) else dataclasses.asdict(result)
    click.echo(json.dumps(fields, default=str))


def message(text: str) -> None:
    """A line on standard error, above any progress bar."""
    if bars := sys.modules.get("tqdm"):
        bars.tqdm.write(harmless(text), file=sys.stderr)
    else:
        click.echo(harmless(text), err=True)


def list_some(label: str, lines: Sequence[str], total: int | None = None) -> None:
    """The first of `lines` as messages, and how many of `total` are left unsaid."""
    for line in lines[:_MOST_LISTED]:
        message(f"{label}: {line}")
    if (more := (total or len(lines)) - _MOST_LISTED) > 0:
        message(f"{label}: {more:,} more. --json lists more of them.")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns: whole numbers on the right, the rest on the left."""
    rows = list(rows)
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    for column in range(len(header)):
        width = max(len(line[column]) for line in cells)
        align = str.rjust if any(isinstance(row[column], int) for row in rows) else str.ljust
        for line in cells:
            line[column] = align(line[column], width)
    return "\n".join("  ".join(line).rstrip() for line in cells)


def _cell(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else harmless(" ".join(str(value).split()))


class ProgressDisplay:
    """A `Progress` for a `with` block: a bar on a terminal, a line now and then in a log."""

    def __init__(self) -> None:
        self._stage = ""
        self._bar: Any = None
        self._first = 0
        self._began = self._printed = time.monotonic()

    def __enter__(self) -> "ProgressDisplay":
        return self

    def __exit__(self, *_: object) -> None:
        self._close_bar()

    def __call__(self, stage: str, done: int, total: int | None = None, note: str = "") -> None:
        now = time.monotonic()
        if stage != self._stage:
            self._close_bar()
            self._stage, self._first, self._began = stage, done, now
        if sys.stderr.isatty():
            if now - self._began >= _BAR_DELAY_S:
                self._draw(done, total, _cell(note))
        elif now - self._printed >= _LOG_INTERVAL_S:
            self._printed = now
            message(self._line(done, total, _cell(note), now - self._began))

    def _draw(self, done: int, total: int | None, note: str) -> None:
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=harmless(self._stage),
                total=total,
                initial=done,
                unit="",
                unit_scale=(total or 0) >= 100_000,
                miniters=0,
                dynamic_ncols=True,
                leave=False,
            )
        self._bar.total = total
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(done - self._bar.n)

    def _line(self, done: int, total: int | None, note: str, seconds: float) -> str:
        parts = [f"{self._stage}: {done:,}" + (f" of {total:,}" if total else "")]
        if seconds > 0 and done > self._first:
            rate = (done - self._first) / seconds
            parts.append(f"{rate:,.1f} a second")
            if total:
                minutes, rest = divmod(round(max(0, total - done) / rate), 60)
                parts.append(f"{minutes // 60}:{minutes % 60:02}:{rest:02} left")
        return ", ".join([*parts, note] if note else parts)

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
