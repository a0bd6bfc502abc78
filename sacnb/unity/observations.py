"""Decode Unity's observation messages into channel-first arrays."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from mlagents_envs.base_env import BehaviorSpec, DimensionProperty, ObservationType
from PIL import Image

from sacnb.core.aliases import Array, NamedValues
from sacnb.core.errors import InputError
from sacnb.core.workload import LARGEST_IMAGE_SIDE

LAYOUT_BY_SPATIAL_AXES: dict[tuple, str] = {(False, True, True): "chw", (True, True, False): "hwc"}
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


def _pictures(message: Any) -> Sequence[Image.Image]:
    """Open an observation's PNGs without decoding their pixels. More than three channels take several PNGs."""
    parts = bytes(message.compressed_data).split(PNG_SIGNATURE)[1:]
    try:
        pictures = [Image.open(io.BytesIO(PNG_SIGNATURE + part), formats=["PNG"]) for part in parts]
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        pictures = []
    if not pictures:
        raise InputError("an observation's PNG is damaged")
    return pictures


def _detect_layout(message: Any) -> str | None:
    """Infer "chw" or "hwc" from the PNG size, the dimension properties or the shape; return None if ambiguous."""
    first, middle, last = message.shape
    if message.compression_type:
        width, height = _pictures(message)[0].size
        return "chw" if (middle, last) == (height, width) else "hwc"
    spatial = tuple(kind == DimensionProperty.TRANSLATIONAL_EQUIVARIANCE for kind in message.dimension_properties)
    if any(spatial):
        return LAYOUT_BY_SPATIAL_AXES.get(spatial)
    channels, side = sorted([first, last])
    if channels < side and (channels <= 4 < side or side == middle):
        return "chw" if first == channels else "hwc"
    return None


class ObservationReader:
    """The decoder for one sensor's messages. The first message fixes the shape and the image layout."""

    def __init__(self, first: Any, image_layout: str | None = None) -> None:
        if image_layout not in (None, "chw", "hwc"):
            raise InputError(f"image_layout must be chw or hwc, not {image_layout!r}")
        self.sent_shape = shape = tuple(first.shape)
        if not 1 <= len(shape) <= 3 or min(shape) < 0 or (len(shape) == 3 and max(shape) > LARGEST_IMAGE_SIDE):
            raise InputError(
                f"an observation has the impossible shape {shape}; an image's limit is {LARGEST_IMAGE_SIDE}"
            )
        self.is_compressed = bool(first.compression_type)
        self.channels_last = False
        if len(shape) == 3 and math.prod(shape):
            layout = image_layout if image_layout and not self.is_compressed else _detect_layout(first)
            if layout is None:
                raise InputError(
                    f"the image shape {shape} could be channel-first or channel-last: choose with --image-layout "
                    "(image_layout= in Python), chw from ML-Agents release 21 on and hwc before"
                )
            self.channels_last = layout == "hwc"
        self.shape = (shape[2], shape[0], shape[1]) if self.channels_last else shape

    def read(self, message: Any) -> Array:
        if tuple(message.shape) != self.sent_shape:
            raise InputError(f"an observation changes its shape from {self.sent_shape} to {tuple(message.shape)}")
        if message.compression_type:
            return self._decompress(message)
        values = np.array(message.float_data.data[:], np.float32)
        if values.size != math.prod(self.shape):
            raise InputError(f"an observation of shape {self.sent_shape} has {values.size} values")
        if not np.isfinite(values).all():
            raise InputError("an observation holds NaN or infinity")
        values = values.reshape(self.sent_shape)
        return values.transpose(2, 0, 1) if self.channels_last else values

    def _decompress(self, message: Any) -> Array:
        pictures = _pictures(message)
        channels = self.shape[0]
        if any(picture.size[::-1] != self.shape[1:] for picture in pictures) or len(pictures) > channels:
            raise InputError(f"an observation's PNGs do not match its shape {self.sent_shape}")
        try:
            planes = np.concatenate([np.asarray(picture.convert("RGB")) for picture in pictures], axis=2)
        except (OSError, ValueError, SyntaxError):
            raise InputError("an observation's PNG is damaged") from None
        planes = planes.transpose(2, 0, 1) / np.float32(255)
        # The mapping names each plane's channel; planes that share one are averaged, as for greyscale.
        targets = np.array(message.compressed_channel_mapping or ([0] * 3 if channels == 1 else range(len(planes))))
        if len(targets) != len(planes) or not set(range(channels)) <= set(targets):
            raise InputError(f"an observation's PNGs do not hold its {channels} channels")
        if targets.tolist() == list(range(channels)):
            return planes
        return np.stack([planes[targets == channel].mean(axis=0) for channel in range(channels)])


def shapes_of(spec: BehaviorSpec) -> NamedValues:
    """Return a behaviour's observation shapes, action sizes and goal sensors as `Workload` fields."""
    sensors = spec.observation_specs
    return {
        "observations": [list(map(int, sensor.shape)) for sensor in sensors],
        "continuous": int(spec.action_spec.continuous_size),
        "branches": list(map(int, spec.action_spec.discrete_branches)),
        "goals": [i for i, sensor in enumerate(sensors) if sensor.observation_type == ObservationType.GOAL_SIGNAL],
    }
