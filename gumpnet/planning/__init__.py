"""Dataset fingerprinting and planning: from a raw dataset to plans.json and a preprocessed cache."""
