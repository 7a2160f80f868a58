"""Pair lists, the view graph and spacing keypoints, without any images."""

import unicodedata

import numpy as np
import pytest

from tiepoint import InputError
from tiepoint.collection.mirrors import odd_ones_out
from tiepoint.collection.pairs import choose_pairs, components, read_pair_list, video_pairs
from tiepoint.collection.poses import Pose, read_intrinsics, read_poses, shares_within
from tiepoint.collection.retrieval import Signatures, similarities
from tiepoint.collection.tracks import _apart, nearest
from tiepoint.core.transforms import turn

NAMES = ["a b.jpg", "c,d.jpg", "sub/é.jpg", "#1.jpg"]


@pytest.mark.parametrize(
    "text",
    [
        "a b.jpg sub/é.jpg\n#1.jpg c,d.jpg",
        "a%20b.jpg sub/é.jpg\n#1.jpg c,d.jpg",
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
    assert choose_pairs("sequential", 1, ["f1", "f10", "f2"], [], None).tolist() == [[0, 2], [1, 2]]


@pytest.mark.parametrize("seed", range(5))
def test_components_equal_the_transitive_closure(seed):
    pairs = np.random.default_rng(seed).integers(30, size=(22, 2))
    reach = np.eye(30, dtype=bool)
    reach[pairs[:, 0], pairs[:, 1]] = reach[pairs[:, 1], pairs[:, 0]] = True
    assert np.array_equal(components(30, pairs), np.linalg.matrix_power(reach, 30).argmax(1))


def test_the_heavier_links_decide_which_images_are_mirrored():
    chain = [(9, 0, 1, False), (9, 1, 2, False), (9, 3, 4, False), (5, 2, 3, False)]
    assert odd_ones_out(6, [*chain, (4, 0, 4, True)]) == []
    assert odd_ones_out(6, [*chain, (6, 0, 4, True)]) == [3, 4]
    assert odd_ones_out(5, [(1, 1, 0, True), (1, 2, 3, True), (1, 2, 4, True)]) == [1, 2]


@pytest.mark.parametrize("seed", range(3))
def test_nearest_and_spaced_points_equal_the_obvious_loops(seed):
    points, others = np.split(np.random.default_rng(seed).uniform(0, 60, (400, 2)), [300])
    gaps = np.linalg.norm(points[:, None] - others, axis=2)
    index, distances = nearest(points, others, 4.0)
    assert np.allclose(distances, gaps.min(1).clip(max=4))
    assert np.array_equal(index[distances < 4], gaps.argmin(1)[distances < 4])
    kept = list(others)
    for point in points:
        if np.linalg.norm(kept - point, axis=1).min() >= 3:
            kept.append(point)
    assert np.array_equal(points[_apart(points, others, 3.0)], kept[100:])


def test_a_video_that_comes_back_closes_its_loop(tmp_path):
    rows = np.random.default_rng(0).integers(-50, 50, (150, 64), np.int8)
    rows[140] = rows[2]
    signatures = Signatures(rows, tmp_path)
    assert np.allclose(*(list(similarities(each, each)) for each in (signatures, rows)))
    pairs = video_pairs(20, signatures).tolist()
    assert [2, 140] in pairs
    assert all([i, i + 2] in pairs for i in range(148))
    assert len(pairs) <= 5 * 150


def test_poses_are_scored_as_worked_by_hand(tmp_path):
    pytest.importorskip("pycolmap")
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
