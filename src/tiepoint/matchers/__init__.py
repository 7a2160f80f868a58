"""Correspondences between two views."""
