import numpy as np
import pytest

import tiepoint
from tiepoint.core.atomic import atomic_path


def test_results_survive_a_round_trip(stereo, tmp_path):
    for result in (stereo, tiepoint.match(np.zeros((9, 9)), np.zeros((9, 9)))):
        result.save(tmp_path / "pair.npz")
        assert tiepoint.load(tmp_path / "pair.npz").to_json() == result.to_json()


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
