"""Tie points and two-view geometry on a CPU, under noise, rotation and scale change."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tiepoint.core.errors import InputError

if TYPE_CHECKING:
    from tiepoint.alignment.align import align
    from tiepoint.alignment.result import Aligned
    from tiepoint.collection.batch import batch
    from tiepoint.collection.localize import localize
    from tiepoint.collection.poses import Pose
    from tiepoint.collection.summary import Georeference, Summary
    from tiepoint.core.camera import Camera
    from tiepoint.core.depth import Depth
    from tiepoint.core.image import Noise
    from tiepoint.core.options import Options
    from tiepoint.core.result import Candidates, Result, load
    from tiepoint.evaluation.evaluate import evaluate
    from tiepoint.evaluation.imc import submit
    from tiepoint.evaluation.outputs import Evaluation
    from tiepoint.pipeline.augmentation import AugmentedPair, augment
    from tiepoint.pipeline.match import extract, match, save_cloud
    from tiepoint.pipeline.prepare import Prepared
    from tiepoint.registration.register import register
    from tiepoint.registration.result import Registration

# ONNX Runtime stores a device id and queues events for upload as it is imported, unless told not
# to. Every worker imports this package first.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.3.0"
__all__ = [
    "Aligned",
    "AugmentedPair",
    "Camera",
    "Candidates",
    "Depth",
    "Evaluation",
    "Georeference",
    "InputError",
    "Noise",
    "Options",
    "Pose",
    "Prepared",
    "Registration",
    "Result",
    "Summary",
    "align",
    "augment",
    "batch",
    "evaluate",
    "extract",
    "load",
    "localize",
    "match",
    "register",
    "save_cloud",
    "submit",
]

# Loaded on first use, so that importing the package, and `tiepoint --help`, stay quick.
_HOMES = {
    "align": "alignment.align",
    "Aligned": "alignment.result",
    "batch": "collection.batch",
    "localize": "collection.localize",
    "Summary": "collection.summary",
    "Georeference": "collection.summary",
    "Pose": "collection.poses",
    "Depth": "core.depth",
    "Noise": "core.image",
    "Options": "core.options",
    "Candidates": "core.result",
    "Evaluation": "evaluation.outputs",
    "AugmentedPair": "pipeline.augmentation",
    "Prepared": "pipeline.prepare",
    "Camera": "core.camera",
    "Result": "core.result",
    "load": "core.result",
    "evaluate": "evaluation.evaluate",
    "submit": "evaluation.imc",
    "augment": "pipeline.augmentation",
    "save_cloud": "pipeline.match",
    "extract": "pipeline.match",
    "match": "pipeline.match",
    "register": "registration.register",
    "Registration": "registration.result",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tiepoint' has no attribute {name!r}")
    return getattr(import_module(f"tiepoint.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
