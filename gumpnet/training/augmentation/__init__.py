"""Random spatial and intensity transforms."""
