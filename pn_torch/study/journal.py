"""An append-only file of JSON records that survives crashes. ``docs/formats.md`` has the format."""

from __future__ import annotations

import errno
import json
import os
import re
import sys
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from filelock import BaseFileLock, FileLock

if sys.platform != "win32":
    import fcntl

Record: TypeAlias = dict[str, Any]

FORMAT, VERSION = "pn_torch.study", 3

_START = f'{{"format":"{FORMAT}"'.encode()
_CHECKSUM = re.compile(rb',"crc":"([0-9a-f]{8})"}')


class JournalError(ValueError):
    """Stored values are damaged, too new, or from another run or function. None is lost."""


class JournalLost(JournalError):
    """A journal went away while it was in use."""


class Journal:
    """One process's view of a journal.

    Each line ends with the CRC-32 of the lines so far, so a changed, missing or moved line is
    noticed. A last line that stops before its checksum was never acknowledged: it is ignored,
    and the next record overwrites it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        # The byte after the last record that was read, the count of records, and their checksum.
        self._position = (0, 0, 0)

    @property
    def empty(self) -> bool:
        """Whether no record has been read."""
        return not self._position[1]

    def lock(self, suffix: str) -> BaseFileLock:
        """A lock between processes, which ends with its holder."""
        return FileLock(f"{self.path}.{suffix}")

    @contextmanager
    def locked(self, apply: Callable[[Record], None]) -> Iterator[None]:
        """Keep other processes out, after passing each new record to ``apply``."""
        # An archived journal can be read without the lock, which its folder might not take.
        archived = self.path.exists() and not os.access(self.path, os.W_OK)
        with nullcontext() if archived else self.lock("lock"):
            # NFS may answer from its cache that a file is missing or short, but it asks the
            # server when the file is opened to be created. So only an open file is believed.
            try:
                file = open(self.path, "a+b" if self.empty and not archived else "rb")  # noqa: SIM115
            except FileNotFoundError:
                if self.empty:
                    raise
                raise self._lost("deleted") from None
            with file:
                self._read(file, apply)
            yield

    def append(self, record: Record, apply: Callable[[Record], None]) -> None:
        """Write a record, sync it and pass it to ``apply``, all within :meth:`locked`."""
        offset, count, checksum = self._position
        if not count:
            record = {"format": FORMAT, "version": VERSION, **record}
        text = json.dumps(record, separators=(",", ":"), allow_nan=False, default=as_lists)
        body = text[:-1].encode()
        checksum = zlib.crc32(body, checksum)
        line = b'%s%s,"crc":"%08x"}' % (b"\n" if count else b"", body, checksum)
        # Unbuffered, so that nothing of a failed write is left to follow its removal.
        with open(self.path, "r+b", buffering=0) as file:
            try:
                # A record's line break is written again with the next, in case it was torn off.
                file.seek(offset)
                rest = line + b"\n"
                while rest:
                    rest = rest[file.write(rest) :]
                file.truncate()
                _flush(file.fileno())
                if not count:
                    for folder in self.path.parents:  # each is an entry in the next, and may be new
                        _sync(folder)
            except OSError:
                file.truncate(min(offset + bool(count), file.seek(0, os.SEEK_END)))
                raise
        apply(record)
        self._position = (offset + len(line), count + 1, checksum)

    def _read(self, file: IO[bytes], apply: Callable[[Record], None]) -> None:
        offset, count, checksum = self._position
        ending = b'%08x"}' % checksum if count else b""
        file.seek(offset - len(ending))
        if count and file.readline().rstrip() != ending:
            raise self._lost("replaced or cut short")
        end = file.tell()
        for raw in file:
            # Editors add a byte-order mark and blank lines, which the checksums leave out.
            end, line = end + len(raw), raw.removeprefix(BOM_UTF8).lstrip()
            start = end - len(line)
            if not line:
                continue
            if not count:
                self._check_format(line)
            found = _CHECKSUM.search(line)
            if not found and not line.endswith(b"\n"):
                break
            checksum = zlib.crc32(line[: found.start()] if found else b"", checksum)
            if not found or int(found[1], 16) != checksum or line[found.end() :].strip():
                raise self._damaged(start, "its checksum is missing or wrong, as after an edit")
            try:
                apply(json.loads(line))
            except (LookupError, TypeError, json.JSONDecodeError) as error:
                raise self._damaged(start, f"it is not a record ({error!r})") from error
            count += 1
            self._position = (start + found.end(), count, checksum)
        if self._position[0] != offset:
            # The writer may have been killed before it synced what now counts as known.
            _sync(self.path)

    def _check_format(self, line: bytes) -> None:
        """Look at the first line before its checksum, which a newer format may define otherwise."""
        version = re.search(rb'"version": ?(\d+)', line)
        if FORMAT.encode() in line:
            if version and int(version[1]) > VERSION:
                raise JournalError(
                    f"{self.path} has format version {int(version[1])}, which is newer than this "
                    f"pn_torch reads ({VERSION}). Upgrade pn_torch."
                )
        elif not _START.startswith(line):
            raise JournalError(f"{self.path} is not a study's journal, or its line 1 is damaged.")

    def _lost(self, how: str) -> JournalLost:
        return JournalLost(
            f"{self.path} was {how} while it was in use. The study still holds its values: to go "
            "on, pass resume=study.result() with a new path."
        )

    def _damaged(self, offset: int, cause: str) -> JournalError:
        number = self.path.read_bytes().count(b"\n", 0, offset) + 1
        return JournalError(
            f"{self.path} is damaged at line {number}: {cause}. The file was left as it is; "
            "a copy of the lines before that one is a valid journal."
        )


def as_lists(array: np.ndarray) -> Any:
    """JSON has no infinity or NaN: a logarithm of zero is ``"-inf"``, and what is unknown null."""
    if np.isnan(array).any():
        return np.where(np.isnan(array), np.array(None), array).tolist()
    if np.isneginf(array).any():
        return np.where(np.isneginf(array), "-inf", array.astype(object)).tolist()
    return array.tolist()


def _flush(descriptor: int) -> None:
    os.fsync(descriptor)
    # On macOS that only reaches the drive's cache, which a power cut empties.
    if sys.platform != "win32" and hasattr(fcntl, "F_FULLFSYNC"):
        with _if_supported():
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _sync(path: Path) -> None:
    with _if_supported():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _flush(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _if_supported() -> Iterator[None]:
    """Some systems refuse to sync a folder, a file that is only read, or a drive's cache."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise
