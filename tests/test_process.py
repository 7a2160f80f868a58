"""What a call leaves behind in the caller's process and on the disk."""

import os
import shutil
import subprocess
import sys

import cv2
import numpy as np
import threadpoolctl
from scenes import ROOT, grey

import tiepoint
from tiepoint.core import threads
from tiepoint.pipeline.prepare import MAX_KEPT_VIEWS


def test_blas_keeps_its_threads():
    def counts():
        return [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]

    before = cv2.getNumThreads()
    cv2.setNumThreads(4)
    try:
        with threadpoolctl.threadpool_limits(2, "blas"):
            expected = counts()
            assert not tiepoint.match(grey("left"), grey("hubble"))
            threads.parallel_map(lambda _: threads.split_products(str, 9999, 9999), range(40))
            assert counts() == expected
    finally:
        cv2.setNumThreads(before)


def test_an_extracted_image_does_not_grow_with_each_function():
    image = tiepoint.extract(grey("camera")[:96, :96])
    for _ in range(MAX_KEPT_VIEWS + 3):
        tiepoint.match(image, image, preset="fast", method=lambda *_: np.zeros((2, 0, 2)))
    assert 0 < len(image._views) <= MAX_KEPT_VIEWS


def test_kernels_are_kept_where_neither_the_install_nor_a_home_can_be_written(tmp_path):
    core = tmp_path / "site" / "tiepoint" / "core"
    shutil.copytree(
        ROOT / "src" / "tiepoint" / "core", core, ignore=shutil.ignore_patterns("__pycache__")
    )
    (core.parent / "__init__.py").touch()
    (core / "__pycache__").touch()  # a file in a folder's place stops root as well
    (tmp_path / "home").touch()
    (tmp_path / "tmp").mkdir()
    places = {"HOME": "home", "XDG_CACHE_HOME": "home", "TMPDIR": "tmp", "PYTHONPATH": "site"}
    environment = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA")}
    environment |= {name: str(tmp_path / place) for name, place in places.items()}
    code = (
        "import numba, numpy; from tiepoint.core.compiled import dot; x = numpy.ones(3, 'f');"
        "print(dot(x, x), len(dot.stats.cache_hits), repr(numba.config.CACHE_DIR))"
    )
    outputs = [subprocess.check_output([sys.executable, "-c", code], env=environment) for _ in "12"]
    assert [output.split() for output in outputs] == [[b"3.0", n, b"''"] for n in (b"0", b"1")]
