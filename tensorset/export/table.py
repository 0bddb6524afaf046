"""Writing the training table."""

import json
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

_METADATA_KEY = "tensorset"
_DISTINCT = ("program_id", "steps", "latency_s", "throughput")  # a dictionary is no use for these


def write_table(
    path: Path, columns: pa.Schema, chunks: Iterable[pa.Table], metadata: Mapping[str, Any]
) -> None:
    """A row group for each chunk, compressed on a thread while the next is being made."""
    flat = [field.name for field in columns if not pa.types.is_nested(field.type)]
    repetitive = [name for name in flat if name not in _DISTINCT]
    with (
        pa.OSFile(os.fsencode(path), "w") as sink,
        pq.ParquetWriter(
            sink,
            columns.with_metadata({_METADATA_KEY: json.dumps(metadata)}),
            compression="zstd",
            use_dictionary=repetitive,
            write_statistics=repetitive,
        ) as writer,
        ThreadPoolExecutor(1) as thread,
    ):
        writing: Future[None] | None = None
        for chunk in chunks:
            if writing:
                writing.result()
            writing = thread.submit(writer.write_table, chunk)
        if writing:
            writing.result()
