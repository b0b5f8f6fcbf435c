"""Segment a scan: initialize, evolve the level sets, assemble the mask and post-process it."""
