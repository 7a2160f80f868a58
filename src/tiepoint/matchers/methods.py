"""The table of methods. A new matcher is one file, and one row here."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tiepoint.core.errors import InputError, check_choice
from tiepoint.core.extras import require
from tiepoint.core.weights import Weights
from tiepoint.features import aslfeat, classic, multiscale
from tiepoint.features.network import NETWORK_FILE, NetworkExtractor, quarter_turned
from tiepoint.matchers import dkm, spot
from tiepoint.matchers.base import KeypointMatcher, Matcher
from tiepoint.matchers.nearest import nearest_neighbours
from tiepoint.matchers.outside import FunctionMatcher
from tiepoint.matchers.pruning import Pruning

RATIO = 0.85**2
SCALES, MAX_SCALES = 5, 16
DESCRIPTORS = ("sift", "rootsift", "net", "patch", "hardnet", "sosnet")
RULES = {"top-bottom": "pruned from the largest", "bottom-top": "pruned from the smallest"}
RULES |= {"concat": "concatenated"}


@dataclass(frozen=True)
class Method:
    """`build` takes the weights and, if the method has `variants`, the text after an @ in its name.

    `checkpoints` are the published networks that it needs, which come with the extra.
    """

    name: str
    summary: str
    build: Callable[..., Matcher]
    licence: str = "Apache-2.0"
    checkpoints: tuple[str, ...] = ()
    variants: bool = False
    listed: bool = True


def net(weights: Weights) -> KeypointMatcher:
    """Our detector-descriptor network, which also picks the views of the slow matchers."""
    return KeypointMatcher(NetworkExtractor(weights.holding(NETWORK_FILE)), 0.8, quarter_turned)


def _aslfeat(weights: Weights) -> Matcher:
    extract = aslfeat.AslFeat(weights.holding(aslfeat.PEAKS_FILE))
    return KeypointMatcher(extract, 0.8, quarter_turned)


def _spot(weights: Weights, variant: str = "") -> Matcher:
    variant = variant and check_choice("variant of spot", variant, list(spot.VARIANTS)[1:])
    return spot.SpotMatcher(weights.holding(spot.FINE_FILE), net(weights), spot.VARIANTS[variant])


def _classic(extract: Callable[..., Any], ratio: float = RATIO) -> Callable[[Weights], Matcher]:
    return lambda _: KeypointMatcher(extract, ratio)


def _sift_over_scales(combine: Callable[..., Any]) -> Callable[[Weights], Matcher]:
    return _classic(multiscale.MultiScale(multiscale.sift_at, multiscale.RIVALS_SUPPORTS, combine))


def _pretrained(weights: Weights, *checkpoints: str) -> tuple[Any, list[Any]]:
    """The module of published matchers, which imports PyTorch, and these networks."""
    require("pretrained")
    from tiepoint.matchers import pretrained

    return pretrained, [pretrained.load(name, weights) for name in checkpoints]


def _multiscale(descriptor: str, rule: str, weights: Weights, variant: str = "") -> Matcher:
    count = int(variant) if variant.isdecimal() and len(variant) < 5 else 0 if variant else SCALES
    if not 1 <= count <= MAX_SCALES:
        raise InputError(f"{descriptor}-{rule}@{variant} must have from 1 to {MAX_SCALES} scales")
    describers: dict[str, multiscale.Describer] = {
        "sift": multiscale.sift_at,
        "rootsift": multiscale.root_sift_at,
        "net": multiscale.NetworkAt(weights),
        "patch": multiscale.raw_at,
    }
    if descriptor not in describers:
        module, networks = _pretrained(weights, descriptor)
        describers[descriptor] = module.PatchNetwork(*networks)
    search: Any = nearest_neighbours if rule == "concat" else Pruning(count, rule == "top-bottom")
    extract = multiscale.MultiScale(describers[descriptor], multiscale.supports(count))
    return KeypointMatcher(extract, RATIO, search=search)


def _one_scale(descriptor: str) -> Callable[[Weights], Matcher]:
    return partial(_multiscale, descriptor, "concat", variant="1")


def _published(name: str, summary: str, licence: str, *checkpoints: str) -> Method:
    def build(weights: Weights) -> Matcher:
        module, networks = _pretrained(weights, *checkpoints)
        if name.startswith("keynet"):
            return KeypointMatcher(module.KeyNetAffNetHardNet(*networks), RATIO)
        if name.endswith("loftr"):
            return FunctionMatcher(module.Dense(*networks), net(weights))
        return module.SparseMatcher(net(weights), *networks)

    return Method(name, summary, build, licence, checkpoints)


_TABLE = (
    Method("net", "Our detector-descriptor network", net),
    Method("spot", "Our spot-guided transformer, without a detector", _spot, variants=True),
    Method("aslfeat", "Our ASLFeat: descriptors under a local shape", _aslfeat),
    Method(
        "dkm", "Our DKM: matches sampled from a dense warp", lambda w: dkm.DkmMatcher(w, net(w))
    ),
    Method("sift", "SIFT, from OpenCV", _classic(classic.sift)),
    Method("rootsift", "SIFT under the Hellinger distance", _classic(classic.root_sift)),
    # Its squared distances are Hamming distances already.
    Method("orb", "ORB under the Hamming distance, from OpenCV", _classic(classic.orb, 0.85)),
    *(
        Method(
            f"{descriptor}-{rule}",
            f"SIFT at five scales, {how}",
            partial(_multiscale, descriptor, rule),
            checkpoints=(descriptor,) * (descriptor in ("hardnet", "sosnet")),
            variants=True,
            listed=descriptor == "sift",
        )
        for descriptor in DESCRIPTORS
        for rule, how in RULES.items()
    ),
    Method("dsp-sift", "SIFT pooled over ten scales", _sift_over_scales(multiscale.pooled)),
    Method("asv-sift", "SIFT's stability over ten scales", _sift_over_scales(multiscale.voted)),
    Method("patch", "Raw patches at SIFT's keypoints", _one_scale("patch")),
    _published("xfeat", "XFeat", "Apache-2.0", "xfeat"),
    _published("xfeat-lighterglue", "XFeat with LighterGlue", "Apache-2.0", "xfeat", "xfeat-glue"),
    _published(
        "aliked-lightglue",
        "ALIKED with LightGlue",
        "BSD-3-Clause, Apache-2.0",
        "aliked",
        "aliked-glue",
    ),
    _published("disk-lightglue", "DISK with LightGlue", "Apache-2.0", "disk", "disk-glue"),
    _published("loftr", "LoFTR, outdoor weights", "Apache-2.0", "loftr"),
    _published("efficient-loftr", "EfficientLoFTR", "Apache-2.0", "efficient-loftr"),
    _published(
        "keynet-affnet-hardnet",
        "KeyNet, AffNet and HardNet",
        "MIT; AffNet: see its model card",
        "keynet",
        "affnet",
        "hardnet",
    ),
    Method("hardnet", "HardNet at SIFT's keypoints", _one_scale("hardnet"), "MIT", ("hardnet",)),
    Method(
        "sosnet",
        "SOSNet at SIFT's keypoints",
        _one_scale("sosnet"),
        "None stated for the weights",
        ("sosnet",),
    ),
)
METHODS = {method.name: method for method in _TABLE}
