"""Raw datasets: labels, cross-validation splits, and the layouts that can be imported."""
