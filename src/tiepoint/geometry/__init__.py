"""From correspondences to refined points, a model and a verdict."""
