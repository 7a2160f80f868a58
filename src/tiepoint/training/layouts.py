"""Random rooms, streets and objects, each with a path for the camera."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from tiepoint.training.meshes import Model, box, sculpture, shrub
from tiepoint.training.renderer import Light, Material, Thing, look_at

type Triple = tuple | np.ndarray

OUTDOORS = ("Exterior", "Vehicles")


@dataclass(frozen=True, eq=False)
class Layout:
    """`camera` draws a pose and a focal length in px, and `light` a lighting."""

    things: list[Thing]
    camera: Callable[[], tuple[np.ndarray, float]]
    light: Callable[[], Light]
    sky: float = 0.0


def _direction(azimuth: float, elevation: float = 0.0) -> np.ndarray:
    return np.array([np.sin(azimuth), np.tan(elevation), np.cos(azimuth)]) * np.cos(elevation)


def _placement(place: Triple, heading: float = 0.0) -> np.ndarray:
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = cv2.Rodrigues(np.array([0, float(heading), 0]))[0], place
    return matrix


@dataclass(eq=False)
class Builder:
    """Lays out scenes from uint8 grey `photos` and `models`."""

    photos: Sequence[np.ndarray]
    models: Sequence[Model]
    rng: np.random.Generator
    cube: Model = field(default_factory=box)

    def material(self, patterned: float = 0.4, period: float = 1.0) -> Material:
        """Bare, faintly marked or, with the chance `patterned`, covered in a picture."""
        rng = self.rng
        return Material(
            self.photos[int(rng.integers(len(self.photos)))],
            level=np.exp(rng.uniform(-1.8, 0)),
            contrast=rng.uniform(0.4, 1) if rng.random() < patterned else 0.2 * rng.random() ** 3,
            period=period * np.exp(rng.normal(0, 0.6)),
            gloss=rng.random() * (rng.random() < 0.35),
            bump=rng.uniform(-0.015, 0.015) * (rng.random() < 0.2),
        )

    def model(self, low: float, high: float, outdoors: bool = False) -> Model:
        """One whose longest side is between these, in metres; the cube if there is none."""
        fitting = [
            m
            for m in self.models
            if low < m.size.max() < high and (m.category in OUTDOORS) == outdoors
        ]
        return fitting[self.rng.integers(len(fitting))] if fitting else self.cube

    def block(self, size: Triple, placement: np.ndarray, material: Material) -> Thing:
        """A box that stands on its placement."""
        return Thing(self.cube, np.array(size, float), placement, material)

    def _furniture(self, model: Model, placement: np.ndarray, scale: float = 1.0) -> Thing:
        material = replace(self.material(0.15, model.size.max()), level=self.rng.uniform(0.4, 1))
        return Thing(model, model.size * scale, placement, material)

    def _plant(self, place: Triple, width: float) -> Thing:
        size = width * self.rng.uniform(0.7, 1.3, 3)
        return Thing(shrub(self.rng), size, _placement(place), self.material(0.3, width))

    def _wall(
        self, length: float, height: float, frame: np.ndarray, paint: Material
    ) -> list[Thing]:
        """A wall in the plane z = 0 of `frame`, with skirting, pictures, panels and furniture."""
        rng = self.rng
        things = [
            self.block((length, height, 0.02), frame, paint),
            self.block((length, 0.1, 0.06), frame, self.material(0)),
        ]
        for _ in range(rng.poisson(length * 0.55)):
            w, h = np.exp(rng.uniform(-1.8, 0.5, 2))
            x, y = rng.uniform(-0.5, 0.5) * length, rng.uniform(0.3, 1.8)
            face = replace(self.material(0.6), period=max(w, h), glow=2.0 * (rng.random() < 0.1))
            border, deep = self.material(0), rng.choice([0.05, 0.08, rng.uniform(0.1, 0.7)])
            for k in range(rng.choice([1, 1, 2, 4])):
                at = frame @ _placement((x + k * (w + 0.12), y, 0))
                things.append(self.block((w + 0.06, h + 0.06, deep), at, border))
                things.append(self.block((w, h, deep + 0.01), at @ _placement((0, 0.03, 0)), face))
        for _ in range(rng.poisson(length * 0.35)):
            model = self.model(0.6, 2.4)
            place = (rng.uniform(-0.5, 0.5) * length, 0, model.size[2] / 2)
            things.append(self._furniture(model, frame @ _placement(place)))
        return things

    def _table(self, centre: np.ndarray) -> list[Thing]:
        """A table whose top is at `centre`, with clutter on it."""
        rng, (w, d) = self.rng, self.rng.uniform(0.7, 1.8, 2)
        frame, wood = _placement(centre, rng.uniform(0, 7)), self.material(0.35)
        things = [self.block((w, 0.04, d), frame @ _placement((0, -0.04, 0)), wood)]
        for x, z in ((-1, -1), (-1, 1), (1, -1), (1, 1)):
            leg = frame @ _placement((0.45 * w * x, -centre[1], 0.45 * d * z))
            things.append(self.block((0.05, centre[1] - 0.01, 0.05), leg, wood))
        if rng.random() < 0.25:
            things.append(self._plant(centre + rng.normal(0, 0.1, 3), rng.uniform(0.3, 0.7)))
        for _ in range(rng.integers(3, 16)):
            place = rng.uniform(-0.45, 0.45, 3) * [w, 0, d]
            at = frame @ _placement(place, rng.uniform(0, 7))
            if rng.random() < 0.5:
                things.append(self._furniture(self.model(0.08, 0.65), at))
            else:
                size = np.exp(rng.uniform([-2.8, -5, -2.8], -1.1))
                things.append(self.block(size, at, self.material(0.75, size.max())))
        return things

    def _orbit(
        self, target: np.ndarray, distance: float, elevation: float, focal: float
    ) -> Callable[[], tuple[np.ndarray, float]]:
        rng, middle = self.rng, self.rng.uniform(0, 7)

        def camera() -> tuple[np.ndarray, float]:
            way = _direction(middle + rng.uniform(-0.9, 0.9), elevation + rng.normal(0, 0.13))
            aim = target + rng.normal(0, 55 * distance / focal, 3)
            eye = target + way * distance * np.exp(rng.normal(0, 0.15))
            return look_at(eye, aim, rng.normal(0, 0.06)), focal

        return camera

    def _walk(self, start: np.ndarray, span: float) -> Callable[[], tuple[np.ndarray, float]]:
        rng, focal, heading = self.rng, self.rng.uniform(380, 750), self.rng.normal(0, 0.3)

        def camera() -> tuple[np.ndarray, float]:
            eye = start + span * np.array([rng.normal(0, 0.07), 0, rng.random()])
            way = _direction(heading + rng.normal(0, 0.2), rng.normal(0, 0.08))
            return look_at(eye, eye + way, rng.normal(0, 0.03)), focal

        return camera

    def _sun(self, target: np.ndarray, spread: float) -> Light:
        rng = self.rng
        ways = [_direction(rng.uniform(0, 7), rng.uniform(0.3, 1.3)) for _ in range(2)]
        powers = rng.uniform([0.3, 0], [1, 0.5])
        return Light(
            target + 3 * spread * np.array(ways), powers, rng.uniform(0.15, 0.8), target, spread
        )

    def room(self) -> Layout:
        """A furnished room seen around a table or towards a wall, or a corridor seen along it."""
        rng = self.rng
        corridor = rng.random() < 0.2
        w, d = (rng.uniform(2, 4), rng.uniform(9, 14)) if corridor else rng.uniform(4.5, 7.5, 2)
        h, paint = (
            rng.uniform(2.6, 3.3),
            replace(self.material(0.12, 2), level=rng.uniform(0.5, 0.9)),
        )
        things = []
        centre = np.array([rng.normal(0, 0.5), rng.uniform(0.4, 0.85), rng.normal(0, 0.5)])
        if not corridor:
            things += self._table(centre)
            seat = self._furniture(self.model(0.5, 1.3), np.eye(4))
            for k in range(rng.integers(2, 7)):
                place = centre * [1, 0, 1] + _direction(rng.uniform(0, 7)) * rng.uniform(0.9, 2)
                thing = seat if k % 2 else self._furniture(self.model(0.4, 1.4), np.eye(4))
                things.append(replace(thing, placement=_placement(place, rng.uniform(0, 7))))
        for k, (length, away) in enumerate([(w, d), (d, w)] * 2):
            frame = _placement((0, 0, 0), k * np.pi / 2) @ _placement((0, 0, -away / 2))
            things += self._wall(length, h, frame, paint)
        things.append(self.block((w, 0.1, d), _placement((0, -0.1, 0)), self.material(0.55)))
        things.append(self.block((w, 0.1, d), _placement((0, h, 0)), self.material(0.1)))

        def light() -> Light:
            places = rng.uniform([-0.4, 0.65, -0.4], [0.4, 0.95, 0.4], (2, 3)) * [w, h, d]
            return Light(places, rng.uniform(0.1, 0.7, 2), rng.uniform(0.3, 0.9), centre, 4)

        if corridor:
            return Layout(things, self._walk(np.array([0, 1.5, -d / 2 + 1]), 3), light)
        if rng.random() < 0.35:
            spot = _direction(rng.uniform(0, 7)) * [w, 0, d] / 2 + [0, rng.uniform(0.5, 1.4), 0]
            focal = rng.uniform(400, 650)

            def roaming() -> tuple[np.ndarray, float]:
                eye = rng.uniform([-0.35, 1.1, -0.35], [0.35, 1.9, 0.35]) * [w, 1, d] + spot * [
                    0.2,
                    0,
                    0.2,
                ]
                return look_at(eye, spot + rng.normal(0, 0.35, 3), rng.normal(0, 0.06)), focal

            return Layout(things, roaming, light)
        aim = centre + np.array([0, rng.uniform(0, 0.3), 0])
        camera = self._orbit(
            aim, rng.uniform(1.1, 2.3), rng.uniform(0.1, 0.65), rng.uniform(450, 750)
        )
        return Layout(things, camera, light)

    def _building(self, width: float, frame: np.ndarray) -> list[Thing]:
        rng, height = self.rng, self.rng.uniform(5, 14)
        stone, trim, glass = self.material(0.6, 6), self.material(0.2), self.material(0.5, 2)
        things = [self.block((width, height, 8), frame @ _placement((0, 0, -4)), stone)]
        (w, h), deep = rng.uniform(0.8, 1.8, 2), rng.uniform(0.1, 0.7)
        for y in np.arange(rng.uniform(0.5, 2), height - h, h + rng.uniform(1, 2)):
            things.append(
                self.block((width, 0.15, deep), frame @ _placement((0, y - 0.4, 0)), trim)
            )
            for x in np.arange(-width / 2 + w, width / 2 - w, w * 2):
                at = frame @ _placement((x, y, 0))
                pane = glass if rng.random() < 0.7 else self.material(0.7, 2)
                things.append(self.block((w, h, 0.1), at @ _placement((0, 0.1, 0)), pane))
                things.append(self.block((w + 0.25, h + 0.25, 0.06), at, trim))
                things.append(self.block((w + 0.3, 0.1, deep), at, trim))
        return things

    def street(self) -> Layout:
        """Two rows of buildings with repeated windows, seen along the street or across it."""
        rng, half = self.rng, self.rng.uniform(5, 10)
        things = []
        place: Triple
        for _ in range(rng.integers(6, 16)):
            place = (rng.choice([-1, 1]) * rng.uniform(2.5, half), 0, rng.uniform(3, 30))
            at = _placement(place, rng.integers(4) * np.pi / 2)
            things.append(self._furniture(self.model(1, 9, outdoors=True), at))
        for _ in range(rng.integers(5)):
            place = (rng.choice([-1, 1]) * (half - 1.5), rng.uniform(0, 2), rng.uniform(5, 40))
            things.append(self._plant(place, rng.uniform(2, 6)))
        for side in (-1, 1):
            z = 0.0
            while z < 40:
                width = rng.uniform(6, 14)
                place = (side * (half + rng.uniform(0, 2)), 0, z + width / 2)
                things += self._building(width, _placement(place, -side * np.pi / 2))
                z += width + rng.choice([0, 3])
        things += self._building(2 * half + 8, _placement((0, 0, 50), np.pi))
        things.append(self.block((90, 0.1, 120), _placement((0, -0.1, 20)), self.material(0.5, 5)))
        target, focal = np.array([half, rng.uniform(2, 5), 18]), rng.uniform(450, 900)

        def across() -> tuple[np.ndarray, float]:
            eye = rng.uniform([-half + 1, 1.4, 7], [0, 2, 29])
            return look_at(eye, target + rng.normal(0, 1, 3), rng.normal(0, 0.04)), focal

        camera = across if rng.random() < 0.5 else self._walk(np.array([0, 1.6, 0]), 9)
        return Layout(
            things, camera, lambda: self._sun(np.array([0, 0, 18.0]), 25), rng.uniform(0.3, 2)
        )

    def still_life(self) -> Layout:
        """A few things close together, often all bare, on a floor or against a backdrop."""
        rng = self.rng
        bare = rng.random() < 0.55
        plaster = replace(self.material(0), detail=0, level=0.8)
        things = []
        for k in range(rng.integers(1, 5)):
            model = sculpture(rng) if rng.random() < 0.45 else self.model(0.05, 3)
            size = model.size / model.size.max() * rng.uniform(0.5 if k else 0.9, 1.1)
            place = rng.normal(0, 0.2 * bool(k), 3) * [1, 0.5, 1]
            material = plaster if bare else self.material(0.6)
            things.append(Thing(model, size, _placement(place, rng.uniform(0, 7)), material))
        if rng.random() < 0.4:
            things.append(self.block((9, 0.1, 9), _placement((0, -0.1, 0)), self.material(0.5, 2)))
        target, focal = np.array([0, things[0].size[1] / 2, 0]), np.exp(rng.uniform(6.4, 7.8))
        camera = self._orbit(
            target, focal / rng.uniform(380, 560) + 0.3, rng.uniform(0.15, 0.7), focal
        )
        return Layout(
            things, camera, lambda: self._sun(target, 1.2), float(rng.choice([0.002, rng.random()]))
        )

    def layout(self) -> Layout:
        """One of the three kinds."""
        return [self.room, self.still_life, self.street][self.rng.choice(3, p=[0.55, 0.27, 0.18])]()
