"""The time to describe and to match, against keypoints and scales: `multiscale.py A B`."""

import sys
from timeit import repeat

from tiepoint.features.multiscale import MultiScale, sift_at, supports
from tiepoint.io.images import read_image
from tiepoint.matchers.nearest import nearest_neighbours
from tiepoint.matchers.pruning import Pruning
from tiepoint.pipeline.prepare import prepare


def ms(call, *arguments):
    return f"{1000 * min(repeat(lambda: call(*arguments), number=1, repeat=3)):.0f}"


views = [prepare(read_image(path)).pyramid[0] for path in sys.argv[1:3]]
print(
    "| Keypoints | Scales | Describe one image | Pruning | Concatenation |\n|---|---|---|---|---|"
)
for keypoints, scales in ((1024, 5), (2048, 5), (4096, 5), (4096, 3), (4096, 10)):
    extract = MultiScale(sift_at, supports(scales))
    both = [extract(view, keypoints).descriptors for view in views]
    times = (
        ms(extract, views[0], keypoints),
        ms(Pruning(scales, True), *both),
        ms(nearest_neighbours, *both),
    )
    print(f"| {min(map(len, both))} | {scales} | {' | '.join(times)} |")
