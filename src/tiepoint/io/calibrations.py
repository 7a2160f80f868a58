"""Cameras in the words of other tools: OpenCV, ROS, COLMAP, Kalibr, Nerfstudio, Open3D, RealSense.

A key that bears on the lens is either understood or refused.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tiepoint.core.camera import Camera
from tiepoint.core.errors import InputError, check_choice

# COLMAP's models: the numbers of focal lengths and of coefficients, and our name for the lens.
COLMAP_MODELS = {
    "SIMPLE_PINHOLE": (1, 0, "pinhole"),
    "PINHOLE": (2, 0, "pinhole"),
    "SIMPLE_RADIAL": (1, 1, "radial"),
    "RADIAL": (1, 2, "radial"),
    "OPENCV": (2, 4, "opencv"),
    "FULL_OPENCV": (2, 8, "opencv"),
    "SIMPLE_FISHEYE": (1, 0, "fisheye"),
    "FISHEYE": (2, 0, "fisheye"),
    "SIMPLE_RADIAL_FISHEYE": (1, 1, "fisheye"),
    "RADIAL_FISHEYE": (1, 2, "fisheye"),
    "OPENCV_FISHEYE": (2, 4, "fisheye"),
    "FOV": (2, 1, "fov"),
    "SIMPLE_DIVISION": (1, 1, "division"),
    "DIVISION": (2, 1, "division"),
    "EUCM": (2, 2, "eucm"),
    "THIN_PRISM_FISHEYE": (2, 8, "thin_prism_fisheye"),
    "RAD_TAN_THIN_PRISM_FISHEYE": (2, 12, "rad_tan_thin_prism_fisheye"),
}
_LENS_NAMES = {name.replace("_", "").lower(): lens for name, (*_, lens) in COLMAP_MODELS.items()}
_LENS_NAMES |= dict.fromkeys(("plumbbob", "rationalpolynomial", "radtan", "brownconrady"), "opencv")
_LENS_NAMES |= dict.fromkeys(("equidistant", "equi", "kannalabrandt", "kannalabrandt4"), "fisheye")
_LENS_NAMES |= {"radialtangential": "opencv", "none": "pinhole", "perspective": "pinhole"}

_TERMS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6", "s1", "s2", "s3", "s4")  # OpenCV's order
# Each field's spellings, in lower case and without separators.
_SPELLINGS = {
    "K": "k cameramatrix intrinsicmatrix intrinsics mtx",
    "fx": "fx flx",
    "fy": "fy fly",
    "cx": "cx ppx",
    "cy": "cy ppy",
    "params": "params",
    "distortion": "distortion distortioncoefficients distortioncoeffs distcoeffs dist coeffs d",
    "radial": "radialdistortion",
    "tangential": "tangentialdistortion",
    **{term: term for term in _TERMS},
    "fisheye": "fisheye fisheyemodel isfisheye",
    "model": "model distortionmodel distortiontype lensmodel",
    "projection": "cameramodel cameratype projectiontype modeltype",
    "width": "width imagewidth w",
    "height": "height imageheight h",
    "size": "size imagesize resolution",
}
_FIELDS = {word: name for name, words in _SPELLINGS.items() for word in words.split()}
_COMMON_WORDS = ("model", "width", "height", "size", "params")  # in a section on anything else too
_OF_THE_LENS = re.compile(
    r"distor|dist(?!an)|coef|radial|tangential|fisheye|skew|prism"
    r"|^([kpsbd]\d+|s[xy]\d?|tau[xy]|xi|omega|alpha|beta|kc)$"
)


def colmap_camera(name: str, values: list[float]) -> Camera:
    """From the name of one of COLMAP's models, and its width, height and parameters."""
    if name == "EQUIRECTANGULAR":
        raise InputError("an EQUIRECTANGULAR panorama has no focal length: cut views out of it")
    focals, count, lens = COLMAP_MODELS[check_choice("COLMAP camera model", name, COLMAP_MODELS)]
    if len(values) != 4 + focals + count or not np.isfinite(values).all():
        raise InputError(f"{name} takes a width, a height and {2 + focals + count} parameters")
    width, height, *numbers = values
    fx, fy, cx, cy, *distortion = numbers[: 2 - focals] + numbers
    distortion += [0] * (4 - count) * (lens == "fisheye")
    # COLMAP puts the first pixel's centre at (0.5, 0.5).
    return Camera(fx, fy, cx - 0.5, cy - 0.5, tuple(distortion), lens, (int(width), int(height)))


def to_colmap(camera: Camera) -> tuple[str, list[float]]:
    """The name of the simplest of COLMAP's models that holds `camera`, and its parameters."""
    used: list[float] = np.trim_zeros(np.array(camera.distortion), "b").tolist()
    lenses = ("radial", "opencv") if camera.model == "radial" else (camera.model,)
    for name, (focals, count, lens) in COLMAP_MODELS.items():
        if lens in lenses and count >= len(used) and (focals == 2 or camera.fx == camera.fy):
            centre, padding = [camera.cx + 0.5, camera.cy + 0.5], [0.0] * (count - len(used))
            return name, [*(camera.fx, camera.fy)[:focals], *centre, *used, *padding]
    raise InputError("COLMAP has no camera model with OpenCV's thin prism or tilt coefficients")


def from_mapping(given: Mapping, strict: bool) -> Camera:
    """From a parsed file, which may hold other things too, or if `strict` a camera and no more."""
    values: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for key, value in _entries(given):
        if name := _FIELDS.get(_plain(key)):
            if name in values and not np.array_equal(_flat(value), _flat(values[name])):
                raise InputError(f"{spelled[name]} and {key} differ; keep the one that is meant")
            values[name], spelled[name] = value, key
        elif strict or (_OF_THE_LENS.search(_plain(key)) and any(_flat(value))):
            raise InputError(f"unknown camera key {key!r}; expected {', '.join(_SPELLINGS)}")

    size = _size(values)
    if "params" in values and not values.keys() & {"K", "fx"}:
        name = str(values.get("model", values.get("projection"))).upper().rpartition(".")[2]
        return colmap_camera(name, [*(size or ()), *_floats(values, "params")])
    lens: Any = (*_lens(values), size)
    if "K" in values:
        numbers = _floats(values, "K")
        if len(numbers) == 4:  # Kalibr
            fx, fy, cx, cy = numbers
            return Camera(fx, fy, cx, cy, *lens)
        K = np.reshape(numbers, (3, 3) if len(numbers) == 9 else -1)
        by_columns = spelled["K"] == "intrinsic_matrix" and np.ndim(values["K"]) == 1  # Open3D
        return Camera.from_matrix(K.T if by_columns and not any(numbers[2:6:3]) else K, *lens)
    if missing := [key for key in ("fx", "fy", "cx", "cy") if key not in values]:
        raise InputError(f"a camera needs K, or fx, fy, cx and cy; {missing[0]} is missing")
    fx, fy, cx, cy = (_floats(values, key, 1)[0] for key in ("fx", "fy", "cx", "cy"))
    corner = 0.5 * (_plain(spelled["fx"]) == "flx")  # Nerfstudio counts as COLMAP does
    return Camera(fx, fy, cx - corner, cy - corner, *lens)


def _plain(word: object) -> str:
    return re.sub(r"[\W_]", "", str(word).lower())


def _flat(value: Any) -> list:
    return np.ravel(np.array(value, object)).tolist()


def _entries(given: Mapping) -> Iterator[tuple[str, Any]]:
    """The keys that have a value, with those of every section that is about a lens."""
    for key, value in given.items():
        sections = value if isinstance(value, list) and value else [value]
        if isinstance(value, Mapping) and "data" in value:  # a matrix of OpenCV or ROS
            yield str(key), value["data"]
        elif all(isinstance(section, Mapping) for section in sections):
            for section in sections:
                inner = list(_entries(section))
                if _plain(key) in _FIELDS or any(_of_the_lens(name) for name, _ in inner):
                    yield from inner
        elif value is not None:
            yield str(key), value


def _of_the_lens(key: str) -> bool:
    name = _FIELDS.get(_plain(key))
    return name not in _COMMON_WORDS if name else bool(_OF_THE_LENS.search(_plain(key)))


def _floats(values: dict[str, Any], name: str, *counts: int) -> list[float]:
    try:
        numbers = [float(number) for number in _flat(values.get(name, []))]
    except (TypeError, ValueError) as error:
        raise InputError(f"a camera's {name} must be numbers") from error
    if counts and len(numbers) not in counts:
        raise InputError(f"a camera's {name} cannot be {len(numbers)} numbers")
    return numbers


def _size(values: dict[str, Any]) -> tuple[float, ...] | None:
    sizes = {tuple(_floats(values, "size", 2))} if "size" in values else set()
    if values.keys() & {"width", "height"}:
        sizes.add((*_floats(values, "width", 1), *_floats(values, "height", 1)))
    if len(sizes) > 1:
        raise InputError("the camera's size differs from its width and height")
    return next(iter(sizes), None)


def _lens(values: dict[str, Any]) -> tuple[tuple[float, ...], str]:
    """The coefficients, and the model if one is named."""
    words = [str(values[key]) for key in ("model", "projection") if values.get(key)]
    models = {_LENS_NAMES.get(_plain(w.removeprefix("distortion.")), w) for w in words}
    if _plain(values.get("fisheye", 0)) not in ("0", "00", "false", "no"):
        models.add("fisheye")
    models -= {"pinhole"}  # Kalibr's name for the projection under any distortion
    if len(models) > 1:
        raise InputError(f"the camera's model is both {' and '.join(sorted(models))}")
    model = next(iter(models), "")

    terms = {term: _floats(values, term, 1)[0] for term in _TERMS if term in values}
    terms |= zip(("k1", "k2", "k3", "k4"), _floats(values, "radial", *range(5)), strict=False)
    terms |= zip(("p1", "p2"), _floats(values, "tangential", 0, 2), strict=False)
    listed = _floats(values, "distortion")
    if terms:
        named = _in_order(terms, model)
        if listed and np.trim_zeros(listed, "b") != np.trim_zeros(named, "b"):
            raise InputError("the camera's distortion is given twice, and the two differ")
        listed = named
    if model == "fisheye" and not any(listed[4:]):
        listed = [*listed, 0, 0, 0, 0][:4]
    if not any(listed) and (not listed or model.endswith("brown_conrady")):
        return tuple(listed), "" if model in ("radial", "opencv") or listed else model
    return tuple(listed), model


def _in_order(terms: dict[str, float], model: str) -> list[float]:
    """Named coefficients as the list that `model` takes."""
    order = {"fisheye": ("k1", "k2", "k3", "k4"), "radial": ("k1", "k2")}.get(model)
    if order is None:
        # Alone, k4 multiplies r⁸ in some tools and divides by r² in others.
        count = 12 if "s1" in terms else 8 if "k5" in terms else 5
        order = _TERMS[: count if model in ("", "opencv") else 0]
    if stray := [term for term in terms if terms[term] and term not in order]:
        raise InputError(f"the camera model {model or 'opencv'} has no such {stray[0]}")
    return [terms.get(term, 0.0) for term in order]
