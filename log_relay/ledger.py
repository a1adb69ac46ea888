"""Knows which records of a run's log a tracker still lacks."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path

from log_relay.files import atomic_write, read_json, write_json
from log_utils import Record, parse_record, warn

# Whether the line before the record in hand has the same step. Only a relay can tell that from a redone step.
continues_step: ContextVar[bool | None] = ContextVar("continues_step", default=None)


class Ledger:
    """NAME.sent has four bytes for each line sent: the CRC of the log up to there. NAME.job has the outcome sent."""

    def __init__(self, log: Path, path: Path) -> None:
        self.log, self.path = log, path
        self.checksums = bytearray(path.read_bytes() if path.exists() else b"")
        self.outcome = read_json(path.with_suffix(".job"))
        self.rewind()

    def rewind(self) -> None:
        self.offset = self.count = self.checksum = 0
        self.last_line = b""

    def next_lines(self) -> list[bytes]:
        """Some of the whole lines that follow the last one. After a rollback they start from the first again."""
        lines = []
        with suppress(FileNotFoundError), self.log.open("rb") as file:
            file.seek(self.offset - len(self.last_line))
            lines = file.readlines(len(self.last_line) + 2**16)
        if self.last_line and (not lines or lines.pop(0) != self.last_line):
            self.rewind()
            return self.next_lines()
        return [line for line in lines if line.endswith(b"\n")]

    def unsent(self) -> Iterator[Record]:
        """Yields the records that the tracker lacks by now. Each counts as sent once the next is asked for."""
        while lines := self.next_lines():
            for line in lines:
                checksum = zlib.crc32(line, self.checksum)
                place = slice(4 * self.count, 4 * self.count + 4)
                if self.checksums[place] != checksum.to_bytes(4):
                    if record := parse_record(line):
                        continues_step.set(parse_record(self.last_line).get("step") == record["step"])
                        yield record
                    else:
                        warn(f"skipped line {self.count + 1} of {self.log}: it is damaged")
                    self.checksums[place] = checksum.to_bytes(4)
                self.offset += len(line)
                self.count += 1
                self.checksum, self.last_line = checksum, line

    def save(self, job: Record) -> None:
        with atomic_write(self.path) as file:
            file.write(self.checksums)
        if job.get("exit_code") is not None:
            write_json(self.path.with_suffix(".job"), job)
            self.outcome = job
