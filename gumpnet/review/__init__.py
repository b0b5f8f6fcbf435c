"""The review page: a local web application to label scans, correct and approve masks, and train on them."""
