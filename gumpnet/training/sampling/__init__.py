"""Training batches for each stage."""
