"""ML-Agents' `last_replay_buffer.hdf5`, read and written a little at a time."""

from pathlib import Path

import h5py
from mlagents.trainers.buffer import AgentBuffer, BufferKey

from sacnb.files import replacing
from sacnb.learner import Learner
from sacnb.plugin.buffers import stock_fields, to_columns

NAME = "last_replay_buffer.hdf5"


def save_replay(learner: Learner, path: Path) -> None:
    replay, start = learner.replay, 0
    with replacing(path) as stream, h5py.File(stream, "w") as file:
        for chunk in replay.chunks():
            for key, values in stock_fields(chunk, learner.workload).items():
                packing = {"chunks": values.shape, "compression": "gzip"} if values.size else {}
                if (name := AgentBuffer._encode_key(key)) not in file:
                    file.create_dataset(name, (len(replay), *values.shape[1:]), "f", **packing)
                file[name][start : start + len(values)] = values
            start += len(chunk["masks"])


def load_replay(learner: Learner, path: Path) -> None:
    replay = learner.replay
    with h5py.File(path, "r") as file:
        fields = {AgentBuffer._decode_key(name): dataset for name, dataset in file.items()}
        # After `sac` has resumed from sacnb's file, the fields that only it keeps are shorter than the others.
        rows = len(fields.get(BufferKey.MASKS, ())) // replay.length * replay.length
        for start in range(0, rows, replay.rows_per_chunk):
            replay.add(to_columns(fields, learner.workload, start, min(start + replay.rows_per_chunk, rows)))
