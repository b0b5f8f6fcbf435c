"""Readers and writers of image files, and the discovery of input cases."""
