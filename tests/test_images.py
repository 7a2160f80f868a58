import struct
import zlib

import cv2
import numpy as np
import PIL.Image
import pytest
import rasterio
from PIL.ExifTags import IFD, Base
from scenes import LEFT, SHARED, STORED, grey, picture

import tiepoint
from tiepoint import InputError
from tiepoint.io.images import read_image

FILES = sorted(path for path in (SHARED / "files").glob("*") if path.suffix != ".md")


def likeness(a, b):
    return np.corrcoef(np.ravel(a), np.ravel(b))[0, 1]


def write_tiff(path, bands, **options):
    count, height, width = bands.shape
    grid = rasterio.Affine(10, 0, 0, 0, -10, 0)
    with rasterio.open(
        path, "w", "GTiff", width, height, count, None, grid, bands.dtype, **options
    ) as file:
        file.write(bands)
    return path


@pytest.mark.shared
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_real_files_match_themselves(path):
    key = tiepoint.extract(path)
    assert key.image.pixels.std() > 10
    assert tiepoint.match(key, key).case == "identical"


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_exif_orientation(tmp_path, orientation, suffix):
    upright, path, exif = picture("left")[:60, :90], tmp_path / f"a{suffix}", PIL.Image.Exif()
    exif[Base.Orientation] = orientation
    PIL.Image.fromarray(upright).transpose(STORED[orientation]).save(path, exif=exif, quality=95)
    with PIL.Image.open(path) as opened:
        for source in (path, opened):
            pixels = read_image(source).pixels
            assert pixels.shape == upright.shape
            assert likeness(pixels, upright) > 0.98


@pytest.mark.parametrize("dtype", ["i1", "u2", ">u2", "i2", "i4", "u8", "f2", "f4", "f8", "c8"])
def test_any_numeric_dtype(dtype):
    assert likeness(read_image((grey("left") // 2).astype(dtype)).pixels, grey("left")) > 0.999


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK", "YCbCr", "I", "F"])
def test_any_pil_mode(mode):
    pixels = read_image(PIL.Image.fromarray(picture("left")).convert(mode)).pixels
    assert likeness(PIL.Image.fromarray(pixels).convert("L"), grey("left")) > 0.93


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
def test_deep_colour_keeps_its_low_bits(tmp_path, suffix):
    cv2.imwrite(tmp_path / f"a{suffix}", picture("left")[..., ::-1].astype(np.uint16) + 1024)
    assert likeness(read_image(tmp_path / f"a{suffix}").pixels, picture("left")) > 0.99


def test_alpha_nodata_nan_and_masked_arrays_become_the_mask(tmp_path):
    values, hole = grey("left"), np.zeros(grey("left").shape, bool)
    hole[50:150, 80:300] = True
    rgba = np.dstack([picture("left"), ~hole * np.uint8(255)])
    PIL.Image.fromarray(rgba).save(tmp_path / "a.png")
    filled = np.where(hole, -9999, values.astype(np.int16))[None]
    nodata = write_tiff(tmp_path / "a.tif", filled, nodata=-9999)
    masked, nan = np.ma.array(values, mask=hole), np.where(hole, np.nan, values)
    for source in (rgba, tmp_path / "a.png", nodata, masked, nan):
        image = read_image(source)
        assert np.array_equal(image.valid == 0, hole)
        assert np.ptp(image.pixels[~hole]) > 200


def test_bands_and_pages_count_from_one(tmp_path):
    layers = [grey(name)[:300, :300] for name in ("left", "camera", "astronaut", "right", "hubble")]
    first, *rest = map(PIL.Image.fromarray, layers)
    first.save(tmp_path / "pages.tif", save_all=True, append_images=rest)
    write_tiff(tmp_path / "bands.tif", np.array(layers))
    for option in ("band", "page"):
        path = tmp_path / f"{option}s.tif"
        assert np.array_equal(read_image(path, **{option: 2}).pixels, layers[1])
        for number in (0, 6):
            with pytest.raises(InputError, match=f"{option}s are counted from 1 to 5"):
                read_image(path, **{option: number})


def test_a_camera_comes_from_exif(tmp_path):
    exif = PIL.Image.Exif()
    exif.get_ifd(IFD.Exif)[Base.FocalLengthIn35mmFilm] = 50
    PIL.Image.new("RGB", (360, 240)).save(tmp_path / "a.jpg", exif=exif)
    assert np.allclose(
        read_image(tmp_path / "a.jpg").camera.K[:2], [[500, 0, 179.5], [0, 500, 119.5]]
    )


def test_awkward_names_and_wrong_suffixes(tmp_path):
    path = tmp_path / "é 图像 [1] %d.png"
    path.write_bytes(LEFT.read_bytes())
    assert np.array_equal(read_image(path).pixels, picture("left"))


@pytest.mark.parametrize(
    "suffix", [".jpg", ".png", ".tif", ".bmp", ".ppm", ".webp", ".jp2", ".gif"]
)
@pytest.mark.parametrize("share", [0.0002, 0.6])
def test_truncated_files_are_refused(tmp_path, suffix, share):
    path = tmp_path / f"a{suffix}"
    PIL.Image.fromarray(picture("left")).save(path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match="damaged"):
        read_image(path)


def test_an_oversized_image_is_refused_from_its_header(tmp_path):
    data = bytearray(cv2.imencode(".png", np.zeros((8, 8), np.uint8))[1])
    data[16:24] = struct.pack(">II", 40_000, 40_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(InputError, match="40000×40000 pixels is over the limit"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize(
    "source",
    [None, 3, [], np.zeros((0, 5)), np.zeros((3, 99, 99)), np.zeros((2, 2, 2, 2)), [["a"]]],
)
def test_what_is_no_image_is_refused(source):
    with pytest.raises(InputError, match="cannot read the image"):
        read_image(source)
