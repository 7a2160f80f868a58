"""A result in a few lines for a person."""

from typing import TYPE_CHECKING

import numpy as np

from tiepoint.core.result import Result
from tiepoint.core.transforms import angles, jacobians, scales

if TYPE_CHECKING:
    from tiepoint.collection.summary import Summary
    from tiepoint.registration.result import Registration


def summarize(result: Result) -> str:
    """The verdict, then the geometry and any noise."""
    if result.ok:
        count = f"{len(result.scores)} tie points"
        confidence = f"confidence {min(result.confidence, 0.99):.2f}"
        lines = [
            f"Match: {count}, model {result.model or 'none'}, {confidence}",
            f"{result.reason[0].upper()}{result.reason[1:]}.",
        ]
    else:
        lines = [f"No match: {result.reason}."]
    if result.H is not None:
        local = jacobians(result.H, result.points0.mean(0, keepdims=True))[0]
        turn = round(float(np.degrees(angles(local))), 2) + 0
        lines.append(
            f"From A to B: scale {scales(local):.3f}, turned {turn:.2f} degrees clockwise."
        )
    if result.R is not None:
        turn = np.degrees(np.arccos(np.clip((np.trace(result.R) - 1) / 2, -1, 1)))
        lines.append(f"The camera turned by {turn:.2f} degrees.")
    if (depth := result.depth) is not None and np.isfinite(depth.errors).any():
        sources = {"camera": "as given", "exif": "from EXIF", "F": "from F", "assumed": "assumed"}
        focals = (
            f"{K[0, 0]:.0f} px {sources[source]}"
            for K, source in ((depth.K0, depth.focal0), (depth.K1, depth.focal1))
        )
        quality = f"{np.nanmedian(depth.errors):.2f} px, parallax {np.median(depth.parallax):.1f}"
        lines.append(f"In 3D: median error {quality} degrees.")
        lines.append(f"Focal length: {' and '.join(dict.fromkeys(focals))}.")
    if result.ok and result.found_by is not None:
        shares = zip(result.members, result.found_by.sum(0), strict=True)
        lines.append(f"Found by: {', '.join(f'{name} {count}' for name, count in shares)}.")
    for name, noise in (("A", result.noise0), ("B", result.noise1)):
        if noise.kind != "none":
            lines.append(f"Noise in {name}: {noise.kind}, level {noise.level:.2f}.")
    for name in "HFRt":
        if (matrix := getattr(result, name)) is not None:
            rows = ("".join(f"{value:14.6g}" for value in row) for row in np.atleast_2d(matrix))
            lines.append(f"{name} =" + "\n   ".join(rows))
    return "\n".join(lines)


def summarize_registration(found: Registration) -> str:
    """The verdict, then the quality."""
    if not found.ok:
        return f"No match: {found.reason}."
    residual = f"{found.rmse_px:.2f} px"
    if found.rmse_map is not None:
        residual += f", or {found.rmse_map:.3g} {found.fixed.units or 'map units'}"
    counts = f"{len(found.points0)} tie points, {found.rejected} rejected"
    lines = [
        f"Registered: model {found.model}{', mirrored' * found.mirrored}, {counts}",
        f"Held-out points miss by {residual} (root mean square over the overlap).",
        f"The points cover {found.coverage:.0%} of the overlap.",
    ]
    if found.unsupported >= 0.005:
        lines.append(
            f"For {found.unsupported:.0%} of what there is to see, the warp is extrapolated."
        )
    elif found.coverage < 0.5:
        lines.append("Where there are none, the alignment is extrapolated.")
    if (shift := found.shift_m) is not None:
        lines.append("The moving image belongs {:+.2f} m east and {:+.2f} m north.".format(*shift))
    return "\n".join(lines)


def summarize_batch(summary: Summary) -> str:
    """The counts, the view graph's components, and any models."""
    groups = [group for group in summary.components if len(group) > 1]
    alone = [group[0] for group in summary.components if len(group) == 1]
    lines = [f"{summary.images} images; {summary.matched} of {summary.pairs} pairs matched."]
    if groups:
        lines.append(f"Connected groups: {', '.join(str(len(group)) for group in groups)} images.")
    if alone:
        lines.append(f"Without a partner: {_some(alone)}.")
    lines += [f"{note[0].upper()}{note[1:]}." for note in summary.notes]
    if place := summary.georeference:
        misses = {name: np.hypot(miss[0], miss[1]) for name, miss in place.residuals.items()}
        used = [miss for name, miss in misses.items() if name not in place.outliers]
        lines += [
            "In metres east, north and up from {:.7f}, {:.7f}, {:.1f} m.".format(*place.origin),
            f"CRS: {place.crs}",
            f"GPS residuals across the ground: mean {np.mean(used):.2f} m, most {max(used):.2f} m.",
        ]
        if place.outliers:
            lines.append(f"Bad GPS fixes, left out: {_some(place.outliers)}.")
    if summary.models:
        if others := summary.models[1:]:
            lines.append(f"Smaller models: {', '.join(map(str, others))} images.")
        lines.append(
            f"Model: {summary.models[0]} of {summary.images} images, {summary.points} points, track"
            f" length {summary.track_length:.1f}, reprojection error {summary.error_px:.2f} px."
        )
    elif summary.models is not None:
        lines.append(f"No model: {summary.reason}.")
    return "\n".join(lines)


def _some(names: list[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
