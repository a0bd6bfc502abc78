"""Save checkpoints, ONNX models and replay buffers atomically, under ML-Agents' file names.

The replay buffer, `last_replay_buffer.hdf5`, is read and written in chunks.
"""

import inspect
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partialmethod
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np
import torch
from mlagents.trainers.buffer import AgentBuffer
from mlagents.trainers.model_saver.torch_model_saver import TorchModelSaver
from mlagents.trainers.settings import SerializationSettings
from mlagents.trainers.torch_entities.model_serialization import exporting_to_onnx

from sacnb.core.checkpoint import write_checkpoint
from sacnb.core.errors import InputError
from sacnb.core.files import replacing, write_atomically
from sacnb.core.interrupts import current_reaction, on_interrupt
from sacnb.core.storage import Replay

from ..record import CHECKPOINT
from .buffers import buffer_key
from .run import logger

REPLAY_FILE = "last_replay_buffer.hdf5"


class SacnbSaver(TorchModelSaver):
    """A model saver with atomic writes.

    Every path is made absolute before use, because sacnb would expand a leading `~` and ML-Agents does not.
    """

    @property
    def folder(self) -> Path:
        return Path(self.model_path).absolute()

    def save_checkpoint(self, behavior_name: str, step: int) -> tuple[str, list[str]]:
        """Save `checkpoint.pt` and the numbered model and checkpoint; return the numbered paths.

        Only a failure to write the numbered files raises.
        """
        state = {name: module.state_dict() for name, module in self.modules.items()}
        try:
            write_checkpoint(self.folder / CHECKPOINT, state)
        except InputError as error:  # the numbered checkpoint has the same state
            logger.warning(f"The checkpoint for --resume was not renewed: {error}")
        numbered = str(Path(self.model_path, f"{behavior_name}-{step}"))
        write_checkpoint(Path(f"{numbered}.pt").absolute(), state)
        self.export(numbered, behavior_name)
        return f"{numbered}.onnx", [f"{numbered}.pt"]

    def export(self, output_filepath: str, behavior_name: str) -> None:
        options = {name: getattr(self.exporter, name) for name in ("input_names", "output_names", "dynamic_axes")}
        options["opset_version"] = SerializationSettings.onnx_opset
        if "dynamo" in inspect.signature(torch.onnx.export).parameters:
            options["dynamo"] = False  # recent torch defaults to an exporter that ML-Agents' networks do not suit
        model = io.BytesIO()
        with exporting_to_onnx():
            torch.onnx.export(self.policy.actor, self.exporter.dummy_input, model, **options)  # type: ignore[arg-type]
        path = Path(f"{output_filepath}.onnx").absolute()
        logger.info(f"Exported {write_atomically(path, model.getvalue())}")

    def copy_final_model(self, source_nn_path: str) -> None:
        try:
            copy = write_atomically(f"{self.folder}.onnx", Path(source_nn_path).read_bytes())
        except (InputError, OSError) as error:
            logger.warning(f"The final model is {source_nn_path}. Its copy was not written: {error}")
        else:
            logger.info(f"Copied {source_nn_path} to {copy}.")


class _QuietStream:
    """A file wrapper that defers I/O errors and Ctrl-C, because an exception in a file method crashes HDF5."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream = stream
        self.tell = stream.tell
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

    seek = partialmethod(_quietly, "seek")
    truncate = partialmethod(_quietly, "truncate")
    flush = partialmethod(_quietly, "flush")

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
    """Yield a file for h5py that replaces `path` once it is completely written."""
    with replacing(path) as file:
        stream = _QuietStream(file)
        try:
            with on_interrupt(stream.interrupt):
                yield stream
        finally:  # a deferred error is the cause of any later one
            stream.raise_failure()


def _dataset_name(column: str) -> str:
    return AgentBuffer._encode_key(buffer_key(column))


def save_replay(path: Path, *replays: Replay) -> None:
    """Write the columns of parallel buffers. As in ML-Agents, the signals' scaled rewards are not saved."""
    with hdf5_stream(path) as stream, h5py.File(stream, "w") as file:
        for replay in replays:
            for number, chunk in enumerate(replay.chunks()):
                start = number * replay.rows_per_chunk
                for column, values in chunk.items():
                    if column.startswith("rewards/"):
                        continue
                    name = _dataset_name(column)
                    if name not in file:
                        packing = {"chunks": values.shape, "compression": "gzip"} if values.size else {}
                        file.create_dataset(name, (len(replay), *values.shape[1:]), "f", **packing)
                    file[name][start : start + len(values)] = values
                    stream.raise_failure()


def load_replay(path: Path, replay: Replay, rewards: Replay, strength: float) -> None:
    """Fill a buffer and its parallel buffer of the environment's `rewards`, which `strength` scales.

    Intrinsic rewards come back as 0, because every update computes them anew.
    """
    with h5py.File(path, "r") as file:
        # After `sac` has resumed from sacnb's file, the fields that only `sac` writes are shorter than the others.
        rows = len(file.get(_dataset_name("masks"), ())) // replay.length * replay.length
        for start in range(0, rows, replay.rows_per_chunk):
            stop = min(start + replay.rows_per_chunk, rows)
            columns: dict = {}
            for name, shape in (replay.shapes | rewards.shapes).items():
                is_saved = not name.startswith("rewards/") and 0 not in shape
                values = file[_dataset_name(name)][start:stop] if is_saved else np.zeros((stop - start, *shape))
                columns[name] = values.astype(np.int64 if name == "discrete_actions" else np.float32)
            columns["rewards/extrinsic"] = strength * (columns["reward"] + columns["group_reward"])
            replay.add(columns)
            rewards.add(columns)
