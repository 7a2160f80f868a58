"""Generated pictures that are alike without showing one scene: pages, grids, and overlays."""

from collections.abc import Callable

import cv2
import numpy as np

FONTS = (cv2.FONT_HERSHEY_SIMPLEX, cv2.FONT_HERSHEY_DUPLEX, cv2.FONT_HERSHEY_TRIPLEX)
LETTERS = list("eeeetttaaaoooiinnsshhrrdlcumwfgypb")


def _write(
    sheet: np.ndarray, text: str, x: float, y: float, font: int, size: float, ink: int
) -> None:
    cv2.putText(sheet, text, (int(x), int(y)), font, size, ink, 1 + int(size), cv2.LINE_AA)


def page_maker(rng: np.random.Generator) -> Callable[[], np.ndarray]:
    """A function that gives uint8 pages in one font, layout and vocabulary, each with new words."""
    font, size = int(rng.choice(FONTS)), rng.uniform(0.4, 0.9)
    height, width = rng.integers(600, 1200, 2)
    pitch, margin = round(size * rng.uniform(32, 55)), int(rng.integers(20, 80))
    letters = list("0123456789") if rng.random() < 0.2 else LETTERS
    count = int(np.exp(rng.uniform(2.5, 6)))
    words = ["".join(rng.choice(letters, rng.integers(2, 8))) for _ in range(count)]
    columns = int(rng.integers(3, 7)) if rng.random() < 0.25 else 1  # a table
    paper, ink = int(rng.integers(200, 256)), int(rng.integers(60))

    def page() -> np.ndarray:
        sheet = np.full((height, width), paper, np.uint8)
        step = (width - 2 * margin) / columns
        for y in range(margin + pitch, height - margin, pitch):
            for column in range(columns):
                text = " ".join(rng.choice(words, max(1, int(step / (110 * size)) - (columns > 1))))
                _write(sheet, text, margin + column * step + 4, y, font, size, ink)
                if columns > 1:
                    corner = int(margin + column * step), y - pitch + 6
                    cv2.rectangle(sheet, corner, (int(corner[0] + step), y + 6), ink)
        return sheet

    return page


def grid(photo: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A uint8 picture of a pattern that repeats exactly: squares, dots, or a part of `photo`. It
    fills the frame, or ends in front of a plain ground or of `photo`."""
    side, kind = int(rng.integers(30, 110)), rng.random()
    dark, light = int(rng.integers(80)), int(rng.integers(160, 256))
    motif: np.ndarray = np.full((side, side), light, np.uint8)
    if kind < 0.35:
        motif[: side // 2, : side // 2] = motif[side // 2 :, side // 2 :] = dark
    elif kind < 0.55:
        cv2.circle(motif, (side // 2, side // 2), int(side * rng.uniform(0.1, 0.35)), dark, -1, 16)
    else:
        y, x = (rng.integers(max(extent - 2 * side, 1)) for extent in photo.shape)
        motif = cv2.resize(photo[y : y + 2 * side, x : x + 2 * side], (side, side))
    height, width = rng.integers(480, 800, 2)
    tiles = np.tile(motif, (height // side + 1, width // side + 1))[:height, :width]
    if rng.random() < 0.3:
        return tiles
    ground = (
        cv2.resize(photo, (width, height)) if rng.random() < 0.4 else np.full_like(tiles, light)
    )
    top, left = rng.integers(40, 140, 2)
    rows, columns = (
        (n - 2 * m) // (side // 2) * (side // 2) for n, m in ((height, top), (width, left))
    )
    ground[top : top + rows, left : left + columns] = tiles[:rows, :columns]
    return ground


def overlay_maker(
    photo: np.ndarray, rng: np.random.Generator
) -> Callable[[np.ndarray], np.ndarray]:
    """A function that draws the same thing on any uint8 picture: a watermark, a plot's axes, a
    caption, or a logo cut from `photo`, which may be in a new place each time."""
    kind, font, size = rng.random(), int(rng.choice(FONTS)), rng.uniform(0.6, 2)
    text = "".join(rng.choice([*LETTERS, " ", " ", *"0123456789"], rng.integers(6, 22))).upper()
    width, height = int(rng.integers(520, 800)), int(rng.integers(400, 600))
    side, opacity, moves = int(rng.integers(60, 170)), rng.uniform(0.3, 1), rng.random() < 0.6
    place, gap = rng.random(2), int(rng.integers(70, 260))

    def draw(picture: np.ndarray) -> np.ndarray:
        picture = cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)
        if kind < 0.3:
            mark = picture.copy()
            for y in range(int(place[1] * gap) + 30, height, gap):
                _write(mark, f"{text}   " * 4, -y * place[0], y, font, size, 255)
            return cv2.addWeighted(mark, opacity, picture, 1 - opacity, 0)
        if kind < 0.55:
            edge = side // 2 + 20
            framed = np.pad(picture, edge, constant_values=255)
            cv2.rectangle(framed, (edge, edge), (edge + width, edge + height), 0)
            _write(framed, text, edge + 50, edge - 15, font, 0.7, 0)
            for k in range(0, min(width, height), gap // 2):
                _write(framed, f"{k} -", edge - 48, edge + k, font, 0.45, 0)
                _write(framed, f"| {k}", edge + k, edge + height + 16, font, 0.45, 0)
            return framed
        x, y = ((rng.random(2) if moves else place) * [width - side, height - side]).astype(int)
        if kind < 0.7:
            _write(picture, text, x / 2, y + 40, font, size, 255)
        else:
            picture[y : y + side, x : x + side] = cv2.resize(photo, (side, side), interpolation=3)
        return picture

    return draw
