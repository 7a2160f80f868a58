import json
from dataclasses import asdict, is_dataclass

import numpy as np
import pytest
from scenes import DATA

import tiepoint
from tiepoint.core.atomic import atomic_path


def test_results_survive_a_round_trip(stereo, tmp_path):
    for result in (stereo, tiepoint.match(np.zeros((9, 9)), np.zeros((9, 9)))):
        result.save(tmp_path / "pair.npz")
        assert tiepoint.load(tmp_path / "pair.npz").to_json() == result.to_json()


def assert_holds(found, stored):
    """Whether `found` has every value of `stored`; it may have more."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds((asdict(found) if is_dataclass(found) else found)[key], value)
    else:
        np.testing.assert_equal(found, stored)


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
@pytest.mark.parametrize("kind", ["result", "refusal", "transform"])
def test_files_of_earlier_versions_open_whole(kind, version, tmp_path):
    load = tiepoint.Registration.load if kind == "transform" else tiepoint.load
    with np.load(path := DATA / f"{kind}_{version}.npz") as file:
        stored = {key: file[key] for key in file.files[3:]} | json.loads(str(file["metadata"]))
    load(path).save(tmp_path / "again.npz")
    for found in (load(path), load(tmp_path / "again.npz")):
        assert found.ok == (kind != "refusal")
        for key, value in stored.items():
            part, _, rest = key.partition("_")
            nested = part in ("candidates", "depth", "warp") and rest
            assert_holds(
                getattr(getattr(found, part), rest) if nested else getattr(found, key), value
            )


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_an_earlier_transform_means_what_it_did(version):
    found = tiepoint.Registration.load(DATA / f"transform_{version}.npz")
    assert found.warp(np.array([[100.0, 80]]))[0] == pytest.approx([93.047479, 82.963801])
    assert (found.rmse_px, found.rmse_map) == pytest.approx((0.0492127, 0.492127), rel=1e-5)


def test_csv_has_a_row_for_each_tie_point(stereo, tmp_path):
    stereo.save(tmp_path / "pair.csv")
    table = np.genfromtxt(tmp_path / "pair.csv", delimiter=",", names=True)
    assert table.dtype.names == ("x0", "y0", "x1", "y1", "score")
    assert np.allclose(np.c_[table["x1"], table["y1"]], stereo.points1, atol=1e-4)


def test_newer_and_damaged_files_are_named(stereo, tmp_path):
    path = tmp_path / "pair.npz"
    np.savez(path, format_version=99)
    with pytest.raises(tiepoint.InputError, match="format version 99"):
        tiepoint.load(path)
    stereo.save(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(tiepoint.InputError, match="damaged"):
        tiepoint.load(path)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    def write():
        with atomic_path(tmp_path / "kept.csv") as partial:
            partial.write_text("half")
            raise OSError("disk full")

    (tmp_path / "kept.csv").write_text("old")
    with pytest.raises(tiepoint.InputError, match="disk full"):
        write()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
