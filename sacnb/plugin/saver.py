"""Checkpoints and models under ML-Agents' names, each written whole or not at all."""

import inspect
import io
from pathlib import Path

import torch
from mlagents.trainers.model_saver.torch_model_saver import TorchModelSaver
from mlagents.trainers.settings import SerializationSettings
from mlagents.trainers.torch_entities.model_serialization import exporting_to_onnx
from mlagents_envs.logging_util import get_logger

from sacnb.core.checkpoint import write_checkpoint
from sacnb.errors import InputError
from sacnb.files import write_atomically
from sacnb.workloads.run_folder import CHECKPOINT

logger = get_logger(__name__)


class SacnbSaver(TorchModelSaver):
    """Every path is made absolute before use: sacnb would expand a leading `~`, and ML-Agents does not."""

    @property
    def folder(self) -> Path:
        return Path(self.model_path).absolute()

    def save_checkpoint(self, behavior_name: str, step: int) -> tuple[str, list[str]]:
        """It returns the paths of the numbered model and checkpoint, and raises if those cannot be written."""
        state = {name: module.state_dict() for name, module in self.modules.items()}
        try:
            write_checkpoint(self.folder / CHECKPOINT, state)
        except InputError as error:  # the numbered one holds the same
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
