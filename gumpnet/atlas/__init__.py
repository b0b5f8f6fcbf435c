"""Joint segmentation and registration."""
