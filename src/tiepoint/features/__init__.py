"""Keypoints and descriptors of one view."""
