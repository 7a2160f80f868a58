"""3×3 maps of the plane. Points are (x, y) rows, with pixel centres at whole numbers."""

import numpy as np

# To the coordinates of GDAL and COLMAP, which count from the first pixel's corner.
TO_CORNER = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])


def homogeneous(points: np.ndarray) -> np.ndarray:
    """(N, 2) to (N, 3)."""
    return np.column_stack([points, np.ones(len(points))])


def transform(H: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply `H` to (N, 2) points. Points sent to infinity come back as inf or NaN."""
    mapped = points @ H[:, :2].T + H[:, 2]
    with np.errstate(divide="ignore", invalid="ignore"):
        return mapped[:, :2] / mapped[:, 2:]


def affine(linear: np.ndarray, shift: np.ndarray | float = 0.0) -> np.ndarray:
    """The 3×3 matrix of x -> linear · x + shift."""
    matrix = np.eye(3)
    matrix[:2, :2], matrix[:2, 2] = linear, shift
    return matrix


def turn(radians: float) -> np.ndarray:
    """The 2×2 rotation from +x towards +y, which is clockwise on screen."""
    cos, sin = np.cos(radians), np.sin(radians)
    return np.array([[cos, -sin], [sin, cos]])


def similarities(scales: np.ndarray, radians: np.ndarray) -> np.ndarray:
    """(N, 2, 2) turns, each times its scale."""
    cos, sin = scales * np.cos(radians), scales * np.sin(radians)
    return np.stack([cos, -sin, sin, cos], axis=1).reshape(-1, 2, 2)


def determinants(maps: np.ndarray) -> np.ndarray:
    """Of (..., 2, 2) maps; many times quicker than LAPACK at this size."""
    return maps[..., 0, 0] * maps[..., 1, 1] - maps[..., 0, 1] * maps[..., 1, 0]


def inverses(maps: np.ndarray) -> np.ndarray:
    """Of (N, 2, 2) maps."""
    adjugate = maps[:, ::-1, ::-1].swapaxes(1, 2) * [[1, -1], [-1, 1]]
    return adjugate / determinants(maps)[:, None, None]


def scales(maps: np.ndarray) -> np.ndarray:
    """The mean magnification of (..., 2, 2) maps."""
    return np.sqrt(np.abs(determinants(maps)))


def angles(maps: np.ndarray) -> np.ndarray:
    """The turn nearest to each of (..., 2, 2) maps, in radians."""
    return np.arctan2(maps[..., 1, 0] - maps[..., 0, 1], maps[..., 0, 0] + maps[..., 1, 1])


def jacobians(H: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The (N, 2, 2) derivative of `H` at (N, 2) points."""
    depth = points @ H[2, :2] + H[2, 2]
    return (H[:2, :2] - transform(H, points)[:, :, None] * H[2, :2]) / depth[:, None, None]


def corners(size: tuple[int, int]) -> np.ndarray:
    """The outer corners (4, 2) of an image of (width, height), clockwise from the top left."""
    return np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * size - 0.5


def cross_matrix(v: np.ndarray) -> np.ndarray:
    """The matrix of u -> v × u."""
    return np.array([[0, -v[2], v[1]], [v[2], 0, -v[0]], [-v[1], v[0], 0]])
