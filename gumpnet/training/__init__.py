"""Sampling, losses and the loop that trains each stage."""
