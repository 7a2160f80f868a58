"""What `tiepoint methods` lists."""

from dataclasses import dataclass

DESCRIPTORS = ("sift", "rootsift", "net", "patch", "hardnet", "sosnet")
RULES = ("top-bottom", "bottom-top", "concat")


@dataclass(frozen=True)
class Method:
    """`checkpoints` are the published networks that it needs, which come with the extra."""

    name: str
    summary: str
    licence: str = "Apache-2.0"
    checkpoints: tuple[str, ...] = ()


METHODS = (
    Method("net", "Our detector-descriptor network"),
    Method("spot", "Our spot-guided transformer, without a detector"),
    Method("sift", "SIFT, from OpenCV"),
    Method("rootsift", "SIFT under the Hellinger distance"),
    Method("orb", "ORB under the Hamming distance, from OpenCV"),
    Method("sift-top-bottom", "SIFT at five scales, pruned from the largest"),
    Method("sift-bottom-top", "The same, from the smallest"),
    Method("sift-concat", "The same, concatenated"),
    Method("dsp-sift", "SIFT pooled over ten scales"),
    Method("asv-sift", "SIFT's stability over ten scales"),
    Method("patch", "Raw patches at SIFT's keypoints"),
    Method("xfeat", "XFeat", "Apache-2.0", ("xfeat",)),
    Method("xfeat-lighterglue", "XFeat with LighterGlue", "Apache-2.0", ("xfeat", "xfeat-glue")),
    Method(
        "aliked-lightglue",
        "ALIKED with LightGlue",
        "BSD-3-Clause, Apache-2.0",
        ("aliked", "aliked-glue"),
    ),
    Method("disk-lightglue", "DISK with LightGlue", "Apache-2.0", ("disk", "disk-glue")),
    Method("loftr", "LoFTR, outdoor weights", "Apache-2.0", ("loftr",)),
    Method("efficient-loftr", "EfficientLoFTR", "Apache-2.0", ("efficient-loftr",)),
    Method(
        "keynet-affnet-hardnet",
        "KeyNet, AffNet and HardNet",
        "MIT; AffNet: see its model card",
        ("keynet", "affnet", "hardnet"),
    ),
    Method("hardnet", "HardNet at SIFT's keypoints", "MIT", ("hardnet",)),
    Method("sosnet", "SOSNet at SIFT's keypoints", "None stated for the weights", ("sosnet",)),
)
