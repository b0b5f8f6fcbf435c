"""Overlap and surface metrics, and their summaries."""
