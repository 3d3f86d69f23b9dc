"""TensorBoard event files, written without a thread or an open file."""

from __future__ import annotations

import math
import os
import struct
from pathlib import Path

from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2

from .._clock import time
from .escaping import plain
from .folder import write_all


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _checksum(data: bytes) -> bytes:
    """Masked CRC-32C. TensorBoard's own would import its file systems, boto3 and fsspec among them."""
    crc, table = 0xFFFFFFFF, _CRC_TABLE
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def _record(**fields: object) -> bytes:
    data: bytes = event_pb2.Event(wall_time=time.time(), **fields).SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


class EventWriter:
    """Keeps events in memory until `flush`, which raises OSError if it can't write them."""

    def __init__(self, folder: Path, max_file_bytes: float = math.inf) -> None:
        self._folder, self._max_file_bytes = folder, max_file_bytes
        self._file: Path | None = None
        self._files_begun = 0
        self._pending: list[bytes] = []

    def add_scalars(self, values: dict[str, float], step: int) -> None:
        summary = summary_pb2.Summary()
        for tag, value in values.items():
            if math.isfinite(value):
                summary.value.add(tag=plain(tag), simple_value=value)
        if summary.value:
            self._pending.append(_record(step=step, summary=summary))

    def add_text(self, tag: str, markdown: str, step: int) -> None:
        summary = summary_pb2.Summary()
        value = summary.value.add(tag=tag)
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = types_pb2.DT_STRING
        value.tensor.tensor_shape.dim.add(size=1)
        value.tensor.string_val.append(markdown.encode("utf-8", "replace"))
        self._pending.append(_record(step=step, summary=summary))

    def withdraw_from(self, step: int) -> None:
        """TensorBoard drops what came after the step of a restart. It passes over the first one."""
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._pending += [_record(step=step, session_log=start)] * 2

    def move_to(self, folder: Path) -> None:
        if folder != self._folder:
            self._folder, self._file = folder, None

    def flush(self) -> None:
        records, self._pending = self._pending, []
        if not records:
            return
        # A failed write may leave half a record, which hides all that follows it, so that file is given up.
        path, self._file = self._file, None
        if path is None or not path.exists() or path.stat().st_size > self._max_file_bytes:
            path = self._next_file()
            records.insert(0, _record(file_version="brain.Event:2"))
        with open(path, "ab", buffering=0) as file:
            write_all(file.fileno(), b"".join(records))
        self._file = path

    def _next_file(self) -> Path:
        self._files_begun += 1  # TensorBoard reads a folder's files in the order of their names
        unique = f"{self._files_begun:04}.{os.urandom(4).hex()}"
        return self._folder / f"events.out.tfevents.{int(time.time())}.gpu_doctor.{unique}"
