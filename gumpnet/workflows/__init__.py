"""End-to-end workflows on directories of scans, and the records of the files that they write."""
