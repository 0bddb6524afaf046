"""Telling Ansor's logs from other files, and reading their lines in bounded memory."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Literal, cast

from tensorset.ansor.log_lines import MAX_LINE, Lines
from tensorset.errors import TensorSetError

MAX_EXPANSION = 400  # of a gzip stream; real logs are at 10 to 40
_FREE_BYTES = 4 << 20  # a smaller stream may expand by any ratio
_HEAD_BYTES = 2 * MAX_LINE  # a log has a record in its first so many bytes
PIECE_CHARACTERS = 2 << 20

_ANSOR = re.compile(rb'"i"\s*:\s*\[\s*\[')
_COMMENTS = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s++|#[^\r\n]*+)*+")
_ARCHIVE = "is an archive. Unpack it, and import the folder."
_ONLY_ANSOR = "Its schedules are not Ansor's steps, and cannot be imported."
_SIGNATURES = (
    (rb"\A(?:PK\x03\x04|[\s\S]{257}ustar)", _ARCHIVE),
    (rb"\A(?:\xff\xfe|\xfe\xff)", "is UTF-16 text. Save it as UTF-8."),
    (rb"\A(?:BZh|\xfd7zXZ|\x28\xb5\x2f\xfd)", "is compressed, but not with gzip. Unpack it."),
)
_OTHER_LOGS = (
    (rb'"(?:input|i)"\s*:\s*\[\s*"', f"is an AutoTVM log. {_ONLY_ANSOR}"),
    (rb'(?m)^\[(?:\d+, ?\[\[|"\d+", ?")', f"is a MetaSchedule database. {_ONLY_ANSOR}"),
)


class ForeignFileError(TensorSetError):
    """The file is something else than a log or a task file. In a folder it is passed over."""


class CutShortError(TensorSetError):
    def __init__(self, line: int) -> None:
        super().__init__("the gzip stream is cut short here")
        self.line = line


def kind_of(path: Path) -> Literal["tasks", "log", "empty"]:
    """What the file is, by its first bytes."""
    name = path.name.lower().removesuffix(".gz")
    if name.endswith(".relay.pkl"):
        raise ForeignFileError(
            f"{path} holds a network in Relay, not its tasks. Import the .task.pkl file beside it."
        )
    if not path.is_file():
        raise ForeignFileError(f"{path} is not an ordinary file. Save the log to one.")
    if name.endswith(".pkl"):
        return "tasks"
    head = b""
    with _opened(path) as (stream, _), suppress(EOFError):
        while len(head) < _HEAD_BYTES and not _ANSOR.search(head) and (more := stream.read1()):
            head += more
    if re.match(rb"\x80[\x02-\x05]", head):
        return "tasks"
    for pattern, what in _SIGNATURES if _ANSOR.search(head) else _SIGNATURES + _OTHER_LOGS:
        if re.search(pattern, head):
            raise ForeignFileError(f"{path} {what}")
    if _ANSOR.search(head):
        return "log"
    if len(head) < _HEAD_BYTES and _COMMENTS.fullmatch(head):
        return "empty"
    raise ForeignFileError(f"{path} is neither a log of Ansor nor a task file.")


def read_lines(path: Path) -> Iterator[tuple[Lines, int]]:
    """Some lines at a time, each with how many bytes of the file have been read.

    A line that is too long comes as its first `MAX_LINE + 1` characters.
    """
    _check_stream(path)
    with _opened(path) as (stream, file):
        # Bytes that are not UTF-8 survive as far as the parser, which then refuses their line.
        text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
        piece, size = Lines(str(path), 1, []), 0
        try:
            while line := text.readline(MAX_LINE + 1):
                rest = line
                while len(rest) > MAX_LINE and not rest.endswith("\n"):
                    rest = text.readline(MAX_LINE + 1)
                piece.texts.append(line)
                size += len(line)
                if size >= PIECE_CHARACTERS:
                    yield piece, file.tell()
                    piece, size = Lines(piece.path, piece.first + len(piece.texts), []), 0
        except EOFError:
            yield piece, file.tell()
            raise CutShortError(piece.first + len(piece.texts)) from None
        yield piece, file.tell()


def _check_stream(path: Path) -> None:
    """Inflate a gzip file to its end, where the checksum is, before trusting a number in it."""
    with _opened(path) as (stream, file), suppress(EOFError):
        size = 0
        while stream is not file and (more := stream.read(1 << 20)):
            size += len(more)
            if size > max(_FREE_BYTES, MAX_EXPANSION * file.tell()):
                raise TensorSetError(
                    f"{path} expands more than {MAX_EXPANSION} times, which no real log does. "
                    "If it is one, unpack it first."
                )


@contextmanager
def _opened(path: Path) -> Iterator[tuple[io.BufferedReader, IO[bytes]]]:
    """The file's content, inflated if it is gzipped, and the file itself."""
    try:
        with path.open("rb") as file:
            gzipped = file.peek(2)[:2] == b"\x1f\x8b"
            yield cast(io.BufferedReader, gzip.GzipFile(fileobj=file)) if gzipped else file, file
    except (zlib.error, gzip.BadGzipFile) as error:
        raise TensorSetError(f"{path} is a damaged gzip file. Copy it again.") from error
    except OSError as error:
        raise TensorSetError(f"cannot read {path}: {os.strerror(error.errno or 0)}.") from error
