"""The first stage: initial boxes and coarse masks from the detector, loose boxes, atlases or the user."""
