"""ML-Agents' `last_replay_buffer.hdf5`, read and written a little at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import h5py
from mlagents.trainers.buffer import AgentBuffer, BufferKey

from sacnb.files import replacing
from sacnb.interrupts import current_reaction, on_interrupt
from sacnb.learner import Learner
from sacnb.plugin.buffers import stock_fields, to_columns

NAME = "last_replay_buffer.hdf5"


class _QuietStream:
    """HDF5 crashes the process after an exception in its file's methods, so this keeps it to be raised later."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream, self.tell = stream, stream.tell
        self.failure: BaseException | None = None
        self._react = current_reaction()

    def _quietly(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self.stream, method)(*arguments)
        except OSError as error:
            self.failure = self.failure or error

    def read(self, size: int) -> bytes:
        return self._quietly("read", size) or b""

    def write(self, content: bytes) -> int:
        self._quietly("write", content)
        return len(content)

    def seek(self, *place: int) -> None:
        self._quietly("seek", *place)

    def truncate(self, size: int) -> None:
        self._quietly("truncate", size)

    def flush(self) -> None:
        self._quietly("flush")

    def interrupt(self) -> None:
        try:
            self._react()
        except KeyboardInterrupt as error:
            self.failure = error

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure


@contextmanager
def hdf5_stream(path: Path) -> Iterator[_QuietStream]:
    """A file for h5py that takes the path's place once it is whole."""
    with replacing(path) as file:
        stream = _QuietStream(file)
        try:
            with on_interrupt(stream.interrupt):
                yield stream
        finally:  # whatever else went wrong followed from it
            stream.raise_failure()


def save_replay(learner: Learner, path: Path) -> None:
    replay, start = learner.replay, 0
    with hdf5_stream(path) as stream, h5py.File(stream, "w") as file:
        for chunk in replay.chunks():
            for key, values in stock_fields(chunk, learner.workload).items():
                packing = {"chunks": values.shape, "compression": "gzip"} if values.size else {}
                if (name := AgentBuffer._encode_key(key)) not in file:
                    file.create_dataset(name, (len(replay), *values.shape[1:]), "f", **packing)
                file[name][start : start + len(values)] = values
                stream.raise_failure()
            start += len(chunk["masks"])


def load_replay(learner: Learner, path: Path) -> None:
    replay = learner.replay
    with h5py.File(path, "r") as file:
        fields = {AgentBuffer._decode_key(name): dataset for name, dataset in file.items()}
        # After `sac` has resumed from sacnb's file, the fields that only it keeps are shorter than the others.
        rows = len(fields.get(BufferKey.MASKS, ())) // replay.length * replay.length
        for start in range(0, rows, replay.rows_per_chunk):
            replay.add(to_columns(fields, learner.workload, start, min(start + replay.rows_per_chunk, rows)))
