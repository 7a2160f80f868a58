"""Grey pictures and depth maps of 3D scenes, by OpenGL without a screen. The y axis is up."""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import moderngl
import numba
import numpy as np

from tiepoint.training.meshes import Model, Part

SIZE = (640, 480)
SUPERSAMPLED = (960, 720)
SHADOW_SIZE = (768, 768)
MAX_PARTS = 4096  # that stay loaded
NEAR, FAR = 0.15, 150.0
# A spiral of (dx, dy, length) in px.
_AROUND = (
    np.array(
        [
            (r * np.cos(2.4 * k), r * np.sin(2.4 * k), r)
            for k, r in enumerate(np.geomspace(2, 18, 14))
        ]
    )
    .round()
    .astype(np.int64)
)

_VERTEX = """#version 330
uniform mat4 camera, placement; uniform vec3 size;
in vec3 position, normal; in vec2 uv; in float grey;
invariant gl_Position; out vec3 world, facing, local, side; out vec2 at; out float tone;
void main() {
    local = position * size; side = normal / size; at = uv; tone = grey;
    world = (placement * vec4(local, 1)).xyz; facing = mat3(placement) * side;
    gl_Position = camera * vec4(world, 1);
}"""
_DEPTH = """#version 330
out float depth; void main() { depth = 1 / gl_FragCoord.w; }"""
_SHADE = """#version 330
uniform sampler2D own, photo; uniform sampler2DShadow shadow0, shadow1;
uniform mat4 lamps[2]; uniform vec4 lights[2]; uniform vec3 eye;
uniform float ambient, reach, level, detail, contrast, period, gloss, glow, bump;
in vec3 world, facing, local, side; in vec2 at; in float tone; out float colour;
float lit(sampler2DShadow map, int k, vec3 n) {
    vec3 ray = lights[k].xyz - world; float far = length(ray); ray /= far;
    vec4 p = lamps[k] * vec4(world + (n + ray) * 0.005 * min(far, 12), 1);
    vec3 q = p.xyz / p.w * 0.5 + 0.5;
    vec3 nudge = vec3(0.001, 0.0005, 0);
    float seen = (texture(map, q + nudge) + texture(map, q - nudge)) / 2;
    if (p.w < 0 || max(abs(p.x), abs(p.y)) > p.w) seen = 1;
    return seen * lights[k].w * 2 / (1 + far / reach);
}
void main() {
    vec3 view = normalize(eye - world), n = normalize(facing + 1e-6 * view), a = abs(side);
    n *= dot(n, view) < -0.2 ? -1 : 1;
    vec2 flat_at = a.y > max(a.x, a.z) ? local.xz : a.x > a.z ? local.zy : local.xy;
    float pattern = texture(photo, vec2(0.5, 0) + flat_at * vec2(1, -1) / period).r;
    float albedo = level * mix(1, 0.04 + pow(tone * texture(own, at).r, 1.6), detail);
    albedo *= mix(1, 2.5 * pattern * pattern + 0.03, contrast);
    float direct[2] = float[](lit(shadow0, 0, n), lit(shadow1, 1, n));
    float sum = albedo * (glow + ambient * (0.7 + 0.3 * dot(n, vec3(0.4, 0.85, 0.2))));
    vec3 u = cross(dFdy(world), n), v = cross(n, dFdx(world));
    float area = dot(dFdx(world), u);
    vec3 slope = (dFdx(pattern) * u + dFdy(pattern) * v) * sign(area) / (abs(area) + 1e-14);
    n = normalize(n - bump * period * slope);
    for (int k = 0; k < 2; k++) {
        vec3 ray = normalize(lights[k].xyz - world);
        float shine = pow(max(dot(n, normalize(ray + view)), 0), 10 + 150 * gloss);
        sum += direct[k] * (albedo * max(dot(n, ray), 0) + gloss * shine);
    }
    colour = sum;
}"""


@dataclass(frozen=True, eq=False)
class Material:
    """`level` is the albedo. `detail` mixes in the model's own tones, and `contrast` a uint8 grey
    `photo` that repeats every `period` metres. `gloss` adds highlights and `glow` its own light.
    The photo also embosses the surface, by `bump` periods from black to white."""

    photo: np.ndarray
    level: float = 0.7
    detail: float = 1.0
    contrast: float = 0.0
    period: float = 1.0
    gloss: float = 0.0
    glow: float = 0.0
    bump: float = 0.0


@dataclass(frozen=True, eq=False)
class Thing:
    """A model at `size` (3,) metres, put in the world by the rigid 4×4 `placement`."""

    model: Model
    size: np.ndarray
    placement: np.ndarray
    material: Material


@dataclass(frozen=True, eq=False)
class Light:
    """Two lamps at `places` (2, 3), of `powers` (2,), whose shadows are cast within `spread`
    metres of `target`."""

    places: np.ndarray
    powers: np.ndarray
    ambient: float
    target: np.ndarray
    spread: float


def look_at(eye: np.ndarray, target: np.ndarray, roll: float = 0.0) -> np.ndarray:
    """The 4×4 pose, from the world to a camera with x right, y down and z ahead."""
    ahead = (target - eye) / np.linalg.norm(target - eye)
    right = np.cross(ahead, [1e-4, 1, 0])
    right /= np.linalg.norm(right)
    pose = np.eye(4)
    pose[:3, :3] = cv2.Rodrigues(np.array([0.0, 0, roll]))[0] @ [
        right,
        np.cross(ahead, right),
        ahead,
    ]
    pose[:3, 3] = -pose[:3, :3] @ eye
    return pose


def intrinsics(focal: float) -> np.ndarray:
    """K of a rendered view."""
    return np.array([[focal, 0, (SIZE[0] - 1) / 2], [0, focal, (SIZE[1] - 1) / 2], [0, 0, 1]])


def _clip_matrix(pose: np.ndarray, x: float, y: float) -> np.ndarray:
    depth = [0, 0, (FAR + NEAR) / (FAR - NEAR), -2 * FAR * NEAR / (FAR - NEAR)]
    return np.array([[x, 0, 0, 0], [0, y, 0, 0], depth, [0, 0, 1, 0]]) @ pose


def _bytes(matrices: np.ndarray) -> bytes:
    return np.swapaxes(matrices, -1, -2).astype("f4").tobytes()


def _read(frame: moderngl.Framebuffer) -> np.ndarray:
    return np.frombuffer(frame.read(components=1, dtype="f4"), "f4").reshape(frame.size[::-1])


class Renderer:
    """Holds one OpenGL context, and the meshes and textures that it has drawn."""

    def __init__(self) -> None:
        self.gl = gl = moderngl.create_context(standalone=True, backend="egl")  # type: ignore[arg-type]
        gl.gc_mode = "auto"
        gl.enable(moderngl.DEPTH_TEST)
        gl.depth_func = "<="
        self.plain, self.shaded = (gl.program(_VERTEX, shader) for shader in (_DEPTH, _SHADE))
        for unit, name in enumerate(("own", "photo", "shadow0", "shadow1")):
            self.shaded[name] = unit
        self.sharp, self.large = (
            gl.framebuffer(gl.renderbuffer(size, 1, dtype="f4"), gl.depth_renderbuffer(size))
            for size in (SIZE, SUPERSAMPLED)
        )
        self.shadows = [gl.framebuffer([], gl.depth_texture(SHADOW_SIZE)) for _ in range(2)]
        # Without a graphics card, sharp slanted textures take several times as long.
        self.anisotropy = 1 if "llvmpipe" in gl.info["GL_RENDERER"] else 8
        self.white = np.full((2, 2), 255, np.uint8)
        self.textures: dict[int, tuple[np.ndarray, moderngl.Texture]] = {}
        self.arrays = lru_cache(MAX_PARTS)(self._arrays)

    def _arrays(self, part: Part) -> dict[moderngl.Program, moderngl.VertexArray]:
        vertices, faces = self.gl.buffer(part.vertices), self.gl.buffer(part.faces)
        layouts = {
            self.plain: ("3f 24x", "position"),
            self.shaded: ("3f 3f 2f 1f", "position", "normal", "uv", "grey"),
        }
        return {p: self.gl.vertex_array(p, [(vertices, *layouts[p])], faces) for p in layouts}

    def _bind(self, pixels: np.ndarray, unit: int) -> None:
        if id(pixels) not in self.textures:
            texture = self.gl.texture(pixels.shape[::-1], 1, pixels.tobytes())
            texture.build_mipmaps()
            texture.anisotropy = self.anisotropy
            self.textures[id(pixels)] = pixels, texture  # held, so that its id stays its own
        self.textures[id(pixels)][1].use(unit)

    def _draw(self, things: list[Thing], program: moderngl.Program, camera: np.ndarray) -> None:
        program["camera"].write(_bytes(camera))  # type: ignore[union-attr]
        for thing in things:
            program["placement"].write(_bytes(thing.placement))  # type: ignore[union-attr]
            program["size"] = tuple(thing.size)
            if program is self.shaded:
                self._bind(thing.material.photo, 1)
                for name in ("level", "detail", "contrast", "period", "gloss", "glow", "bump"):
                    program[name] = getattr(thing.material, name)
            for part in thing.model.parts:
                if program is self.shaded:
                    self._bind(self.white if part.texture is None else part.texture, 0)
                self.arrays(part)[program].render()

    def illuminate(self, things: list[Thing], light: Light) -> None:
        """Cast the shadows for the pictures that follow."""
        distances = np.linalg.norm(light.places - light.target, axis=1)
        lamps = []
        for k, shadow in enumerate(self.shadows):
            zoom = max(distances[k] / light.spread, 0.5)
            lamps.append(_clip_matrix(look_at(light.places[k], light.target), zoom, zoom))
            shadow.use()
            shadow.clear()
            self._draw(things, self.plain, lamps[k])
            shadow.depth_attachment.use(2 + k)  # type: ignore[union-attr]
        self.shaded["lamps"].write(_bytes(np.array(lamps)))  # type: ignore[union-attr]
        self.shaded["lights"] = [tuple(row) for row in np.c_[light.places, light.powers]]
        self.shaded["ambient"], self.shaded["reach"] = light.ambient, distances.mean()

    def depth(self, things: list[Thing], pose: np.ndarray, focal: float) -> np.ndarray:
        """(H, W) metres along the optical axis; 0 where there is nothing."""
        self.sharp.use()
        self.sharp.clear()
        self._draw(things, self.plain, _clip_matrix(pose, *2 * focal / np.array(SIZE)))
        return _read(self.sharp)

    def picture(
        self, things: list[Thing], pose: np.ndarray, focal: float, depth: np.ndarray, sky: float
    ) -> np.ndarray:
        """The (H, W) uint8 view whose `depth` is given, against a `sky` of that brightness."""
        self.large.use()
        self.large.clear(sky)
        self.shaded["eye"] = tuple(np.linalg.inv(pose)[:3, 3])
        for program in (self.plain, self.shaded):  # depth first, to shade only what is seen
            self.large.color_mask = (program is self.shaded,) * 4
            self._draw(things, program, _clip_matrix(pose, *2 * focal / np.array(SIZE)))
        radiance = cv2.resize(cv2.GaussianBlur(_read(self.large), (3, 3), 0.6), SIZE)
        openness = _openness(depth[::2, ::2].copy(), focal / 2)
        radiance = radiance * cv2.resize(cv2.blur(openness, (3, 3)), SIZE)
        radiance *= 0.75 / (np.percentile(radiance[::8, ::8][depth[::8, ::8] > 0], 92) + 1e-6)
        return cv2.convertScaleAbs(np.maximum(radiance, 0) ** (1 / 1.6), alpha=255)


@numba.njit(cache=True, fastmath=True)
def _openness(depth: np.ndarray, focal: float) -> np.ndarray:
    """Less light reaches creases: the angle that the surface makes on either side of a pixel."""
    height, width = depth.shape
    openness = np.ones_like(depth)
    for y in range(height):
        for x in range(width):
            z, hollow = depth[y, x], 0.0
            for dx, dy, length in _AROUND if z > 0 else _AROUND[:0]:
                a = depth[min(max(y + dy, 0), height - 1), min(max(x + dx, 0), width - 1)]
                b = depth[min(max(y - dy, 0), height - 1), min(max(x - dx, 0), width - 1)]
                per_metre = focal / (z * length)
                rise0, rise1 = (z - a) * per_metre, (z - b) * per_metre
                if max(abs(rise0), abs(rise1)) < 5:  # or else it is another surface
                    bend = rise0 / np.sqrt(1 + rise0**2) + rise1 / np.sqrt(1 + rise1**2)
                    hollow += max(bend, 0.0)
            openness[y, x] = 1 / (1 + 2.5 * hollow / len(_AROUND))
    return openness
