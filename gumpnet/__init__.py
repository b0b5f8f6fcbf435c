"""Self-configuring medical image segmentation with boxes and learned level sets."""

__version__ = "0.2.0"
