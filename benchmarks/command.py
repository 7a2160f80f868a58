"""Time and memory of `tiepoint match`: first run, later runs, and small and large inputs."""

import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from processes import run_command

import tiepoint

PAIR = sorted((Path(__file__).parent.parent / "examples").glob("motorcycle_*.jpg"))

with tempfile.TemporaryDirectory() as folder:
    seconds, peak, said = run_command("match", *PAIR, NUMBA_CACHE_DIR=folder)
    print(f"first run: {seconds:.1f} s, {peak:.0f} MB, {said!r}")
    tiepoint.match(*PAIR)
    for size in ((320, 240), None, (8000, 6000)):
        pair = [Path(folder, path.name) for path in PAIR] if size else PAIR
        for source, target in zip(PAIR, pair, strict=True):
            if size:
                cv2.imwrite(
                    target, cv2.resize(cv2.imread(source), size, interpolation=cv2.INTER_AREA)
                )
        seconds, peak = np.median([run_command("match", *pair)[:2] for _ in range(3)], axis=0)
        start = time.perf_counter()
        tiepoint.match(*pair)
        call = time.perf_counter() - start
        print(f"{size or 'example'}: command {seconds:.2f} s, {peak:.0f} MB; call {call:.3f} s")
