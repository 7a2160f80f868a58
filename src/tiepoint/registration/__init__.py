"""Aligning one raster to another, at any size."""
