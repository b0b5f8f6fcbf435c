"""Stored models: save, load, find, export and install."""
