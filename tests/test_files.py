"""What is read is what gets written, and nothing but the named file is read."""

import os
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
import rasterio
import rasterio.rpc
import rasterio.warp
import tifffile
from PIL.ExifTags import GPS, IFD, Base
from rasterio.enums import Resampling
from scenes import LEFT, grey, picture

import tiepoint
from tiepoint import InputError
from tiepoint.io.images import read_image
from tiepoint.io.pictures import stored_exif

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
SCENE = grey("left")[:496, :736]
UTM = {"crs": "EPSG:32630", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 6_500_000)}
CROP = np.s_[10:, 20:]
XMP = b'<?xpacket begin=""?><x:xmpmeta><Camera:BandName>NIR</Camera:BandName></x:xmpmeta>'
RPCS = rasterio.rpc.RPC(
    100, 500, 48, 0.02, [1] + [0] * 19, [0, 0.1, -1, 0.02] + [0] * 16, 248, 250,
    11, 0.04, [1] + [0] * 19, [0, 1, 0.15, 0.01] + [0] * 16, 368, 370,
)  # fmt: skip


def save(path, bands, **options):
    bands = bands.reshape(-1, *bands.shape[-2:])
    count, height, width = bands.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=bands.dtype, **options) as f:
        f.write(bands)
    return path


@pytest.fixture(scope="module")
def cropped():
    """Takes an image of SCENE's size to its CROP."""
    return tiepoint.register(SCENE[CROP], SCENE, model="translation")


@pytest.fixture(scope="module")
def quartered():
    """Takes an image of SCENE's size to a quarter of that a side."""
    small = cv2.resize(SCENE, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    return tiepoint.register(small, SCENE)


def test_a_file_that_tags_name_is_not_read(quartered, tmp_path):
    private = save(tmp_path / "private.tif", np.full((124, 184), 77, "u1"))
    with rasterio.open(save(tmp_path / "a.tif", np.full_like(SCENE, 5)), "r+") as file:
        file.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=private)
    assert set(quartered.resample(tmp_path / "a.tif").compressed()) == {5}
    quartered.apply(tmp_path / "a.tif", tmp_path / "out.tif")
    assert b"private" not in (tmp_path / "out.tif").read_bytes()


def test_a_mask_beside_a_file_counts_unless_it_points_elsewhere(tmp_path):
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False),
        rasterio.open(save(tmp_path / "a.tif", SCENE), "r+") as file,
    ):
        file.write_mask(SCENE > 100)
    assert np.array_equal(read_image(tmp_path / "a.tif").valid > 0, SCENE > 100)
    (tmp_path / "a.tif.msk").write_text(
        '<VRTDataset rasterXSize="736" rasterYSize="496"><Metadata>'
        '<MDI key="INTERNAL_MASK_FLAGS_1">2</MDI></Metadata><VRTRasterBand dataType="Byte">'
        f"<SimpleSource><SourceFilename>{save(tmp_path / 'private.tif', SCENE)}</SourceFilename>"
        "</SimpleSource></VRTRasterBand></VRTDataset>"
    )
    with pytest.raises(InputError, match=r"a\.tif\.msk"):
        read_image(tmp_path / "a.tif")


def test_ome_xml_does_not_pull_in_another_file(cropped, tmp_path):
    tifffile.imwrite(tmp_path / "private.tif", np.full_like(SCENE, 77))
    xml = tifffile.OmeXml()
    xml.addimage("u1", (2, *SCENE.shape), (2, 1, 1, *SCENE.shape, 1), axes="ZYX")
    elsewhere = '<TiffData FirstZ="1" IFD="0"><UUID FileName="private.tif">u</UUID></TiffData>'
    text = xml.tostring().replace('PlaneCount="2"/>', f'PlaneCount="1"/>{elsewhere}')
    tifffile.imwrite(tmp_path / "a.tif", np.full_like(SCENE, 5), description=text, metadata=None)
    cropped.apply(tmp_path / "a.tif", tmp_path / "out.tif")
    assert set(np.unique(tifffile.imread(tmp_path / "out.tif"))) == {5}


def test_stored_overviews_are_not_the_pixels_and_are_made_anew(quartered, cropped, tmp_path):
    labels = SCENE // 86 * 100
    with rasterio.open(save(tmp_path / "a.tif", labels), "r+") as file:
        file.build_overviews([2, 4], Resampling.average)
    found = quartered.resample(tmp_path / "a.tif", resampling="nearest")
    assert set(found.compressed()) == {0, 100, 200}
    cropped.apply(tmp_path / "a.tif", tmp_path / "out.tif", resampling="nearest")
    with rasterio.open(tmp_path / "out.tif", OVERVIEW_LEVEL=0) as half:
        assert (half.shape, set(np.unique(half.read()))) == ((243, 358), {0, 100, 200})


def hyperstack():
    return (SCENE.astype("u2") + 300 * np.arange(12, dtype="u2")[:, None, None]).reshape(
        2, 3, 2, *SCENE.shape
    )


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_an_ome_stack_is_written_whole(tmp_path, compression):
    said = {"axes": "TZCYX", "PhysicalSizeX": 0.65, "PhysicalSizeY": 0.65, "PhysicalSizeZ": 2.0}
    said |= {"Channel": {"Name": ["DAPI", "<GFP> µ"]}, "Plane": {"DeltaT": list(range(12))}}
    tifffile.imwrite(tmp_path / "a.ome.tif", hyperstack(), metadata=said, compression=compression)
    tiepoint.register(
        SCENE[CROP], tmp_path / "a.ome.tif", tmp_path / "out.tif", resampling="nearest", page1=4
    )
    with tifffile.TiffFile(tmp_path / "out.tif") as out:
        assert out.series[0].axes == "TZCYX"
        assert np.array_equal(out.asarray(), hyperstack()[..., 10:, 20:])
        pixels = tifffile.xml2dict(out.ome_metadata)["OME"]["Image"]["Pixels"]
    assert (pixels["PhysicalSizeX"], pixels["PhysicalSizeZ"]) == (pytest.approx(0.65, 1e-3), 2)
    assert [channel["Name"] for channel in pixels["Channel"]] == said["Channel"]["Name"]
    assert [plane["DeltaT"] for plane in pixels["Plane"]] == list(range(12))


@pytest.mark.parametrize("truncate", [False, True])
def test_an_imagej_stack_stays_in_strips_with_its_new_scale(quartered, tmp_path, truncate):
    said = {"axes": "TZCYX", "unit": "um", "spacing": 3.0, "Labels": list("abcdefghijkl")}
    options = {"imagej": True, "resolution": (2, 2), "truncate": truncate, "byteorder": ">"}
    tifffile.imwrite(tmp_path / "a.tif", hyperstack(), metadata=said, **options)
    quartered.apply(tmp_path / "a.tif", tmp_path / "out.tif")
    with tifffile.TiffFile(tmp_path / "out.tif") as out:
        assert (out.series[0].axes, out.pages[0].is_tiled) == ("TZCYX", False)
        assert np.allclose(out.asarray().mean((3, 4)), hyperstack().mean((3, 4)), atol=0.5)
        assert out.pages[0].resolution == pytest.approx((0.5, 0.5), 1e-2)
        assert all(out.imagej_metadata[key] == said[key] for key in ("unit", "spacing", "Labels"))
    quartered.apply(tmp_path / "a.tif", tmp_path / "out.ome.tif")
    with tifffile.TiffFile(tmp_path / "out.ome.tif") as out:
        pixels = tifffile.xml2dict(out.ome_metadata)["OME"]["Image"]["Pixels"]
    assert (pixels["PhysicalSizeX"], pixels["PhysicalSizeZ"]) == (pytest.approx(2, 1e-2), 3)


def test_a_pyramidal_stack_gets_a_new_pyramid(cropped, tmp_path):
    stack = np.stack([picture("left")[:496, :736], picture("right")[:496, :736]])
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        file.write(stack, subifds=1, tile=(128, 128), metadata={"axes": "TYXS"})
        file.write(0 * stack[:, ::2, ::2], subfiletype=1, tile=(128, 128))
    cropped.apply(tmp_path / "a.ome.tif", tmp_path / "out.ome.tif")
    with tifffile.TiffFile(tmp_path / "out.ome.tif") as out:
        whole, half = (level.asarray() for level in out.series[0].levels)
    assert np.abs(whole - stack[:, 10:, 20:].astype(int)).max() <= 2
    assert np.abs(half - whole.reshape(2, 243, 2, 358, 2, 3).mean((2, 4))).max() <= 0.5


def test_plain_pages_are_a_stack_that_keeps_georeferencing(tmp_path):
    first, *rest = (PIL.Image.fromarray(SCENE // k) for k in (1, 2, 3))
    first.save(tmp_path / "a.tif", save_all=True, append_images=rest, compression="tiff_lzw")
    fixed = save(tmp_path / "fixed.tif", SCENE[CROP], **UTM)
    found = tiepoint.register(fixed, tmp_path / "a.tif", tmp_path / "out.tif", resampling="nearest")
    assert np.array_equal(tifffile.imread(tmp_path / "out.tif")[2], SCENE[CROP] // 3)
    with rasterio.open(tmp_path / "out.tif") as out:
        assert (out.crs, out.transform) == (UTM["crs"], UTM["transform"])
    found.apply(tmp_path / "a.tif", tmp_path / "two.tif", resampling="nearest", page=2)
    assert np.array_equal(tifffile.imread(tmp_path / "two.tif"), SCENE[CROP] // 2)


def test_channels_are_bands_and_pages(tmp_path):
    layers = np.array([[SCENE, SCENE[::-1]], [SCENE[:, ::-1], ~SCENE]])
    tifffile.imwrite(tmp_path / "a.ome.tif", layers, metadata={"axes": "ZCYX"})
    for options, plane in (
        ({"band": 2}, (0, 1)),
        ({"page": 3}, (1, 0)),
        ({"page": 3, "band": 2}, (1, 1)),
    ):
        assert np.array_equal(read_image(tmp_path / "a.ome.tif", **options).pixels, layers[plane])


@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True}, {"compression": "zlib"}])
def test_a_stack_that_has_lost_planes_is_refused(tmp_path, options):
    tifffile.imwrite(path := tmp_path / "a.tif", hyperstack(), **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match="truncated"):
        read_image(path)


def test_what_a_geotiff_cannot_hold_is_kept_beside_it(tmp_path):
    crs = "+proj=ob_tran +o_proj=longlat +o_lat_p=40 +lon_0=10 +datum=WGS84"
    grid = rasterio.Affine(1e-3, 0, 0, 0, -1e-3, 0)
    bands = np.array([SCENE, SCENE], "i2") + np.int16(10)
    bands[0, 50:90, 50:90], bands[1, 200:240, 50:90] = -1, -2
    save(tmp_path / "a.tif", bands)
    (tmp_path / "a.tif.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1"><NoDataValue>-1</NoDataValue></PAMRasterBand>'
        '<PAMRasterBand band="2"><NoDataValue>-2</NoDataValue></PAMRasterBand></PAMDataset>'
    )
    fixed = save(tmp_path / "fixed.tif", SCENE[CROP], crs=crs, transform=grid)
    tiepoint.register(fixed, tmp_path / "a.tif", tmp_path / "out.tif")
    with rasterio.open(tmp_path / "out.tif") as out, rasterio.open(fixed) as source:
        assert source.crs
        assert (out.crs, out.nodatavals) == (source.crs, (-1, -2))
        assert out.read(masked=True).mask.sum((1, 2)).tolist() == [1600, 1600]


@pytest.mark.parametrize("names", ["a.jpg b.tif", "a.tif b.tif", "a.tif b.png", "a.png b.jpg"])
def test_exif_and_xmp_are_kept_where_still_true(cropped, tmp_path, names):
    source, out = (tmp_path / name for name in names.split())
    exif = PIL.Image.Exif()
    exif.update({Base.Make: "Maker", Base.Orientation: 6})
    exif[IFD.Exif] = {Base.ExposureTime: 0.25, Base.FocalLengthIn35mmFilm: 50}
    exif[IFD.GPSInfo] = {GPS.GPSAltitude: 120.5}
    if source.suffix == ".tif":
        exif[Base.XMLPacket] = XMP
    texts = PIL.PngImagePlugin.PngInfo()
    texts.add_itxt("XML:com.adobe.xmp", XMP)
    PIL.Image.fromarray(np.rot90(SCENE)).save(source, exif=exif.tobytes(), xmp=XMP, pnginfo=texts)
    cropped.apply(source, out)
    with PIL.Image.open(out) as written:
        tags = written.getexif()
        assert (tags[Base.Make], tags.get(Base.Orientation, 1)) == ("Maker", 1)
        assert tags.get_ifd(IFD.Exif) == {Base.ExposureTime: 0.25}
        assert (tags.get_ifd(IFD.GPSInfo)[GPS.GPSAltitude], written.info["xmp"]) == (120.5, XMP)
        assert np.abs(np.asarray(written) - SCENE[CROP].astype(int)).mean() < 4


def test_untouched_pixels_keep_their_rpcs(tmp_path):
    fixed = save(tmp_path / "fixed.tif", SCENE[CROP], **UTM)
    moving = save(tmp_path / "a.tif", SCENE, rpcs=RPCS)
    tiepoint.register(fixed, moving, tmp_path / "out.tif", write="geotransform")
    with rasterio.open(tmp_path / "out.tif") as out:
        assert out.rpcs.line_num_coeff == RPCS.line_num_coeff


def test_a_picture_that_would_lose_scales_or_planes_is_refused(cropped, tmp_path):
    with rasterio.open(save(tmp_path / "a.tif", SCENE), "r+") as file:
        file.scales = [0.1]
    tifffile.imwrite(tmp_path / "b.tif", hyperstack())
    for name, lost in (("a.tif", "scales"), ("b.tif", "12 pages")):
        with pytest.raises(InputError, match=f"PNG cannot hold {lost}"):
            cropped.apply(tmp_path / name, tmp_path / "out.png")


def test_deep_colour_is_written_as_png(cropped, tmp_path):
    deep = picture("left")[:496, :736].astype("u2") * 3
    cropped.apply(deep, tmp_path / "out.png", resampling="nearest")
    assert np.array_equal(cv2.imread(tmp_path / "out.png", -1)[..., ::-1], deep[CROP])


def test_a_geotransform_across_two_crss_keeps_its_own(tmp_path):
    grid = rasterio.Affine(200, 0, 600_000, 0, -200, 6_700_000)
    fixed = save(tmp_path / "fixed.tif", SCENE, crs=UTM["crs"], transform=grid)
    bands, true = rasterio.warp.reproject(
        SCENE[None], src_transform=grid, src_crs=UTM["crs"], dst_crs="EPSG:4326", resampling=2
    )
    wrong = true @ rasterio.Affine.translation(3, -2)
    moving = save(tmp_path / "a.tif", bands, crs="EPSG:4326", transform=wrong, nodata=0)
    tiepoint.register(fixed, moving, tmp_path / "out.tif", write="geotransform")
    with rasterio.open(tmp_path / "out.tif") as out:
        corners = np.array([[0, 0, 1, 1], [0, 1, 0, 1]]) * [[out.width], [out.height]]
        assert out.crs == "EPSG:4326"
        assert np.allclose(~true @ (out.transform @ corners), corners, atol=0.15)


@pytest.mark.parametrize("photometric", ["cfa", "linear_raw"])
def test_a_raw_file_is_not_taken_for_its_thumbnail(tmp_path, photometric):
    with tifffile.TiffWriter(tmp_path / "a.nef") as file:
        file.write(picture("left")[::4, ::4], subfiletype=1, subifds=1)
        values = SCENE if photometric == "cfa" else picture("left")
        file.write(values.astype("u2"), photometric=photometric)
    with pytest.raises(InputError, match="raw file"):
        read_image(tmp_path / "a.nef")


@pytest.mark.parametrize("subifds", [None, 1])
def test_a_thumbnail_that_comes_first_is_skipped(tmp_path, subifds):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(SCENE[::4, ::4], subfiletype=1, subifds=subifds, metadata=None)
        file.write(SCENE, metadata=None)
    assert np.array_equal(read_image(tmp_path / "a.tif").pixels, SCENE)


@pytest.mark.parametrize("count", [2, 6])
def test_a_thermal_band_does_not_swamp_the_rest(tmp_path, count):
    reflectance = SCENE / np.float32(3000)
    reflectance[:20, :200] = np.linspace(0.7, 1, 200)  # a cloud
    thermal = np.broadcast_to(np.linspace(5, 200, 736, dtype="f4"), SCENE.shape)
    save(tmp_path / "a.tif", np.array([*[reflectance] * count, thermal]))
    pixels = read_image(tmp_path / "a.tif").pixels
    assert pixels.ndim == 2
    assert np.corrcoef(pixels[20:].ravel(), SCENE[20:].ravel())[0, 1] > 0.85


def test_exif_that_follows_a_pngs_pixels_counts(tmp_path):
    exif = PIL.Image.Exif()
    exif[Base.Orientation] = 6
    chunk, data = b"eXIf" + exif.tobytes()[6:], cv2.imencode(".png", np.rot90(SCENE))[1].tobytes()
    chunk = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    (tmp_path / "a.png").write_bytes(data[:-12] + chunk + data[-12:])
    assert stored_exif(tmp_path / "a.png")[Base.Orientation] == 6
    assert tiepoint.register(SCENE, tmp_path / "a.png").moving.size == (736, 496)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8(run):
    folder, name = Path(os.fsdecode(b"d\xe9")), os.fsdecode(b"caf\xe9")
    folder.mkdir()
    image = Path(save("a.tif", SCENE)).rename(folder / f"{name}.tif")
    image.with_suffix(".tfw").write_text("10\n0\n0\n-10\n5\n95\n")
    assert run("match", image, image, "-o", f"{name}.npz", "--plot", f"{name}.png")[0] == 0
    Path("out").mkdir()
    assert run("register", image, image, LEFT, "-o", "out", "--transform", folder)[0] == 0
    assert run("apply", folder / f"{name}.npz", image, "-o", folder / "b.tif")[0] == 0
    with rasterio.open((folder / "b.tif").rename("b.tif")) as out:
        assert out.transform == rasterio.Affine(10, 0, 0, 0, -10, 100)


@pytest.mark.skipif(sys.platform != "linux", reason="needs signals and /dev/full")
def test_a_closed_or_full_standard_output():
    command = [sys.executable, "-m", "tiepoint", "methods"]
    reader, writer = os.pipe()
    os.close(reader)
    for unbuffered in ("", "1"):
        options = {"stderr": subprocess.PIPE, "env": os.environ | {"PYTHONUNBUFFERED": unbuffered}}
        done = subprocess.run(command, stdout=writer, **options)
        assert (done.returncode, done.stderr) == (-signal.SIGPIPE, b"")
        with open("/dev/full", "w") as full:
            done = subprocess.run(command, stdout=full, **options)
        assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    os.close(writer)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_sigterm_ends_quietly_and_leaves_no_partial_file(cropped, tmp_path):
    cropped.save(tmp_path / "t.npz")
    code = (
        "import os, signal, tiepoint.cli.app as app;"
        "os.fsync = lambda _: signal.raise_signal(signal.SIGTERM); app.main()"
    )
    words = ["apply", "t.npz", save(tmp_path / "a.tif", SCENE), "-o", "out.tif"]
    done = subprocess.run([sys.executable, "-c", code, *words], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (-signal.SIGTERM, b"")
    assert sorted(os.listdir(tmp_path)) == ["a.tif", "t.npz"]
