"""The logistic function, which avoids the 0.2 s import of scipy.special."""

import numpy as np


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Return the logistic function of `logits`."""
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-logits)))
