"""Scoring methods on pairs whose truth is known."""
