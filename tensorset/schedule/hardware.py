"""What the search space and its limits depend on."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Hardware:
    """Ansor's hardware parameters, in the order of its logs. Sizes are in bytes."""

    cores: int
    vector_bytes: int
    cache_line: int
    max_shared: int  # of a block
    max_local: int  # of a thread
    max_threads: int  # of a block
    max_vthread: int
    warp: int

    @classmethod
    def cpu(cls, cores: int) -> Hardware:
        return cls(cores, 64, 64, 0, 0, 0, 0, 0)

    @classmethod
    def cuda(cls) -> Hardware:
        """What every CUDA device offers, and what TenSet's logs record."""
        return cls(-1, 16, 64, 48 * 1024, 2**31 - 1, 1024, 8, 32)

    @property
    def gpu(self) -> bool:
        return self.warp > 0
