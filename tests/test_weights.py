"""Folders of weights, their manifests, and the verdict that comes with them."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scenes import LEFT, RIGHT, STEREO

import tiepoint
from tiepoint.core import weights as bundles
from tiepoint.core.digests import file_digest
from tiepoint.core.weights import SHIPPED_WEIGHTS, VERDICT_FILE, Weights, write_manifest
from tiepoint.geometry.verdict import judge
from tiepoint.pipeline.plan import plan_search


@pytest.fixture
def folder(tmp_path):
    shutil.copy(SHIPPED_WEIGHTS / "network.onnx", tmp_path)
    return tmp_path


def test_the_manifest_lists_what_ships():
    files = [*SHIPPED_WEIGHTS.glob("*.onnx"), SHIPPED_WEIGHTS / VERDICT_FILE]
    assert Weights().manifest == {path.name: file_digest(path) for path in files}
    assert sum(path.stat().st_size for path in SHIPPED_WEIGHTS.iterdir()) < 30e6


def test_a_folder_without_a_manifest_borrows_what_it_lacks(folder, stereo):
    assert np.array_equal(tiepoint.match(LEFT, RIGHT, weights=folder, **STEREO).F, stereo.F)


def test_a_folders_own_verdict_decides_and_changes_the_digest(folder):
    before = plan_search(weights=folder).digest()
    verdict = json.loads((SHIPPED_WEIGHTS / VERDICT_FILE).read_bytes())
    verdict["right"][1][-1] -= 100
    (folder / VERDICT_FILE).write_text(json.dumps(verdict))
    write_manifest(folder)
    assert not tiepoint.match(LEFT, RIGHT, weights=folder, preset="fast")
    assert plan_search(weights=folder).digest() != before


def test_a_changed_file_and_a_newer_manifest_are_refused(folder):
    write_manifest(folder)
    shutil.copy(SHIPPED_WEIGHTS / "filter.onnx", folder / "network.onnx")
    with pytest.raises(tiepoint.InputError, match="damaged"):
        tiepoint.match(LEFT, RIGHT, weights=folder)
    (folder / "manifest.json").write_text('{"format_version": 99, "files": {}}')
    with pytest.raises(tiepoint.InputError, match="upgrade"):
        tiepoint.match(LEFT, RIGHT, weights=folder)


def test_on_a_gpu_the_network_in_floats_finds_the_same_pose(monkeypatch, stereo):
    """With a stand-in for the GPU, which runs the graph on the CPU."""
    opened, session = set(), bundles.session

    def on_cpu(path, device="cpu"):
        opened.add((path.name, device))
        return session(path)

    monkeypatch.setattr(bundles, "session", on_cpu)
    for module in ("core.weights", "matchers.registry"):
        monkeypatch.setattr(f"tiepoint.{module}.has_cuda", lambda: True)
    result = tiepoint.match(LEFT, RIGHT, device="cuda:1", **STEREO)
    assert ("network-float.onnx", "cuda:1") in opened
    assert result.t @ stereo.t > 0.9998


@pytest.fixture(scope="module")
def evidence():
    images = [tiepoint.extract(path) for path in (LEFT, RIGHT)]
    return plan_search().search(*images, "essential", *STEREO.values()).verdict.evidence


@pytest.mark.parametrize(
    "doubt",
    [
        {"lead": 0, "margin": 0, "contested": 1, "contrast": 0, "share": 0.3, "cell_share": 0.5},
        {"support": 1, "aligned_cells": 3, "occupied_cells": 4, "reliability": 0.1, "share": 0.2}
        | {"agreement": 0, "nearby": 0.1, "standard_error": 1, "cell_share": 0.2},
    ],
    ids=["an equal rival", "chance"],
)
def test_the_verdict_refuses(evidence, doubt):
    assert judge(evidence, Weights()).confidence > 0.98
    assert judge(replace(evidence, **doubt), Weights()).confidence < 0.5


@pytest.mark.parametrize("name", ["support", "share", "lead", "margin", "contrast", "spread"])
def test_less_evidence_never_raises_the_confidence(evidence, name):
    weak = replace(evidence, support=8, aligned_cells=9, occupied_cells=12, agreement=0.1, margin=2)
    found = [
        judge(replace(weak, **{name: share * getattr(weak, name)}), Weights()).confidence
        for share in np.linspace(0, 1, 9)
    ]
    assert found == sorted(found)
