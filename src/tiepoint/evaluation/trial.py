"""One method on one pair, to a record of how it did."""

import time
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from tiepoint.core.camera import Camera
from tiepoint.core.image import Image
from tiepoint.core.result import Result
from tiepoint.core.threads import parallel_map
from tiepoint.evaluation import keypoints, metrics
from tiepoint.evaluation.pairs import Case, Truth
from tiepoint.evaluation.stereo import flow_scores
from tiepoint.geometry.depth import nearest_pose
from tiepoint.pipeline.alignment import Alignment
from tiepoint.pipeline.augmentation import Augmentation, augment_images
from tiepoint.pipeline.conclude import conclude
from tiepoint.pipeline.densify import densify
from tiepoint.pipeline.flow import with_flow
from tiepoint.pipeline.plan import Plan
from tiepoint.pipeline.prepare import prepare

PROTOCOLS = ("tiepoint", "published")
STAGES = ("prepare", "describe", "match", "filter", "refine", "estimate", "other")
# As published tables have them.
SHORT_SIDE, MAX_MATCHES, POSE_PX, HOMOGRAPHY_PX = 480, 1000, 0.5, 3.0


@dataclass(frozen=True, eq=False)
class Trial:
    """How to run and score. Without a `model`, it is the truth's; fundamental gets no cameras."""

    plan: Plan
    model: str | None
    protocol: str
    detail: bool
    consistency: tuple[Augmentation, ...]

    def _problem(self, truth: Truth) -> tuple[str, Camera | None, Camera | None]:
        model = self.model or truth.model.replace("flow", "auto")
        return (
            (model, None, None) if model == "fundamental" else (model, truth.camera0, truth.camera1)
        )

    def _search(self, images: tuple[Image, ...], *problem: Any) -> Alignment:
        start = time.perf_counter()
        first, second = parallel_map(prepare, images)
        preparing = time.perf_counter() - start
        alignment = self.plan.search(first, second, *problem)
        alignment.context.seconds["prepare"] = preparing  # type: ignore[assignment]
        return alignment

    def __call__(self, case: Case) -> dict[str, Any]:
        """The errors, counts and times."""
        published, start = self.protocol == "published", time.perf_counter()
        if published and case.truth.H is not None:
            for side in (0, 1):
                case = case.resized(side, SHORT_SIDE / min(case.images[side].size))
        truth, problem = case.truth, self._problem(case.truth)
        alignment = self._search(case.images, *problem)
        result = conclude(densify(alignment, self.plan.options["max_points"]), triangulate=False)
        if truth.targets is not None and result.ok:
            result = with_flow(result, alignment, None)
        stages = {name: 1e3 * alignment.context.seconds[name] for name in STAGES}
        ms = 1000 * (time.perf_counter() - start)
        stages["other"] = ms - sum(stages.values())
        found = result.candidates
        right = metrics.match_errors(found.points0, found.points1, truth) < metrics.RIGHT_PX
        record = {
            "ok": result.ok,
            "reason": result.reason,
            "tie_points": len(result.scores),
            "precision": 100 * float(right.mean()) if len(right) else 0.0,
            "ms": ms,
        }
        record |= {f"{name}_stage_ms": value for name, value in stages.items()}
        if truth.H is not None:
            record |= _planar(result, truth.H, published)
        elif truth.targets is not None:
            record |= flow_scores(result.flow, result.certainty, truth.targets)
        else:
            record |= _posed(result, alignment, truth, published)
        if self.detail and len(self.plan.members) < 2:
            record |= keypoints.inspect(case, self.plan, *problem)
        if self.consistency and truth.H is None:
            record["disagreements"] = self._disagreements(case)
        return record

    def _disagreements(self, case: Case) -> list[float]:
        """Between the pair's F and that of each augmented pair, carried back. Infinite for none."""

        def fundamental(*images: Image) -> np.ndarray | None:
            return conclude(self._search(images, "fundamental"), triangulate=False).F

        plain, found = fundamental(*case.images), []
        for augmentation in self.consistency:
            pair = augment_images(*case.images, augmentation)
            F = fundamental(Image(pair.image0, pair.mask0), Image(pair.image1, pair.mask1))
            sizes = (image.size for image in case.images)
            found.append(
                np.inf
                if plain is None or F is None
                else metrics.disagreement(plain, pair.A1.T @ F @ pair.A0, *sizes)
            )
        return found


def _planar(result: Result, true: np.ndarray, published: bool) -> dict[str, Any]:
    H, found = result.H, result.candidates
    if published:
        ends = found.points0[:MAX_MATCHES], found.points1[:MAX_MATCHES]
        H = cv2.findHomography(*ends, cv2.RANSAC, HOMOGRAPHY_PX)[0] if len(found) >= 4 else None
    if H is None:
        return {}
    if published:
        return {"error": metrics.corner_error(H, true, result.size0)}
    return {"error": metrics.transfer_error(H, true, result.size0, result.size1)}


def _posed(result: Result, alignment: Alignment, truth: Truth, published: bool) -> dict[str, Any]:
    camera0, camera1, true_R, true_t = truth.pose
    record = (
        {"imc": metrics.imc_accuracy(result.F, truth)}
        if truth.metric and result.F is not None
        else {}
    )
    R, t = result.R, result.t
    if published:
        R, t = _opencv_pose(result, truth)
    elif t is None and result.F is not None:
        pose = nearest_pose(
            result.F,
            camera0.K,
            camera1.K,
            alignment.matches[alignment.inliers],
        )
        R, t = pose.R, pose.t
    turn = np.inf if R is None else metrics.rotation_error(R, true_R)
    direction = np.inf if t is None else metrics.direction_error(t, true_t, published)
    return record | {
        "error": max(turn, direction),
        "rotation_error": turn,
        "translation_error": direction,
    }


def _opencv_pose(result: Result, truth: Truth) -> tuple[np.ndarray | None, np.ndarray | None]:
    """From all the candidates, by OpenCV's RANSAC at half a pixel."""
    camera0, camera1, *_ = truth.pose
    ends = (result.candidates.points0, camera0), (result.candidates.points1, camera1)
    rays = np.array(
        [
            (camera.undistort(x) - [camera.cx, camera.cy]) / [camera.fx, camera.fy]
            for x, camera in ends
        ]
    )
    x0, x1 = rays[:, np.isfinite(rays).all((0, 2))]
    if len(x0) < 5:
        return None, None
    focal = np.mean([camera0.fx, camera0.fy, camera1.fx, camera1.fy])
    E, mask = cv2.findEssentialMat(x0, x1, np.eye(3), cv2.RANSAC, 0.99999, float(POSE_PX / focal))
    if E is None:
        return None, None
    # Without the far limit, distant points count for no pose and the choice among four is blind.
    poses = [
        cv2.recoverPose(one, x0, x1, np.eye(3), distanceThresh=1e9, mask=mask.copy())
        for one in E.reshape(-1, 3, 3)
    ]
    _, R, t, *_ = max(poses, key=lambda pose: pose[0])
    return R, t.ravel()
