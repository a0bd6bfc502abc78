"""The layers of the image encoders, and their kernels.

Images are shaped (rows, channels, height, width), and are channels-last in memory. A window is read where it lies:
`corners` has the offset of each window, and `taps` the offsets within a window, in the order of torch's weights.
In a backward pass, the errors have replaced the layer's outputs.
"""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn

from sacnb.core.aliases import Shape
from sacnb.core.layers import ResidualBlock, Swish

from . import kernels, tile_code
from .compiler import Array, Indices, Kernel, Matrix, Vector, aligned_zeros, f32
from .flat import side_by_side
from .kernels import ONE
from .lane import Lane, as_matrix
from .layers import Chain, Layer, Linear
from .products import copy, spans

WINDOWS_AT_A_TIME = 200


@Kernel
def leaky_relu(values: Vector, leak: float, slopes: Vector) -> None:
    """Apply a leaky ReLU to `values` in place, and write its derivative into `slopes`."""
    for place in range(len(values)):
        slopes[place] = slope = ONE if values[place] > 0 else f32(leak)
        values[place] *= slope


@Kernel
def add_windows(windows: Matrix, corners: Indices, taps: Indices, images: Vector) -> None:
    """Overwrite `images` with the sum of the overlapping `windows`."""
    for place in range(len(images)):
        images[place] = 0
    for row in range(len(windows)):
        window = windows[row]
        image = images[corners[row] :]
        for tap in range(len(taps)):
            image[np.uint64(taps[tap])] += window[tap]


@Kernel
def add(left: Vector, right: Vector) -> None:
    for place in range(len(left)):
        left[place] += right[place]


@Kernel
def pad(lines: Matrix, height: int, padded_lines: Matrix) -> None:
    """Copy the lines of images of this `height` into the middle of images that have a border of one pixel."""
    margin = (padded_lines.shape[1] - lines.shape[1]) // 2
    for number in range(len(lines)):
        line = lines[number]
        padded = padded_lines[number + 2 * (number // height) + 1, margin:]
        for place in range(len(line)):
            padded[place] = line[place]


@Kernel
def max_pool_gradients(errors: Matrix, corners: Indices, winners: Matrix, images: Vector) -> None:
    for place in range(len(images)):
        images[place] = 0
    for row in range(len(errors)):
        window = images[corners[row] :]
        for channel in range(errors.shape[1]):
            window[np.uint64(np.int32(winners[row, channel]) + channel)] += errors[row, channel]


def _flat(images: Array) -> Array:
    return as_matrix(images).reshape(-1)


def _pixels(images: Array) -> Array:
    return _flat(images).reshape(-1, images.shape[1])


def _as_images(pixels: Array, grid: Shape) -> Array:
    """View a matrix with a row for each pixel as images. `grid` is their number, height and width."""
    return pixels.reshape(*grid, -1).transpose(0, 3, 1, 2)


def _offsets(view: Array, axes: list[int]) -> Array:
    """Return the offsets, in floats, of all places along these axes of a view."""
    grid = np.ix_(*(np.arange(view.shape[axis], dtype=np.int64) * view.strides[axis] for axis in axes))
    return np.ravel(sum(grid)) // view.itemsize


class _Windows:
    """The windows of a batch of images."""

    def __init__(self, images: Array, size: tuple[int, ...], stride: int = 1) -> None:
        windows = sliding_window_view(images, size, (2, 3))[:, :, ::stride, ::stride]
        self.grid = len(images), *windows.shape[2:4]
        self.corners = _offsets(windows, [0, 2, 3])
        self.taps = _offsets(windows, [1, 4, 5])
        self.places = images.ctypes.data + 4 * self.corners, 4 * self.taps  # in bytes


def _padded(lane: Lane, name: str, images: Array) -> Array:
    """Record a copy of images with a border of zeros, and return it."""
    rows, channels, height, width = images.shape
    padded = lane.scratch(name, rows, height + 2, width + 2, channels)
    lane.record(pad, _flat(images).reshape(rows * height, -1), height, padded.reshape(rows * (height + 2), -1))
    return padded.transpose(0, 3, 1, 2)


class Convolution(Linear):
    """A convolution, followed by a leaky ReLU unless its `leak` is 1.

    A linear layer on flattened images is one whose window is a whole image. Only resnet pads, with 3x3 windows.
    """

    def __init__(self, lane: Lane, name: str, layer: Any) -> None:
        super().__init__(lane, name, side_by_side([layer]))
        self.layer = layer
        self.leak = 1.0
        self.is_padded = any(getattr(layer, "padding", ()))

    def forward(self, inputs: Array) -> Array:
        lane = self.lane
        if self.is_padded:
            inputs = _padded(lane, f"{self.name} inputs", inputs)
        stride, _ = getattr(self.layer, "stride", (1, 1))
        self.windows = windows = _Windows(inputs, getattr(self.layer, "kernel_size", inputs.shape[2:]), stride)
        self.outputs = lane.scratch(self.name, len(windows.corners), self.size)
        filters = lane.tiles.packed("filters", self.weight.T)
        lane.tiles.multiply_indirect(windows.places, filters, self.outputs, self.bias)
        if self.leak != 1:
            self.slopes = lane.scratch(f"{self.name} slopes", self.outputs.size)
            lane.record(leaky_relu, self.outputs.ravel(), self.leak, self.slopes)
        return _as_images(self.outputs, windows.grid)

    def _convolve_back(self, grad_inputs: Array) -> None:
        """Record the gradient of padded inputs: a convolution of the padded errors with the mirrored filters."""
        lane = self.lane
        channels = grad_inputs.shape[1]
        windows = _Windows(_padded(lane, "padded errors", _as_images(self.outputs, self.windows.grid)), (3, 3))
        corners, taps = windows.places
        by_input = lane.scratch("filters by input", channels, 9 * self.size)
        copy(lane.tape, self.weight.T, by_input.reshape(-1, self.size))
        filters = lane.tiles.packed("filters", by_input.T)
        mirrored = corners, taps.reshape(-1, 9).T[::-1].ravel()
        lane.tiles.multiply_indirect(mirrored, filters, _pixels(grad_inputs), aligned_zeros(channels))

    def _spread_back(self, grad_inputs: Array) -> None:
        """Record the gradient of each window, and their sum. A few images at a time stay in the cache."""
        windows = self.windows
        errors = self.outputs.reshape(len(grad_inputs), -1, self.size)
        for images in spans(len(errors), math.ceil(WINDOWS_AT_A_TIME / errors.shape[1])):
            own = errors[images].reshape(-1, self.size)
            grad_windows = self.lane.scratch("grad windows", len(own), len(windows.taps))
            self.lane.multiply(own, self.weight, grad_windows)
            self.lane.record(add_windows, grad_windows, windows.corners, windows.taps, _flat(grad_inputs[images]))

    def backward(self, errors: Array, learns: bool, grad_inputs: Array | None) -> None:
        lane = self.lane
        windows = self.windows
        errors = self.outputs
        if self.leak != 1:
            lane.record(kernels.scale, errors.ravel(), self.slopes)
        grad_filters = lane.scratch("grad filters", *self.weight.T.shape)
        lane.tiles.multiply_indirect(windows.places[::-1], errors, grad_filters, aligned_zeros(self.size))
        copy(lane.tape, grad_filters.T, self.grad_weight)
        lane.sum_rows(errors, self.grad_bias)
        if grad_inputs is None:
            return
        if self.is_padded:
            self._convolve_back(grad_inputs)
        else:
            self._spread_back(grad_inputs)


class _Swish:
    """Swish, in place."""

    def __init__(self, lane: Lane, name: str) -> None:
        self.lane = lane
        self.name = name

    def forward(self, inputs: Array) -> Array:
        self.slopes = self.lane.scratch(self.name, inputs.size)
        self.lane.record(kernels.swish, _flat(inputs), self.slopes)
        return inputs

    def backward(self, errors: Array, learns: bool, grad_inputs: Array | None) -> None:
        self.lane.record(kernels.scale, _flat(errors), self.slopes)


class _MaxPool:
    """The highest value of 3x3 windows, with a stride of 2."""

    def __init__(self, lane: Lane, name: str) -> None:
        self.lane = lane
        self.name = name

    def forward(self, inputs: Array) -> Array:
        windows = _Windows(inputs, (3, 3), 2)
        self.corners = windows.corners
        self.outputs, self.winners = self.lane.scratch(self.name, 2, len(self.corners), inputs.shape[1])
        arrays = windows.places[0], self.outputs, self.winners
        entry = tile_code.max_pool(inputs.shape[1], tuple(windows.taps[:9].tolist()))  # the taps of the first channel
        self.lane.tape.add_entry(entry, [len(self.corners), *(array.ctypes.data for array in arrays)], (arrays, inputs))
        return _as_images(self.outputs, windows.grid)

    def backward(self, errors: Array, learns: bool, grad_inputs: Array | None) -> None:
        assert grad_inputs is not None
        self.lane.record(max_pool_gradients, self.outputs, self.corners, self.winners, _flat(grad_inputs))


class _Residual(Chain):
    """Layers whose inputs are added to their outputs. They work on a copy, since their first is in place."""

    def __init__(self, lane: Lane, name: str, block: ResidualBlock) -> None:
        super().__init__(_layers(lane, name, list(block.layers)))
        self.lane = lane
        self.name = name

    def forward(self, inputs: Array) -> Array:
        pixels = _pixels(inputs)
        self.copy = self.lane.scratch(self.name, *pixels.shape)
        copy(self.lane.tape, pixels, self.copy)
        outputs = super().forward(_as_images(self.copy, (len(inputs), *inputs.shape[2:])))
        self.lane.record(add, _flat(outputs), _flat(inputs))
        return outputs

    def backward(self, errors: Array, learns: bool = True, grad_inputs: Array | None = None) -> None:
        assert grad_inputs is not None
        super().backward(errors, learns)
        copy(self.lane.tape, self.copy, _pixels(grad_inputs))
        self.lane.record(add, _flat(grad_inputs), _flat(errors))


def _layers(lane: Lane, name: str, modules: list[Any]) -> list[Layer]:
    """Return the native layers for torch's. A ReLU becomes a part of the layer before it."""
    layers: list[Any] = []
    for depth, module in enumerate(modules):
        own_name = f"{name} {depth}"
        if isinstance(module, nn.Conv2d | nn.Linear):
            layers.append(Convolution(lane, own_name, module))
        elif isinstance(module, nn.LeakyReLU | nn.ReLU):
            layers[-1].leak = getattr(module, "negative_slope", 0.0)
        elif isinstance(module, ResidualBlock):
            layers.append(_Residual(lane, own_name, module))
        else:
            layers.append({Swish: _Swish, nn.MaxPool2d: _MaxPool}[type(module)](lane, own_name))
    return layers


def image_encoder(lane: Lane, name: str, encoder: Any) -> Chain:
    """Return the layers of an encoder that `image_encoder` in sacnb/core/layers.py has made."""
    return Chain(_layers(lane, name, [*encoder.convolutions, encoder.dense, encoder.activation]))
