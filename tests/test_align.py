import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
import rasterio
import tifffile
from scenes import about_centre, grey, picture, warped

import tiepoint
from tiepoint import InputError
from tiepoint.alignment.solve import Link, solve
from tiepoint.core.transforms import affine, corners, transform
from tiepoint.registration.shifts import overlap_box

SCENE = grey("left").astype("f4")
SIDE, STEP = 180, 156
STAGE = np.array([(x, y) for y, x in product(range(3), range(4))], float) * (STEP, 146) + 12
TRUE = STAGE + np.random.default_rng(0).normal(0, 3, STAGE.shape)


def shot(scene, corner, side=SIDE, seed=0, dust=5e-4):
    """A camera's picture: vignetted, noisy, and with the same dust every time."""
    move = affine(np.eye(2), corner)[:2]
    seen = cv2.warpAffine(
        scene, move, (side, side), flags=cv2.INTER_LANCZOS4 | cv2.WARP_INVERSE_MAP
    )
    y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    specks = cv2.GaussianBlur(
        np.float32(np.random.default_rng(0).random(x.shape) < dust), (0, 0), 1.5
    )
    light = 4 * seen.clip(0) * (1 - 0.2 * (x**2 + y**2)) * (1 - 8 * specks).clip(0)
    return np.uint16(100 + np.random.default_rng(seed + 1).poisson(light))


def tiles(scene=SCENE, **options):
    return [shot(scene, corner, seed=k, **options) for k, corner in enumerate(TRUE)]


def crops(scene=SCENE):
    """Tiles with the scene's own values, and their corners."""
    places = np.rint(TRUE).astype(int)
    return [scene[y : y + SIDE, x : x + SIDE] for x, y in places], places


def errors(found, true):
    offsets = found.transforms[:, :2, 2] - true
    return np.linalg.norm(offsets - np.nanmedian(offsets, 0), axis=1)


@pytest.mark.parametrize(
    "known",
    [{"positions": STAGE}, {"grid": (4, 3), "overlap": 0.15}, {}, {"positions": STAGE * (1, -1)}],
    ids=["stage", "grid", "nothing", "stage whose y runs up"],
)
def test_a_mosaic_is_placed_to_a_tenth_of_a_pixel(known):
    found = tiepoint.align(tiles(), **known)
    assert (found.layout, set(found.states)) == ("mosaic", {"aligned"})
    assert [link.state for link in found.weak_links] in ([], ["weak"])
    assert errors(found, TRUE).max() < 0.15


@pytest.mark.parametrize(("count", "radius"), [(500, 3.5), (350, 1.3)], ids=["nuclei", "beads"])
def test_vignetting_does_not_move_a_few_smooth_spots(count, radius):
    scene = np.zeros(SCENE.size, "f4")
    scene[np.random.default_rng(0).integers(SCENE.size, size=count)] = 1200 * radius**2
    scene = cv2.GaussianBlur(scene.reshape(SCENE.shape), (0, 0), radius)
    assert errors(tiepoint.align(tiles(scene), positions=STAGE), TRUE).max() < 0.15


@pytest.mark.parametrize("order", ["snake", "columns", "snake-columns"])
def test_a_grid_in_another_order(order):
    cells = (
        np.arange(12).reshape(3, 4).T.copy() if "columns" in order else np.arange(12).reshape(3, 4)
    )
    cells[1::2] = cells[1::2, :: -1 if "snake" in order else 1]
    images = tiles()
    found = tiepoint.align(
        [images[k] for k in cells.flat], grid="4x3", overlap=0.15, order=order, max_shift=25
    )
    assert errors(found, TRUE[cells.ravel()]).max() < 0.15


@pytest.mark.parametrize("said", [{"grid": "3x4"}, {"grid": "4x3", "order": "snake"}])
def test_a_grid_that_was_described_wrongly(said):
    assert errors(tiepoint.align(tiles(), overlap=0.15, **said), TRUE).max() < 0.15


def test_two_foreign_tiles_that_match_each_other_are_left_out():
    images, other = tiles(), grey("astronaut").astype("f4")
    images[:2] = [shot(other, corner + 50) for corner in TRUE[:2]]
    found = tiepoint.align(images, positions=STAGE, preset="fast")
    assert found.states == ("left out",) * 2 + ("aligned",) * 10


def test_tiles_of_a_focus_series_whose_middle_is_empty(tmp_path):
    for k, image in enumerate(tiles()[:4]):
        planes = np.full((2, 5, SIDE, SIDE), 100, "u2")
        planes[0, k % 2] = image
        tifffile.imwrite(tmp_path / f"{k}.tif", planes, imagej=True, metadata={"axes": "TZYX"})
    assert errors(tiepoint.align(tmp_path, positions=STAGE[:4]), TRUE[:4]).max() < 0.15


def test_bare_glass_keeps_its_position_whatever_dust_it_shows():
    scene = SCENE.copy()
    scene[:, 305:] = 230
    found = tiepoint.align(tiles(scene, dust=2e-3), positions=STAGE)
    bare = STAGE[:, 0] > 300
    assert [state == "position" for state in found.states] == bare.tolist()
    assert np.allclose(found.transforms[bare, :2, 2], STAGE[bare])
    assert np.ptp(found.transforms[~bare, :2, 2] - TRUE[~bare], axis=0).max() < 0.3
    blind = tiepoint.align(tiles(scene, dust=2e-3), preset="fast")
    assert np.isnan(blind.transforms).all((1, 2)).tolist() == bare.tolist()


@pytest.mark.parametrize("positions", [STAGE, None], ids=["stage", "nothing"])
def test_a_tile_that_does_not_belong_is_left_out(positions):
    images = tiles()
    images[5] = shot(grey("astronaut").astype("f4"), np.array([100, 100]))
    found = tiepoint.align(images, positions=positions)
    assert (found.states[5], found.notes[5]) == ("left out", "it matches no other image")
    assert np.isnan(found.transforms[5]).all()
    assert np.delete(errors(found, TRUE), 5).max() < 0.2


def test_unrelated_images_are_no_match(run):
    for name in ("camera", "hubble", "astronaut"):
        PIL.Image.fromarray(grey(name)[:200, :200]).save(f"{name}.png")
    status, out, _ = run("align", ".", "-o", "out.tif")
    assert (status, out.startswith("No match"), Path("out.tif").exists()) == (1, True, False)


def test_max_shift_bounds_the_search():
    images, stage = tiles()[:2], STAGE[:2] + np.array([[0, 0], [0, 14]])
    assert tiepoint.align(images, positions=stage)
    assert not tiepoint.align(images, positions=stage, max_shift=4)


def test_a_wrong_link_is_rejected():
    def link(a, b, miss=0):
        H, points = affine(np.eye(2), TRUE[a] - TRUE[b] + miss), corners((20, 20))
        return Link(a, b, H, points, transform(H, points), np.full(4, 100.0), "pixels")

    pairs = [
        (a, b)
        for a, b in product(range(12), repeat=2)
        if a < b and np.hypot(*STAGE[a] - STAGE[b]) < 160
    ]
    links = [link(a, b, 9 * ((a, b) == (5, 6))) for a, b in pairs]
    solution = solve(np.full((12, 2), 180.0), links, "translation")
    assert [(k.first, k.second) for k in solution.rejected] == [(5, 6)]
    assert errors(solution, TRUE).max() < 0.01


@pytest.mark.parametrize("name", ["out.ome.tif", "out.tif", "out.png"])
def test_a_mosaic_keeps_its_values(tmp_path, name):
    scene = grey("left").astype("u2") * 201
    images, places = crops(scene)
    found = tiepoint.align(images, positions=STAGE, out=tmp_path / name)
    values = cv2.imread(tmp_path / name, -1)
    (left, top), (right, bottom) = places.min(0), places.max(0) + SIDE
    covered = np.zeros(scene.shape, bool)
    for x, y in places:
        covered[y : y + SIDE, x : x + SIDE] = True
    assert np.array_equal(values, (scene * covered)[top:bottom, left:right])
    assert np.allclose(found.to_output(7, np.zeros((1, 2))), places[7] - (left, top), atol=0.5)
    if "ome" in name:
        with tifffile.TiffFile(tmp_path / name) as out:
            assert (out.is_ome, len(out.series[0].levels)) == (True, 2)


def test_feathering_evens_out_exposure(tmp_path):
    images = [grey("left")[:, :420], (0.7 * grey("left")[:, 300:]).astype("u1")]

    def step(blend):
        tiepoint.align(images, out=tmp_path / f"{blend}.png", blend=blend)
        gains = cv2.imread(tmp_path / f"{blend}.png", 0).mean(0) / SCENE.mean(0)
        return np.ptp(gains), np.abs(np.diff(gains)).max()

    assert step("none") == pytest.approx((0.3, 0.3), abs=0.03)
    assert np.all(np.less(step("feather"), (0.1, 0.02)))


def test_ome_positions_channels_and_pixel_size(tmp_path):
    images, places = crops(grey("left"))
    with tifffile.TiffWriter(tmp_path / "scan.ome.tif") as file:
        for image, (x, y) in zip(images, STAGE * 0.5e-3, strict=True):
            planes = {"PositionX": [x] * 2, "PositionY": [y] * 2}
            planes |= {"PositionXUnit": ["mm"] * 2, "PositionYUnit": ["mm"] * 2}
            said = {"axes": "CYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "Plane": planes}
            file.write(
                np.array([0 * image + 9, image]), metadata=said | {"Channel": {"Name": ["a", "b"]}}
            )
    assert not tiepoint.align(tmp_path / "scan.ome.tif", band=1)
    found = tiepoint.align(tmp_path / "scan.ome.tif", out=tmp_path / "out.ome.tif", band=2)
    assert np.allclose(found.transforms[:, :2, 2], places + (STAGE - places).mean(0), atol=0.05)
    with tifffile.TiffFile(tmp_path / "out.ome.tif") as out:
        pixels = tifffile.xml2dict(out.ome_metadata)["OME"]["Image"]["Pixels"]
        assert (pixels["PhysicalSizeX"], pixels["Channel"][1]["Name"]) == (0.5, "b")
        assert set(np.unique(out.asarray()[0])) == {0, 9}


def test_geotiffs_give_a_geotiff(tmp_path):
    images, places = crops(grey("left"))
    for k, (image, (x, y)) in enumerate(zip(images, STAGE, strict=True)):
        grid = rasterio.Affine(10, 0, 5e5 + 10 * x, 0, -10, 6e6 - 10 * y)
        with rasterio.open(
            tmp_path / f"{k}.tif", "w", "GTiff", SIDE, SIDE, 1, "EPSG:32630", grid, "uint8"
        ) as file:
            file.write(image, 1)
    tiepoint.align(tmp_path, out=tmp_path / "out.tif", reference=1)
    with rasterio.open(tmp_path / "out.tif") as out:
        row, column = out.index(5e5 + 10 * STAGE[0, 0] + 5, 6e6 - 10 * STAGE[0, 1] - 5)
        assert (out.crs, out.res, bool(out.overviews(1))) == ("EPSG:32630", (10, 10), True)
        x, y = places[5] - places[0] + (column, row)
        assert np.array_equal(out.read(1)[y : y + SIDE, x : x + SIDE], images[5])


@pytest.mark.parametrize(
    ("name", "head", "line"),
    [
        ("tiles/TileConfiguration.txt", "# Fiji\ndim = 2\n\n", "{0}; ; ({1}, {2})\n"),
        ("stage.csv", "\ufeffScan 7\r\nY (px);X (px);File\r\n", "{2};{1};C:\\scan\\{0}\r\n"),
        ("stage.csv", "", "{0},{1},{2}\n"),
    ],
)
def test_positions_files_through_the_command(run, name, head, line):
    Path("tiles").mkdir()
    for k, image in enumerate(tiles()[:6]):
        tifffile.imwrite(f"tiles/tile {k}.tif", image)
    rows = (line.format(f"tile {k}.tif", *STAGE[k]) for k in range(5, -1, -1))
    Path(name).write_text(head + "".join(rows), "utf-8")
    given = ["--positions", name] * name.endswith(".csv")
    status, out, _ = run("align", "tiles", *given, "-o", "out.tif", "--json")
    assert (status, json.loads(out)) == (0, json.loads(Path("out.tif.json").read_text()))
    found = np.array([image["transform"] for image in json.loads(out)["images"]])[:, :2, 2]
    assert np.allclose(found, TRUE[:6] + (STAGE - TRUE)[:6].mean(0), atol=0.15)
    assert run("align", "tiles", *given, "--transforms", "fiji.txt")[0] == 0
    again = tiepoint.align("tiles", positions="fiji.txt", max_shift=2)
    assert np.allclose(again.transforms[:, :2, 2], found, atol=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positions": STAGE[:3]}, "each of 12 images"),
        ({"positions": STAGE * np.nan}, "finite"),
        ({"grid": "5x3"}, "does not hold 12"),
        ({"grid": (4, 3), "overlap": 15}, "a share"),
        ({"reference": 13}, "from 1 to 12"),
        ({"projection": "cylinder"}, "needs the model rotation"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        tiepoint.align(crops()[0], **options)


def drifting(count=20):
    true = 130 + np.cumsum(np.random.default_rng(1).normal(0, 1.5, (count, 2)), 0)
    true[count // 2 :] += (60, -25)
    return [shot(SCENE * 0.9**k, corner, 256, k) for k, corner in enumerate(true)], true


def test_drift_with_a_jump_a_blank_and_a_foreign_frame():
    frames, true = drifting()
    frames[4], frames[13] = 0 * frames[4], grey("camera")[:256, :256].astype("u2")
    found = tiepoint.align(np.array(frames), preset="fast")
    assert (found.layout, found.notes[4], found.states[13]) == (
        "stack",
        "it has no detail",
        "left out",
    )
    assert np.array_equal(found.transforms[0], np.eye(3))
    assert np.delete(errors(found, true), [4, 13]).max() < 0.1


def test_dust_does_not_hold_faint_frames_still():
    true = 130 + np.cumsum(np.random.default_rng(1).normal(0.7, 1, (16, 2)), 0)
    faint = 100 + 0.6 * cv2.GaussianBlur(SCENE, (0, 0), 1.2)
    frames = [shot(faint, corner, 256, k, 1e-3) for k, corner in enumerate(true)]
    assert errors(tiepoint.align(frames), true).max() < 0.1  # 0.6 px with the dust


def test_a_hyperstack_is_steadied_in_every_channel_and_plane(tmp_path):
    frames, true = drifting(6)
    x, y = (true[:, k, None, None] + np.mgrid[:256, :256][1 - k] for k in (0, 1))
    stack = np.stack([np.stack([x, y], 1), np.stack([frames, y], 1)], 1).astype("f4").swapaxes(1, 2)
    stack[:, 1, 1] = frames  # the one plane and channel to match on
    tifffile.imwrite(
        tmp_path / "a.tif", stack, imagej=True, metadata={"axes": "TZCYX", "finterval": 2.5}
    )
    tiepoint.align(tmp_path / "a.tif", out=tmp_path / "out.tif", band=2, reference=3)
    with tifffile.TiffFile(tmp_path / "out.tif") as out:
        assert (out.series[0].axes, out.imagej_metadata["finterval"]) == ("TZCYX", 2.5)
        assert (
            np.nanmax(
                np.abs(out.asarray()[:, :, 0, 40:200, 80:180] - stack[2, :, 0, 40:200, 80:180])
            )
            < 0.1
        )
    tiepoint.align(tmp_path / "a.tif", out=tmp_path / "all.tif", band=2, extent="union")
    assert np.allclose(
        tifffile.imread(tmp_path / "all.tif").shape[:2:-1], 256 + np.ptp(true, axis=0), atol=1
    )


def test_a_mask_keeps_what_stands_still_out():
    frames, true = drifting(4)
    mask = np.ones((256, 256), bool)
    mask[:150] = False
    for frame in frames:
        frame[:150] = 4 * grey("astronaut")[:150, :256].astype("u2")
    assert errors(tiepoint.align(frames, mask=mask), true).max() < 0.1


def test_sections_at_any_angle():
    maps = [about_centre(SCENE, degrees, shift=(degrees / 9, 3)) for degrees in (0, 2, 75, 77)]
    sections = [warped(grey("left"), H, (600, 500)) for H in maps]
    assert not any(tiepoint.align(sections[1:3]).transforms[:, 0, 0] > 0)
    found = tiepoint.align(sections, "rigid")
    for H, placed in zip(maps, found.transforms, strict=True):
        assert np.allclose(placed[:2, :2] @ placed[:2, :2].T, np.eye(2), atol=1e-6)
        points = corners((400, 400)) + 50
        assert (
            np.abs(transform(maps[0] @ np.linalg.inv(H), points) - transform(placed, points)).max()
            < 0.15
        )


def test_a_section_that_lies_face_down():
    maps = [about_centre(SCENE, degrees) for degrees in (0, 30, -20)]
    maps[1] = maps[1] @ affine(np.diag([-1, 1]), np.array([730, 5]))
    found, points = tiepoint.align([warped(grey("left"), H) for H in maps], "rigid"), STAGE + 100
    for H, placed in zip(maps, found.transforms, strict=True):
        assert np.abs(transform(placed @ H, points) - points).max() < 0.15


def turning(degrees, focal=300):
    """Pictures from a camera that turns inside a cylinder, and their maps from pixels to rays."""
    wall = np.hstack([cv2.resize(picture(name), (470, 400)) for name in ("left", "astronaut")])
    wall = np.hstack([wall, wall[::-1]])
    K = affine(focal * np.eye(2), np.array([199.5, 149.5]))
    pixels = np.dstack([*np.mgrid[:300, :400][::-1], np.ones((300, 400))])
    images, maps = [], []
    for k, angle in enumerate(degrees):
        maps.append(
            cv2.Rodrigues(np.radians([0, angle, 0]))[0]
            @ cv2.Rodrigues(np.array([0.02, 0, 0.03]) * (-1) ** k)[0]
            @ np.linalg.inv(K)
        )
        x, y, z = (pixels @ maps[-1].T).transpose(2, 0, 1)
        at = np.arctan2(x, z) / (2 * np.pi) % 1 * 1880, 200 + 300 * y / np.hypot(x, z)
        images.append(cv2.remap(wall, *np.float32(at), cv2.INTER_CUBIC, borderMode=cv2.BORDER_WRAP))
    return images, maps, wall


@pytest.mark.parametrize(
    ("degrees", "cylinder"), [((0, 18, -17), False), (range(0, 360, 40), True)]
)
def test_a_panorama(tmp_path, degrees, cylinder):
    images, maps, _ = turning(degrees)
    found = tiepoint.align(images, "rotation", out=tmp_path / "out.png")
    assert (set(found.states), found.canvas.radius is not None) == ({"aligned"}, cylinder)
    out = np.asarray(PIL.Image.open(tmp_path / "out.png"))
    points = np.array([[30.0, 60], [45, 240], [60, 150]])
    there = transform(np.linalg.solve(maps[-1], maps[0]), points)
    assert np.abs(found.to_output(0, points) - found.to_output(len(maps) - 1, there)).max() < 0.3
    if cylinder:
        assert out.shape[1] == pytest.approx(2 * np.pi * 300, rel=0.005)
    inner = np.random.default_rng(0).integers(20, 280, (300, 2))
    x, y = np.rint(found.to_output(1, inner)).astype(int).T
    assert (
        np.corrcoef(out[y, x % out.shape[1]].ravel(), images[1][inner[:, 1], inner[:, 0]].ravel())[
            0, 1
        ]
        > 0.95
    )


@pytest.mark.parametrize(("degrees", "share"), [(66, 0.02), (80, None), (120, None)])
def test_photos_that_look_past_each_others_horizon(degrees, share):
    _, (first, second), _ = turning([0, degrees], focal=290)
    box = overlap_box((400, 300), (400, 300), np.linalg.solve(second, first))
    assert box is None if share is None else share < np.ptp(box[:, 0]) / 400 < 0.1


def test_a_kill_leaves_nothing_under_the_name(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", drifting(5)[0])
    code = (
        "import os, tiepoint; tiepoint.align('a.tif', out='out.ome.tif',"
        "progress=lambda stage, _: stage == 'Writing' and os._exit(9))"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 9
    assert not (tmp_path / "out.ome.tif").exists()
