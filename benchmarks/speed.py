"""Time and peak memory of every command and call: `speed.py PHOTO`.

The inputs are warps of the photo at three sizes. A command is a new process, with its imports; a
call is in a process that has made it before.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from timeit import repeat

import cv2
import numpy as np
from processes import run_command

import tiepoint
from tiepoint.matchers.methods import METHODS

SIZES = ((320, 240), (1024, 768), (6000, 4000))
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photo", type=Path)
parser.add_argument("--parts", nargs="+", default=["start", "match", "others", "stream"])
arguments = parser.parse_args()


def write_views(folder, size):
    """Three views of the photo, hung on a wave so that they have parallax."""
    photo, paths = cv2.resize(cv2.imread(arguments.photo), size, interpolation=cv2.INTER_AREA), []
    folder.mkdir()
    x, y = np.meshgrid(*(np.linspace(-1, 1, side, dtype=np.float32) for side in size))
    for k in range(3):
        u = 0.85 * x + k * (0.04 * y + 0.015 * np.sin(4 * x) * np.cos(3 * y))
        places = (u + 1) * (size[0] / 2), (0.85 * y - 0.04 * k * x + 1) * (size[1] / 2)
        paths.append(folder / f"{k}.jpg")
        cv2.imwrite(paths[-1], cv2.remap(photo, *places, cv2.INTER_CUBIC))
    return paths


def warm(call, count=3):
    return 1000 * min(repeat(call, number=1, repeat=count))


def cell(call, command=None):
    if command is None:
        return f"{warm(call):.0f} ms"
    seconds, peak, _ = run_command(*command)
    return f"{warm(call, 2):.0f} ms; {seconds:.1f} s, {peak:.0f} MB"


def matching(option, value):
    return lambda a, b, *_: cell(
        lambda: tiepoint.match(a, b, **{option: value}), ["match", a, b, f"--{option}={value}"]
    )


def others():
    """Each takes the three views and a folder to write in."""

    def fresh(out):
        return Path(tempfile.mkdtemp(dir=out))

    def apply(a, b, _, out):
        found = tiepoint.register(a, b, model="affine")
        found.save(saved := fresh(out) / "t.npz")
        return cell(
            lambda: found.apply(b, fresh(out) / "o.tif"),
            ["apply", saved, b, "-o", fresh(out) / "o.tif"],
        )

    def files(a, b, _, out):
        result = tiepoint.match(a, b, model="fundamental")
        return cell(
            lambda: (
                result.save(out / "r.npz"),
                tiepoint.load(out / "r.npz"),
                tiepoint.save_cloud(out / "r.ply", result, a),
            )
        )

    def submit(a, b, _, out):
        (folder := fresh(out) / "test_images" / "b").mkdir(parents=True)
        for path in (a, b):
            (folder / f"{path.stem}.png").symlink_to(path)
        (table := folder.parents[1] / "test.csv").write_text(
            "sample_id,batch_id,image_1_id,image_2_id\ns,b,0,1"
        )
        return cell(
            lambda: tiepoint.submit(table, out / "s.csv"), ["submit", table, "-o", out / "s.csv"]
        )

    return {
        "`extract`": lambda a, *_: cell(lambda: tiepoint.extract(a)),
        "`augment`": lambda a, b, *_: cell(lambda: tiepoint.augment(a, b, "turn:30")),
        "`save`, `load`, `save_cloud`": files,
        "`register`": lambda a, b, _, out: cell(
            lambda: tiepoint.register(a, b, fresh(out) / "o.tif"),
            ["register", a, b, "-o", fresh(out) / "o.tif"],
        ),
        "`apply`": apply,
        "`batch`, 3 images": lambda a, *rest: cell(
            lambda: tiepoint.batch(a.parent, fresh(rest[-1])),
            ["batch", a.parent, "-o", fresh(rest[-1])],
        ),
        "`eval`, 1 pair": lambda a, *_: cell(
            lambda: tiepoint.evaluate(a.parent, limit=1), ["eval", a.parent, "--limit=1"]
        ),
        "`submit`, 1 pair": submit,
    }


def start(scratch, a, b):
    seconds, peak, _ = run_command("match", a, b, NUMBA_CACHE_DIR=str(scratch / "compiled"))
    print(f"the first run, which compiles: {seconds:.1f} s, {peak:.0f} MB")
    for words in (
        ["-c", "import tiepoint"],
        ["-m", "tiepoint", "--help"],
        ["-m", "tiepoint", "methods"],
    ):
        run = partial(subprocess.run, [sys.executable, *words], capture_output=True, check=True)
        print(*words, f"{warm(run):.0f} ms")


def stream(scratch):
    """Arrays of 640×480, as from a camera; resident memory is read from /proc."""
    a, b, _ = (cv2.imread(path) for path in write_views(scratch / "stream", (640, 480)))
    for block in range(1, 6):
        begun = time.perf_counter()
        for k in range(200):
            assert tiepoint.match(a[k % 7 :], b[:, k % 11 :], preset="fast")
        rate = 200 / (time.perf_counter() - begun)
        resident = (
            int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6
        )
        print(f"fast, {200 * block} calls: {rate:.1f} pairs a second, {resident:.0f} MB")


with tempfile.TemporaryDirectory() as name:
    scratch, rows = Path(name), {}
    if "stream" in arguments.parts:
        stream(scratch)
    if "match" in arguments.parts:
        rows |= {
            f"`match`, preset `{p}`": matching("preset", p) for p in ("fast", "default", "best")
        }
        rows |= {
            f"`match`, `{m.name}`": matching("method", m.name)
            for m in METHODS.values()
            if m.listed and not m.checkpoints
        }
    if "others" in arguments.parts:
        rows |= others()
    views = [write_views(scratch / str(size[0]), size) for size in SIZES[: 3 if rows else 1]]
    if "start" in arguments.parts:
        start(scratch, *views[0][:2])
    for label, measure in rows.items():
        print(
            f"| {label} | {' | '.join(measure(*paths, scratch) for paths in views)} |", flush=True
        )
