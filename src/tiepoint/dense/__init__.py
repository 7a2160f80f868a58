"""A flow and a certainty for every pixel, from the tie points of a pair."""
