"""Resampling, intensity normalization and the training cache."""
