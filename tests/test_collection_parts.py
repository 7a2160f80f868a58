"""Pair lists, the view graph and shared keypoints, without any images."""

import unicodedata

import numpy as np
import pytest

from tiepoint import InputError
from tiepoint.collection.keypoints import cluster, share_keypoints
from tiepoint.collection.pairs import choose_pairs, components, read_pair_list
from tiepoint.collection.poses import Pose, read_intrinsics, read_poses, shares_within
from tiepoint.core.transforms import turn

NAMES = ["a b.jpg", "c,d.jpg", "sub/é.jpg", "#1.jpg"]


@pytest.mark.parametrize(
    "text",
    [
        "a b.jpg sub/é.jpg\n#1.jpg c,d.jpg",
        '\ufeff# pairs\r\n\r\n"a b.jpg","sub/é.jpg"\r\n"c,d.jpg",#1.jpg,\r\n,,',
        unicodedata.normalize("NFD", "sub\\é.jpg\t./a b.jpg \nc,d.jpg;#1.jpg\na b.jpg sub/é.jpg"),
    ],
)
def test_pair_lists_as_people_write_them(tmp_path, text):
    (tmp_path / "pairs.txt").write_bytes(text.encode())
    assert read_pair_list(tmp_path / "pairs.txt", NAMES).tolist() == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [(b"a c\n\na d", "line 3"), (b"a b c", "two ways"), (b"", "no pairs"), (b"\xe9", "UTF-8")],
)
def test_bad_pair_lists_are_named(tmp_path, text, cause):
    (tmp_path / "pairs.txt").write_bytes(text)
    with pytest.raises(InputError, match=cause):
        read_pair_list(tmp_path / "pairs.txt", ["a", "c", "a b", "b c"])


def test_sequential_pairs_count_naturally():
    assert choose_pairs("sequential", 1, ["f1", "f10", "f2"], []).tolist() == [[0, 2], [1, 2]]


@pytest.mark.parametrize("seed", range(5))
def test_components_equal_the_transitive_closure(seed):
    pairs = np.random.default_rng(seed).integers(30, size=(22, 2))
    reach = np.eye(30, dtype=bool)
    reach[pairs[:, 0], pairs[:, 1]] = reach[pairs[:, 1], pairs[:, 0]] = True
    assert np.array_equal(components(30, pairs), np.linalg.matrix_power(reach, 30).argmax(1))


@pytest.mark.parametrize("seed", range(3))
def test_clusters_are_tight_and_apart(seed):
    points = np.random.default_rng(seed).uniform(0, 60, (500, 2))
    centres, labels = cluster(points, 3.0)
    assert np.linalg.norm(points - centres[labels], axis=1).max() < 3
    assert np.sort(np.linalg.norm(centres[:, None] - centres, axis=2), axis=1)[:, 1].min() >= 3


def test_keypoints_of_a_track_become_one_scene_point(tmp_path):
    rng = np.random.default_rng(0)
    maps = [turn(i) * (1 + i / 10) for i in range(5)]
    ground = np.mgrid[:300:30, :300:30].reshape(2, -1).T
    pairs = np.column_stack(np.triu_indices(5, 1))

    def table(pair):
        first, second = (maps[i] for i in pairs[pair])
        near = ground + rng.uniform(-0.5, 0.5, ground.shape)
        rest = np.tile([*(second @ np.linalg.inv(first)).flat, 0.1, 0.9], (100, 1))
        return np.hstack([near @ first.T, near @ second.T, rest])

    with share_keypoints([(400, 400)] * 5, pairs, table, tmp_path) as shared:
        assert [len(shared.of(i)) for i in range(5)] == [100] * 5
        for pair, ends in enumerate(pairs):
            matches, _ = shared.matches(pair)
            a, b = (
                shared.of(i)[matches[:, k]] @ np.linalg.inv(maps[i]).T for k, i in enumerate(ends)
            )
            assert len(matches) == 100
            assert np.abs(a - b).max() < 0.01


def test_poses_are_scored_as_worked_by_hand(tmp_path):
    (tmp_path / "truth.txt").write_text("".join(f"{name} 1 0 0 0 0 0 0\n" for name in "abcd"))
    R = np.eye(3)
    R[:2, :2] = turn(np.radians(4))
    poses = [Pose("a", "", np.eye(3), np.array([0.2, 0, 0])), Pose("b", "", R, np.zeros(3))]
    poses += [Pose("c", "", np.eye(3), np.array([0, 0.6, 0.6])), Pose("d", "not placed")]
    assert shares_within(poses, read_poses(tmp_path / "truth.txt", "abcd")) == [0.25, 0.5, 0.75]
    (tmp_path / "ours.txt").write_text(poses[1].line())
    assert np.allclose(read_poses(tmp_path / "ours.txt", "b")["b"].R, R)


def test_intrinsics_as_the_benchmarks_list_them(tmp_path):
    pytest.importorskip("pycolmap")
    (tmp_path / "k.txt").write_text(
        "query/day/a b.jpg SIMPLE_RADIAL 1600 1200 1469.2 800 600 -0.03\n"
    )
    assert read_intrinsics(tmp_path / "k.txt", ["a b.jpg"])["a b.jpg"].focal_length == 1469.2
    with pytest.raises(InputError, match="no line for 'c"):
        read_intrinsics(tmp_path / "k.txt", ["c.jpg"])
