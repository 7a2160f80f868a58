"""Loading the project's ONNX networks."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from tiepoint.core.errors import InputError

SHIPPED_WEIGHTS = Path(__file__).parent.parent / "weights"


def holder(weights: Path, name: str) -> Path:
    """The folder `weights` if it has the file `name`, and otherwise that of the shipped weights."""
    return weights if (weights / name).exists() else SHIPPED_WEIGHTS


def load_network(path: Path) -> Any:
    """An ONNX Runtime session, kept until the file changes."""
    try:
        return _open(path, path.stat().st_mtime_ns)
    except OSError as error:
        raise InputError(f"cannot read the weights {path}: {error.strerror}") from error


@lru_cache(maxsize=12)
def _open(path: Path, _modified: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Views run side by side instead: that scales better, and leaves no pool to break in a fork.
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = False  # it would keep a plan for every size of view
    options.log_severity_level = 4
    data = path.read_bytes()
    try:
        return onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise InputError(f"the weights {path} are damaged or not an ONNX model") from error
