"""Matches that another program found."""

import zipfile
import zlib
from itertools import chain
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
    lines = read_rows(path)
    if (first := next(lines, None)) is None:
        raise InputError(f"{path} is empty")
    names = [word.lower() for word in first[1]]
    if any(name[:1].isalpha() for name in names):
        if any(names.count(name) != 1 for name in COLUMNS[:4]):
            raise InputError(f"{first[0]}: the columns must be named x0, y0, x1, y1[, score]")
        order = [names.index(name) for name in COLUMNS if name in names]
    else:
        order, lines = list(range(len(numbers(*first, 4, 5)))), chain([first], lines)
    rows = []
    for where, words in lines:
        if len(words) != len(names):
            raise InputError(f"{where}: expected {len(names)} fields, but found {len(words)}")
        rows.append(numbers(where, [words[k] for k in order], len(order)))
        if len(rows) > MAX_MATCHES:
            raise InputError(f"{path} is over the limit of {MAX_MATCHES:,} matches")
    table = np.reshape(rows, (-1, len(order)))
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
