"""A folder of weights: every network, the verdict fitted to them, and a manifest of both."""

import json
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from tiepoint.core.atomic import atomic_path
from tiepoint.core.digests import digest, file_digest
from tiepoint.core.errors import InputError

SHIPPED_WEIGHTS = Path(__file__).parent.parent / "weights"
MANIFEST_FILE = "manifest.json"
VERDICT_FILE = "verdict.json"
FLOAT_SUFFIX = "-float.onnx"
FORMAT_VERSION = 1
CUDA = "CUDAExecutionProvider"


@dataclass(frozen=True)
class Weights:
    """The networks in `folder`, to run on `device`. The shipped ones stand in for any it lacks."""

    folder: Path = SHIPPED_WEIGHTS
    device: str = "cpu"

    @property
    def manifest(self) -> dict[str, str]:
        """The SHA-256 of each file, by name. Without a manifest, that of every ONNX file."""
        path = self.folder / MANIFEST_FILE
        if not path.exists():
            return {file.name: stamped_digest(file) for file in sorted(self.folder.glob("*.onnx"))}
        return _read_manifest(path, _stamp(path))

    @property
    def digest(self) -> str:
        """A name for all the networks and the verdict that would be used, for keying caches."""
        return digest(sorted((Weights().manifest | self.manifest).items()))

    def holding(self, name: str) -> Weights:
        """These weights if they have the file `name`, and otherwise the shipped ones.

        A network that is built on another takes both from the bundle that this returns.
        """
        return self if name in self.manifest else replace(self, folder=SHIPPED_WEIGHTS)

    def path(self, name: str) -> Path:
        """The file `name`, checked against its folder's manifest."""
        holder = self.holding(name)
        path = holder.folder / name
        if stamped_digest(path) != holder.manifest.get(name):
            raise InputError(f"the weights {path} are damaged: they differ from {MANIFEST_FILE}")
        return path

    def network(self, name: str) -> Any:
        """The ONNX Runtime session of the file `name`, kept until that file changes.

        CUDA has no int8 convolutions, so there it runs the twin in floats. A network that has no
        twin is small, and stays on the CPU.
        """
        holder, twin = self.holding(name), name.replace(".onnx", FLOAT_SUFFIX)
        if self.device != "cpu" and twin in holder.manifest and has_cuda():
            return session(holder.path(twin), self.device)
        return session(self.path(name))


def has_cuda() -> bool:
    """Whether this build of ONNX Runtime can use a GPU."""
    import onnxruntime

    return CUDA in onnxruntime.get_available_providers()


def session(path: Path, device: str = "cpu") -> Any:
    """The ONNX Runtime session of a graph, kept until its file changes."""
    return _open(path, _stamp(path), device)


def write_manifest(folder: Path) -> None:
    """List the ONNX files and the verdict that `folder` holds now."""
    files = sorted([*folder.glob("*.onnx"), *folder.glob(VERDICT_FILE)])
    listing = {"format_version": FORMAT_VERSION, "files": {f.name: file_digest(f) for f in files}}
    with atomic_path(folder / MANIFEST_FILE) as path:
        path.write_text(json.dumps(listing, indent=1) + "\n")


def stamped_digest(path: Path) -> str:
    """`file_digest` of a file of weights, read again only once its size or date changes."""
    return _digest(path, _stamp(path))


def _stamp(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"cannot read the weights {path}: {error.strerror}") from error
    return status.st_size, status.st_mtime_ns


@lru_cache(maxsize=256)
def _digest(path: Path, _stamp: tuple[int, int]) -> str:
    try:
        return file_digest(path)
    except OSError as error:
        raise InputError(f"cannot read the weights {path}: {error.strerror}") from error


@lru_cache(maxsize=16)
def _read_manifest(path: Path, _stamp: tuple[int, int]) -> dict[str, str]:
    try:
        stored = json.loads(path.read_bytes())
        newer, files = stored["format_version"] > FORMAT_VERSION, dict(stored["files"])
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged, or is not a manifest of Tiepoint") from error
    if newer:
        raise InputError(f"{path} is of a newer format: upgrade Tiepoint to read it")
    return files


@lru_cache(maxsize=32)
def _open(path: Path, _stamp: tuple[int, int], device: str) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Views run side by side instead: that scales better, and leaves no pool to break in a fork.
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = False  # it would keep a plan for every size of view
    options.log_severity_level = 4
    # Views differ in size, and a search for the best convolution would run again for each.
    gpu = {"device_id": int(device.partition(":")[2] or 0), "cudnn_conv_algo_search": "HEURISTIC"}
    providers = [*[(CUDA, gpu)] * (device != "cpu"), "CPUExecutionProvider"]
    try:
        opened = onnxruntime.InferenceSession(path.read_bytes(), options, providers)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise InputError(f"the weights {path} are damaged or not an ONNX model") from error
    if device != "cpu" and CUDA not in opened.get_providers():  # it would fall back in silence
        raise InputError(f"device {device} was asked for, but ONNX Runtime finds no such GPU")
    return opened
