import json
import subprocess
import sys
from pathlib import Path

import PIL.Image
import pytest
from scenes import DATA, LEFT, RIGHT

import tiepoint

CAMERAS = ["--camera0=994.978,994.978,311.193,254.877", "--camera1=994.978,994.978,342.279,254.877"]


def test_a_whole_process_matches_without_pytorch():
    code = "import sys; sys.modules['torch'] = None; from tiepoint.cli.app import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "match", LEFT, RIGHT], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("Match: ")


def test_the_command_gives_what_the_call_gives(run, stereo):
    status, out, _ = run("match", LEFT, RIGHT, *CAMERAS, "--json", "--out=a.npz", "--plot=a.png")
    assert status == 0
    assert json.loads(out) == json.loads(stereo.to_json())
    assert tiepoint.load("a.npz").to_json() == stereo.to_json()
    with PIL.Image.open("a.png") as plot:
        assert plot.width > 2 * plot.height


def test_no_match_is_status_1(run):
    status, out, _ = run("match", LEFT, DATA / "page.png", "--preset=fast", "--plot=a.jpg")
    assert (status, out[:9]) == (1, "No match:")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.jpg"], "no such file"),
        (["."], "directory"),
        (["empty.jpg"], "empty"),
        (["text.jpg"], "not an image"),
        (["cut.jpg"], "truncated"),
        (["cut.tif"], "truncated"),
        ([RIGHT, "--mask0", DATA / "page.png"], "the mask is 384×191"),
        ([RIGHT, "--camera0", "text.jpg"], "camera0"),
        ([RIGHT, "--camera1", "1,2"], "camera1"),
        ([RIGHT, "--model", "essential"], "no focal length"),
        ([RIGHT, "--method", "surf"], "unknown method"),
        ([RIGHT, "--out", "a.txt"], ".npz or .csv"),
        ([RIGHT, "--out", "absent/a.npz"], "no folder"),
        (["cut.jpg", "--plot", "cut.jpg"], "one of the inputs"),
    ],
)
def test_bad_input_is_one_line_and_status_2(run, arguments, cause):
    Path("empty.jpg").touch()
    Path("text.jpg").write_text("hello")
    Path("cut.jpg").write_bytes(LEFT.read_bytes()[:9000])
    Path("cut.tif").write_bytes(b"II*\0\x08\0\0\0\x09")
    status, out, err = run("match", LEFT, *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_methods_are_listed(run):
    status, out, _ = run("methods")
    assert status == 0
    assert {"net", "sift", "rootsift", "orb"} <= set(out.split())
