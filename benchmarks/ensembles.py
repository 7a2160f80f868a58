"""Each member alone, and each rule on them all, on a dataset with poses.

The scores are those of `tiepoint eval`, but each member searches a pair only once for all rules.
"""

import argparse
import pickle
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from tiepoint.evaluation import metrics
from tiepoint.evaluation.datasets import read_dataset, thinned
from tiepoint.pipeline.conclude import conclude
from tiepoint.pipeline.ensembles import RULES, combine
from tiepoint.pipeline.plan import plan_search
from tiepoint.pipeline.prepare import prepare


def error(search, truth):
    result = conclude(search, triangulate=False)
    if result.t is None:
        return np.inf
    return max(
        metrics.rotation_error(result.R, truth.R), metrics.direction_error(result.t, truth.t)
    )


def searched(plan, images, problem, kept):
    if not kept.exists():
        found = plan.search(*images, *problem)
        kept.write_bytes(pickle.dumps(replace(found, context=None, rematched=())))
    return replace(pickle.loads(kept.read_bytes()), context=plan.context(*images, *problem))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dataset", type=Path)
parser.add_argument("cache", type=Path, help="a folder of your own, which keeps each search")
parser.add_argument("ensembles", nargs="+", help="such as net+spot+sift")
parser.add_argument("--rules", nargs="+", default=RULES)
parser.add_argument("--weights", help="the folder of the pretrained methods' files")
parser.add_argument("--limit", type=int)
arguments = parser.parse_args()

groups = [names.split("+") for names in arguments.ensembles]
plans = {
    name: plan_search(method=name, weights=arguments.weights if "glue" in name else None)
    for group in groups
    for name in group
}
arguments.cache.mkdir(parents=True, exist_ok=True)
errors = defaultdict(list)
for pair in thinned(read_dataset(arguments.dataset), arguments.limit):
    case = pair.load()
    images, truth = [prepare(image) for image in case.images], case.truth
    problem = "essential", truth.camera0, truth.camera1
    stem = pair.id.replace("/", " ")
    searches = {
        name: searched(plan, images, problem, arguments.cache / f"{name} {stem}")
        for name, plan in plans.items()
    }
    for name, search in searches.items():
        errors[name].append(error(search, truth))
    for group in (group for group in groups if len(group) > 1):
        for rule in arguments.rules:
            combined = combine([searches[name] for name in group], rule)
            errors[f"{'+'.join(group)}, {rule}"].append(error(combined, truth))
for name, own in errors.items():
    print(f"{name}: {metrics.score(np.array(own), 'essential'):.1f} on {len(own)} pairs")
