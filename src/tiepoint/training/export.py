"""From a trained PyTorch network to the files that Tiepoint runs."""

import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from safetensors.torch import save_file
from torch import Tensor, nn

from tiepoint.core.atomic import atomic_path
from tiepoint.features.network import NETWORK_FILE
from tiepoint.training.model import Network, TurnConv, corner_map

FLOAT_FILE = "network.safetensors"
OUTPUTS = ["corners", "fine", "coarse", "trust"]


class Deployed(nn.Module):
    """The network as plain convolutions, with outputs laid out as the extractor reads them."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = Network()
        for name, layer in network.named_modules():
            if isinstance(layer, TurnConv):
                kernel, bias = (part.detach().cpu() for part in layer.folded())
                outputs, inputs, size, _ = kernel.shape
                conv = nn.Conv2d(inputs, outputs, size, layer.stride, layer.padding)
                conv.load_state_dict({"weight": kernel, "bias": bias})
                self.network.set_submodule(name, nn.Sequential(conv, *[nn.ReLU()] * layer.relu))

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        corners, *maps = self.network(image)
        return corner_map(corners), *(values.permute(0, 2, 3, 1) for values in maps)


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


def export_network(network: Network, images: Iterable[np.ndarray], folder: Path) -> None:
    """Write the float weights and the int8 model, whose ranges are set on the inputs `images`."""
    with atomic_path(folder / FLOAT_FILE) as path:
        save_file({name: value.contiguous() for name, value in network.state_dict().items()}, path)
    axes = {"image": {2: "height", 3: "width"}}
    axes |= {name: {1: f"{name}_rows", 2: f"{name}_columns"} for name in OUTPUTS}
    with tempfile.TemporaryDirectory() as scratch, atomic_path(folder / NETWORK_FILE) as path:
        plain = Path(scratch) / "float.onnx"
        to_onnx(Deployed(network), {"image": torch.zeros(1, 1, 64, 64)}, plain, axes)
        quantization.quant_pre_process(plain, plain, skip_symbolic_shape=True)
        quantization.quantize_static(
            plain,
            path,
            _Calibration(images),
            quant_format=quantization.QuantFormat.QOperator,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            per_channel=True,
            # AVX2 adds two 8-bit products in 16 bits; with 7-bit weights that cannot saturate.
            reduce_range=True,
        )
        onnx.checker.check_model(path)
