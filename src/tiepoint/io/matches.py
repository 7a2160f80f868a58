"""Matches that another program found."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from tiepoint.core.errors import InputError
from tiepoint.io.tables import numbers, read_rows

SUFFIXES = (".csv", ".npz", ".tsv", ".txt")
COLUMNS = ["x0", "y0", "x1", "y1", "score"]
MAX_MATCHES = 1_000_000


def read_matches(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """points0, points1 and scores, from arrays so named or from rows of x0 y0 x1 y1 [score]."""
    parts = _arrays(path) if path.suffix.lower() == ".npz" else _table(path)
    return checked_matches(parts, f"{path} must hold")


def _arrays(path: Path) -> list[np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
            return [
                stored[name]
                for name in ("points0", "points1", "scores")[: 2 + ("scores" in stored)]
            ]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is not a .npz file with the arrays points0 and points1"
        ) from error


def _table(path: Path) -> list[np.ndarray]:
    rows: list[np.ndarray] = []
    order: list[int] = []
    for where, words in read_rows(path):
        if not order:
            names = [word.lower() for word in words]
            headed = sorted(names) in (sorted(COLUMNS), sorted(COLUMNS[:4]))
            if not headed and names[0][:1].isalpha():
                raise InputError(f"{where}: the columns must be named x0, y0, x1, y1[, score]")
            order = (
                [names.index(name) for name in COLUMNS[: len(names)]]
                if headed
                else list(range(len(numbers(where, words, 4, 5))))
            )
            if headed:
                continue
        rows.append(numbers(where, words, len(order))[order])
        if len(rows) > MAX_MATCHES:
            raise InputError(f"{path} is over the limit of {MAX_MATCHES:,} matches")
    table = np.reshape(rows, (-1, len(order) or 4))
    return [table[:, :2], table[:, 2:4], *table.T[4:]]


def checked_matches(answer: Any, subject: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(points0, points1[, scores]) as three float arrays. `subject` begins the message if not."""
    expected = f"{subject} finite (points0, points1[, scores]), shaped (N, 2) and (N,)"
    try:
        points0, points1, *rest = (np.array(part, float) for part in answer)
        [scores] = rest or [np.ones(len(points0))]
    except (TypeError, ValueError) as error:
        raise InputError(expected) from error
    if points0.size == points1.size == 0:
        return np.zeros((0, 2)), np.zeros((0, 2)), np.zeros(0)
    shaped = scores.ndim == 1 and points0.shape == points1.shape == (len(scores), 2)
    if not (shaped and all(np.isfinite(part).all() for part in (points0, points1, scores))):
        raise InputError(expected)
    if len(scores) > MAX_MATCHES:
        raise InputError(f"{subject} at most {MAX_MATCHES:,} matches")
    return points0, points1, scores
