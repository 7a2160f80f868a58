"""From a trained PyTorch network to the files that Tiepoint runs."""

import copy
import logging
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from torch import Tensor, nn
from torch.nn import functional as F

from tiepoint.core.atomic import atomic_path
from tiepoint.features.aslfeat import DESCRIPTORS_FILE, PEAKS_FILE, SHAPES_FILE
from tiepoint.features.network import FLOAT_NETWORK_FILE, NETWORK_FILE
from tiepoint.filters.learned import FILTER_FILE
from tiepoint.matchers.spot import BACKBONE_FILE, FINE_FILE, STAGE_FILES
from tiepoint.training.aslfeat import LENGTH, Heads, TapLayer
from tiepoint.training.model import SUBPIXEL_GROUPS, Network, TurnConv
from tiepoint.training.outliers import INPUTS, OutlierNetwork
from tiepoint.training.pairs import INPUT_STEP
from tiepoint.training.spot_model import MESSAGE, WIDTH, Spot

Samples = Iterator[dict[str, np.ndarray]]

OUTPUTS = ["corners", "fine", "coarse", "trust"]
RUN = 8


def written_out(module: nn.Module) -> nn.Module:
    """A copy in which each layer's turned filters and batch norm are one plain layer."""
    plain = copy.deepcopy(module).cpu()
    for name, layer in module.named_modules():
        if isinstance(layer, TurnConv):
            kernel, bias = (part.detach().cpu() for part in layer.folded())
            outputs, inputs, size, _ = kernel.shape
            steps: list[nn.Module] = [nn.Conv2d(inputs, outputs, size, layer.stride, layer.padding)]
            if isinstance(layer, TapLayer):
                kernel = kernel.permute(0, 2, 3, 1).flatten(1)
                steps = [nn.Flatten(), nn.Linear(kernel.shape[1], outputs)]
            steps[-1].load_state_dict({"weight": kernel, "bias": bias})
            plain.set_submodule(name, nn.Sequential(*steps, *[nn.ReLU()] * layer.relu))
    return plain


class _Packed(nn.Module):
    """The first layer, reading RUN pixels of a row as channels and writing half as many.

    ONNX Runtime is slow on a single channel. With channels last, no data moves.
    """

    def __init__(self, first: TurnConv) -> None:
        super().__init__()
        kernel, bias = (part.detach() for part in first.folded())
        lefts, self.channels = range(RUN - 1, 2 * RUN - 1, 2), len(kernel)
        shifted = torch.cat([F.pad(kernel[:, 0], (left, 3 * RUN - 4 - left)) for left in lefts])
        self.conv = nn.Conv2d(RUN, len(shifted), (4, 3), (2, 1), 1)
        weight = shifted.unflatten(2, (3, RUN)).permute(0, 3, 1, 2)
        self.conv.load_state_dict({"weight": weight, "bias": bias.repeat(len(lefts))})

    def forward(self, image: Tensor) -> Tensor:
        rows = image.shape[2]
        x = self.conv(image.reshape(1, rows, -1, RUN).permute(0, 3, 1, 2)).relu()
        return x.permute(0, 2, 3, 1).reshape(1, rows // 2, -1, self.channels).permute(0, 3, 1, 2)


class _RiseByRows(nn.Module):
    """`Rise` without a slow resize, for a coarse map whose channels come twice over."""

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        fine, coarse = fine.permute(0, 2, 3, 1), coarse.permute(0, 2, 3, 1)
        rows = coarse.shape[1]
        total = fine.reshape(rows, 2, -1) + coarse.reshape(rows, 1, -1)
        return total.reshape(fine.shape).permute(0, 3, 1, 2)


def _with_outputs(layer: Any, channels: list[int]) -> None:
    """Make a written-out layer give these of its channels."""
    conv = layer[0]
    conv.weight, conv.bias = (nn.Parameter(part[channels]) for part in (conv.weight, conv.bias))


class Deployed(nn.Module):
    """The network as plain convolutions on one image, with outputs as the extractor reads them."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = plain = written_out(network)
        plain.set_submodule("to4.0", _Packed(network.to4[0]))  # type: ignore[arg-type]
        plain.rise = _RiseByRows()
        _with_outputs(plain.from8, 2 * list(range(len(network.from8.kernel()))))
        _with_outputs(plain.corners, SUBPIXEL_GROUPS)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        corners, *maps = self.network(image)
        return F.pixel_shuffle(corners, 2)[:, 0], *(values.permute(0, 2, 3, 1) for values in maps)


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, images: Iterable[np.ndarray]) -> None:
        self.feeds = ({"image": image[None, None]} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def to_onnx(
    module: nn.Module, inputs: dict[str, Tensor], path: Path, axes: dict[str, dict[int, str]]
) -> None:
    """Trace a module. `axes` names the inputs, then the outputs, with their free axes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # the newer exporter needs onnxscript
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=list(axes)[len(inputs) :],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )


def export_filter(network: OutlierNetwork, samples: Samples, folder: Path) -> None:
    """Write the ONNX model. It is too small to gain from int8."""
    sample = next(samples)
    with atomic_path(folder / FILTER_FILE) as path:
        axes = {name: {0: "matches"} for name in (*INPUTS, "logits", "corrections")}
        to_onnx(network, {name: torch.from_numpy(sample[name]) for name in INPUTS}, path, axes)


def export_aslfeat(heads: Heads, samples: Samples, folder: Path) -> None:
    """Write the detector, and the two halves of the deformable convolution."""
    shapes = {"corners": (16, 24), "fine": (8, 12, 32), "coarse": (4, 6, 64)}
    maps = {name: torch.zeros(1, *shape) for name, shape in shapes.items()}
    with atomic_path(folder / PEAKS_FILE) as path:
        axes = {name: {1: f"{name}_rows", 2: f"{name}_columns"} for name in (*maps, "scores")}
        to_onnx(written_out(heads.peaks), maps, path, axes)
    taps = {"taps": torch.zeros(7, 9, LENGTH)}
    for file, part, inputs, outputs in (
        (SHAPES_FILE, heads.shapes, taps, ("offsets", "masks")),
        (DESCRIPTORS_FILE, heads.descriptors, taps | {"masks": torch.ones(7, 9)}, ("descriptors",)),
    ):
        with atomic_path(folder / file) as path:
            axes = {name: {0: "points"} for name in (*inputs, *outputs)}
            to_onnx(written_out(part), inputs, path, axes)


def export_spot(network: Spot, samples: Samples, folder: Path) -> None:
    """Write the backbone, a model for each stage, and one for the fine stage."""
    _export_int8(network.backbone, samples, folder / BACKBONE_FILE)

    def free(name: str, first: int = 2) -> dict[int, str]:
        return {first: f"{name}_rows", first + 1: f"{name}_columns"}

    for k, name in enumerate(STAGE_FILES):
        inputs = {
            "own": torch.zeros(1, WIDTH, 6, 10),
            "other": torch.zeros(1, WIDTH, 14, 8),
            "coarse": torch.ones(()),
        }
        inputs |= {"message": torch.zeros(1, MESSAGE, 6, 10)} if k else {}
        axes = {key: free(key) if key != "coarse" else {} for key in (*inputs, "tokens")}
        with atomic_path(folder / name) as path:
            to_onnx(
                network.stages[k],
                inputs,
                path,
                axes | {key: free(key, 1) for key in ("descriptors", "queries")},
            )
    inputs = {"maps0": torch.zeros(1, 32, 12, 20), "maps1": torch.zeros(1, 32, 28, 16)}
    axes = {key: free(key) for key in inputs}
    shapes = {"points0": (2,), "points1": (2,), "affines": (2, 2), "evidence": (1,)}
    inputs |= {key: torch.zeros(1, 7, *shape) for key, shape in shapes.items()}
    with atomic_path(folder / FINE_FILE) as path:
        to_onnx(
            network.fine,
            inputs,
            path,
            axes | {key: {1: "matches"} for key in (*shapes, "placed", "log_sigmas", "logits")},
        )


def export_network(network: Network, samples: Samples, folder: Path) -> None:
    """Write the int8 model, and its float twin for a GPU."""
    _export_int8(network, samples, folder / NETWORK_FILE)
    with atomic_path(folder / FLOAT_NETWORK_FILE) as path:
        _export_float(network, path)


def _export_float(network: Network, path: Path) -> None:
    axes = {"image": {2: "height", 3: "width"}}
    axes |= {name: {1: f"{name}_rows", 2: f"{name}_columns"} for name in OUTPUTS}
    to_onnx(Deployed(network), {"image": torch.zeros(1, 1, 64, 64)}, path, axes)


@contextmanager
def _hushed() -> Iterator[None]:
    """The quantiser warns at length of every shape that it rightly leaves as integers."""

    def wanted(record: logging.LogRecord) -> bool:
        return record.module != "onnx_quantizer"

    logging.root.addFilter(wanted)
    try:
        yield
    finally:
        logging.root.removeFilter(wanted)


def _export_int8(network: Network, samples: Samples, file: Path) -> None:
    """Its ranges are set on the `samples`."""
    with tempfile.TemporaryDirectory() as scratch, atomic_path(file) as path, _hushed():
        _export_float(network, plain := Path(scratch) / "float.onnx")
        quantization.quant_pre_process(plain, plain, skip_symbolic_shape=True)
        quantization.quantize_static(
            plain,
            path,
            _Calibration(np.float32(INPUT_STEP) * sample["images"][0] for sample in samples),
            quant_format=quantization.QuantFormat.QOperator,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            per_channel=True,
            # AVX2 adds two 8-bit products in 16 bits; with 7-bit weights that cannot saturate.
            reduce_range=True,
        )
        onnx.save(_with_int8_shapes(onnx.load(path)), path)
        onnx.checker.check_model(path)


def _with_int8_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """The quantiser turns a whole map back into floats, merely to read its shape."""
    nodes = model.graph.node
    sources = {n.output[0]: n.input[0] for n in nodes if n.op_type == "DequantizeLinear"}
    for node in nodes:
        if node.op_type == "Shape":
            node.input[0] = sources.get(node.input[0], node.input[0])
    used = {*OUTPUTS, *(name for node in nodes for name in node.input)}
    for node in [node for node in nodes if used.isdisjoint(node.output)]:
        nodes.remove(node)
    return model
