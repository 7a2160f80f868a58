import numpy as np
import pytest

from tiepoint import Camera, InputError
from tiepoint.core.image import Image
from tiepoint.io.cameras import read_camera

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
        ({"K": K, "k1": 0.1}, "unknown camera key"),
        (Camera(500, 510, 320, 240, size=(1280, 960)), "1280×960"),
    ],
)
def test_faults_are_named(source, cause):
    with pytest.raises(InputError, match=cause):
        read_camera(source, IMAGE)
