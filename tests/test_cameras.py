import json

import numpy as np
import PIL.Image
import pytest

from tiepoint import Camera, InputError
from tiepoint.core.image import Image
from tiepoint.io.calibrations import to_colmap
from tiepoint.io.cameras import read_camera
from tiepoint.io.images import read_image

IMAGE = Image(np.zeros((480, 640), np.uint8))
K = [[500, 0, 320], [0, 510, 240], [0, 0, 1]]
ROS = """image_width: 640
image_height: 480
camera_matrix:
  rows: 3
  cols: 3
  data: [500, 0, 320, 0, 510, 240, 0, 0, 1]
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: [0.1, 0, 0, 0, 0]
"""
FILES = [
    ("k.txt", "500 0 320\n0 510 240\n0 0 1\n", ()),
    ("k.txt", str(np.array(K, float)), ()),
    ("k.csv", "# fx, fy, cx, cy, k1\n500, 510, 320, 240, 0.1\n\n", (0.1,)),
    ("k.csv", "cx,cy,fx,fy\n320,240,500,510\n", ()),
    ("cameras.txt", "# Camera list\n1 PINHOLE 640 480 500 510 320.5 240.5\n", ()),
    ("k.json", f'{{"K": {K},\n"distortion": [0.1, 0.2]}}', (0.1, 0.2)),
    ("k.json", '{"fx": 500, "fy": 510, "cx": 320, "cy": 240, "name": "é"}', ()),
    ("k.yaml", ROS, (0.1, 0, 0, 0, 0)),
]


@pytest.mark.parametrize(("name", "text", "distortion"), FILES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_files(tmp_path, name, text, distortion, encoding, newline):
    (tmp_path / name).write_text(text, encoding, newline=newline)
    camera = read_camera(tmp_path / name, IMAGE)
    assert (camera.K.tolist(), camera.distortion) == (K, distortion)


@pytest.mark.parametrize("source", [K, np.array(K), "500,510,320,240", "500 510 320 240"])
def test_values(source):
    assert read_camera(source, IMAGE) == Camera(500, 510, 320, 240)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("500,510,320", "3 numbers"),
        ("500,5 510,5 320 240", "decimal commas"),
        ("-500,510,320,240", "positive"),
        ("0.8,1.1,0.5,0.5", "in pixels"),
        ("500,510,320,240,1,2,3", "coefficients"),
        ("exif", "no focal length"),
        ("absent.json", "No such file"),
        (np.array(K).T, "must be"),
        (np.eye(4), "3×3"),
        (np.array(K) * np.nan, "finite"),
        ({"K": K, "kappa": 0.1}, "unknown camera key"),
        ("500,510,320,240,(0.1)", "brackets"),
        (",510,320,240,0.1", "empty cell"),
        ("35,35,320,240", "millimetres"),
        ("500,500,0,0", "top-left"),
        ("500,320,240,-0.1", "f,cx,cy,k"),
        ("500,320,240,-0.1,0.02", "f,cx,cy,k"),
        ("500,320,501,240", "fx,cx,fy,cy"),
        ("320,240,500,500", "cx,cy,fx,fy"),
        ("3000,3000,2016,1512", "4032×3024.*resized"),
        ("500,500,240,320", "turned"),
        ("500,500,320,240,-300", "cannot be undone"),
        (Camera(500, 510, 320, 240, size=(1280, 960)), "1280×960"),
    ],
)
def test_faults_are_named(source, cause):
    with pytest.raises(InputError, match=cause):
        read_camera(source, IMAGE)


@pytest.mark.parametrize(
    "camera",
    [
        Camera(500, 500, 20, 440),  # crops
        Camera(500, 500, 640, 480),
        Camera(4000, 4000, -900, 1500),
        Camera(3000, 3000, 2016, 1512, size=(640, 480)),
        Camera(450, 450, 320, 470),  # a shift lens
        Camera(90, 90, 320, 240),  # 148° wide
        Camera(130, 130, 320, 240, (0.02, 0, 0, 0), "fisheye"),
        Camera(200_000, 200_000, 320, 240),
        Camera(320, 240, 320, 240),  # pixels that are not square
    ],
)
def test_unusual_cameras_are_kept(camera):
    assert read_camera(camera, IMAGE) == camera


FOUR = {"fx": 500, "fy": 510, "cx": 320, "cy": 240}
LENS = (0.1, -0.2, 0.01, 0.02, 0.3)
FISH = (0.1, -0.02, 0.01, 0.002)
SIZE = (640, 480)


def from_json(tmp_path, content):
    (tmp_path / "k.json").write_text(json.dumps(content))
    return read_camera(tmp_path / "k.json", IMAGE)


@pytest.mark.parametrize(
    ("content", "lens"),
    [
        (FOUR | {"coeffs": LENS, "model": "distortion.brown_conrady"}, (LENS,)),
        (FOUR | {"coeffs": [0] * 5, "model": "distortion.inverse_brown_conrady"}, ((0,) * 5,)),
        (
            FOUR | {"radial_distortion": [0.1, -0.2, 0.3], "tangential_distortion": LENS[2:4]},
            (LENS,),
        ),
        (FOUR | {"camera_model": "OPENCV_FISHEYE", "D": FISH}, (FISH, "fisheye")),
        (FOUR | {"is_fisheye": True, "k1": 0.1, "k2": -0.02}, ((0.1, -0.02, 0, 0), "fisheye")),
        (FOUR | {"fisheye_model": 0, "skew": 0, "dist": [LENS], "distance": 3}, (LENS,)),
        (FOUR | {"image_size": SIZE, "board": {"width": 9}}, ((), "", SIZE)),
        ({"intrinsics": FOUR, "distortion": {"k1": 0.1}}, ((0.1, 0, 0, 0, 0),)),
        ({"intrinsic_matrix": np.transpose(K).ravel().tolist()}, ()),
        (
            {"fl_x": 500, "fl_y": 510, "cx": 320.5, "cy": 240.5, "w": 640, "h": 480}
            | {"camera_model": "OPENCV", "k1": 0.1, "frames": [{"file_path": "a.jpg"}]},
            ((0.1, 0, 0, 0, 0), "", SIZE),
        ),
        (
            {"model": "PINHOLE", "width": 640, "height": 480, "params": [500, 510, 320.5, 240.5]},
            ((), "", SIZE),
        ),
    ],
)
def test_other_tools_keys(tmp_path, content, lens):
    assert from_json(tmp_path, content) == Camera(500, 510, 320, 240, *lens)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"w": 1280, "h": 960}, "1280×960"),
        ({"resolution": [1280, 960]}, "1280×960"),
        ({"w": 1280}, "height"),
        ({"xi": 0.9}, "xi"),
        ({"lens": {"distortion_poly": [1, 2]}}, "distortion_poly"),
        ({"camera_model": "omni"}, "omni"),
        ({"model": "distortion.inverse_brown_conrady", "coeffs": LENS}, "inverse_brown"),
        ({"k1": 0.1, "k4": 0.1}, "k4"),
        ({"k1": 0.1, "distortion": [0.2]}, "twice"),
        ({"right": {"fx": 400}}, "differ"),
    ],
)
def test_no_key_of_the_lens_is_dropped(tmp_path, extra, cause):
    with pytest.raises(InputError, match=cause):
        from_json(tmp_path, FOUR | extra)


@pytest.mark.parametrize(
    "text",
    [
        "%YAML:1.0\n---\nfisheye_model: 1\nimage_width: 640\nimage_height: 480\n"
        "camera_matrix: !!opencv-matrix\n   rows: 3\n   cols: 3\n   dt: d\n"
        f"   data: {np.ravel(K).tolist()}\ndistortion_coefficients: {list(FISH)}\n",
        "cam0:\n  camera_model: pinhole\n  intrinsics: [500, 510, 320, 240]\n"
        f"  distortion_model: equidistant\n  distortion_coeffs: {list(FISH)}\n"
        "  resolution: [640, 480]\n  rostopic: /cam0/image_raw\n",
    ],
    ids=["opencv", "kalibr"],
)
def test_fisheye_calibrations(tmp_path, text):
    (tmp_path / "k.yml").write_text(text)
    assert read_camera(tmp_path / "k.yml", IMAGE) == Camera(
        500, 510, 320, 240, FISH, "fisheye", SIZE
    )


def test_every_lens_of_colmap_projects_as_in_colmap(tmp_path):
    pycolmap = pytest.importorskip("pycolmap")
    rng = np.random.default_rng(0)
    rays = np.column_stack([rng.uniform(-0.9, 0.9, (50, 2)), np.ones(50)])
    for name, number in pycolmap.CameraModelId.__members__.items():
        if name in ("INVALID", "EQUIRECTANGULAR"):
            continue
        theirs = pycolmap.Camera.create_from_model_id(1, number, 500.0, *SIZE)
        extra = theirs.extra_params_idxs()
        theirs.params[extra] += rng.uniform(0.002, 0.02, len(extra)) + 0.6 * (name in "FOV EUCM")
        line = f"1 {name} 640 480 {' '.join(map(str, theirs.params))}"
        (tmp_path / "cameras.txt").write_text(line)
        ours = read_camera(tmp_path / "cameras.txt", IMAGE)
        ideal, seen = (rays @ ours.K.T)[:, :2], theirs.img_from_cam(rays) - 0.5
        assert np.abs(ours.distort(ideal) - seen).max() < 1e-3, name
        assert np.abs(ours.undistort(seen) - ideal).max() < 1e-2, name
        model, params = to_colmap(ours)
        back = pycolmap.Camera(model=model, width=640, height=480, params=params)
        assert np.allclose(back.img_from_cam(rays), seen + 0.5), name


def tagged(path, size_tags, per_mm):
    """A 600×400 photo through a 24 mm lens."""
    exif = PIL.Image.Exif()
    exif.update(size_tags)
    exif.get_ifd(0x8769).update(
        {0x920A: 24.0, 0xA20E: per_mm * 10.0, 0xA210: 3, 0xA002: 600, 0xA003: 400}
    )
    PIL.Image.new("L", (600, 400)).save(path, exif=exif)
    return read_image(path)


def test_exif_of_a_shrunk_photo(tmp_path):
    # The sensor is 36 mm and 6,000 pixels wide, and one of the tags still says so.
    camera = read_camera("exif", tagged(tmp_path / "a.jpg", {256: 6000, 257: 4000}, 6000 / 36))
    assert (camera.fx, camera.guessed) == (pytest.approx(400), True)
    assert not read_camera(K, IMAGE).guessed
    with pytest.raises(InputError, match="resized"):
        read_camera("exif", tagged(tmp_path / "b.jpg", {}, 4000 / 6.2))
