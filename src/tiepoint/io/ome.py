"""What OME-XML says of an image, in the form that tifffile takes to write it again."""

from dataclasses import replace
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from tiepoint.io.grid import MICROMETRES, pixel_size
from tiepoint.io.raster import Raster

_OF_PIXELS = ("PhysicalSizeZ", "TimeIncrement", "SignificantBits")
_OF_PLANES = ("DeltaT", "ExposureTime", "PositionZ")


def own_images(xml: str | None, file_name: str) -> tuple[str | None, list[Element]]:
    """The Image elements whose planes are all in this file; or if there are none, all of them.

    They come after a description of these alone, which is None unless others were left out.
    """
    if xml is None:
        return None, []
    root = ElementTree.fromstring(xml)
    images = root.findall("{*}Image")

    def here(link: Element) -> bool:
        return link.text == root.get("UUID") or link.get("FileName") == file_name

    own = [image for image in images if all(map(here, image.findall(".//{*}UUID")))]
    if len(own) in (0, len(images)):
        return None, images
    root[:] = [child for child in root if child in own or child not in images]
    return ElementTree.tostring(root, "unicode"), own


def calibrated(raster: Raster, image: Element) -> Raster:
    """The raster with the pixel size of an Image element."""
    said = next((pixels.attrib for pixels in image.findall("{*}Pixels")), {})
    x, y = (
        pixel_size(said.get(key), 1, said.get(f"{key}Unit", "µm"))
        for key in ("PhysicalSizeX", "PhysicalSizeY")
    )
    size = x and (x[0], y[0] * (MICROMETRES[y[2]] / MICROMETRES[x[2]]) if y else x[0], x[2])
    return replace(raster, grid=replace(raster.grid, pixel_size=size or raster.grid.pixel_size))


def described(raster: Raster, image: Element) -> Raster:
    """The raster with the pixel size, stage position, channels and times of an Image element."""
    raster, content = calibrated(raster, image), raster.content
    said: dict[str, Any] = {"Name": image.get("Name")}
    said |= {key: image.findtext(f"{{*}}{key}") for key in ("AcquisitionDate", "Description")}
    for pixels in image.findall("{*}Pixels"):
        said |= {key: text for key, text in pixels.items() if key.startswith(_OF_PIXELS)}
    channels = [dict(channel.attrib) for channel in image.findall("{*}Pixels/{*}Channel")]
    if len(channels) == content.planes.shape[1]:
        said["Channel"] = channels
    planes = image.findall("{*}Pixels/{*}Plane")
    if len(planes) == content.pages and set(content.axes) <= set("TZC"):
        planes.sort(key=lambda plane: [int(plane.get(f"The{axis}", 0)) for axis in content.axes])
        said["Plane"] = [{k: v for k, v in p.items() if k.startswith(_OF_PLANES)} for p in planes]
    position, spacing = None, raster.grid.pixel_size_in("µm")
    if planes and spacing is not None and {"PositionX", "PositionY"} <= set(planes[0].keys()):
        # The unit "reference frame" is micrometres in every program that writes it.
        units = [MICROMETRES.get(planes[0].get(f"Position{axis}Unit", ""), 1) for axis in "XY"]
        stage = np.array([planes[0].get(f"Position{axis}") for axis in "XY"], float)
        position = tuple((stage * units / spacing).tolist())
    said = {key: value for key, value in said.items() if value}
    return replace(raster, content=replace(content, metadata=said), position=position)
