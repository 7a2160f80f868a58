"""Many images: pairs, a resumable store, shared keypoints, COLMAP, and localisation."""
