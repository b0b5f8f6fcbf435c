"""The schema of plans, and its migrations."""
