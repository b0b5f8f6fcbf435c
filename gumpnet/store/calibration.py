"""The regression from uncertainty features to a predicted Dice, fitted during validation."""

from collections.abc import Mapping

import numpy as np

from gumpnet.files import Record

# Added to errors and features before taking logarithms, so that tiny values do not dominate.
MIN_ERROR = 0.01


class ValidatedClass(Record):
    """The regression offset and the validation statistics of one class."""

    offset: float
    lowest_predicted_dice: float
    volumes_ml: tuple[float, float]
    """The minimum and maximum predicted volume."""
    is_always_there: bool
    """This field and the previous two describe the uncorrupted validation cases."""


class Calibration(Record):
    """The fitted regression of one fold."""

    weights: dict[str, float]
    """By uncertainty feature."""
    classes: dict[str, ValidatedClass]

    def predict_dice(self, class_name: str, features: Mapping[str, float]) -> float:
        """Predict the Dice of `class_name` from its uncertainty `features`."""
        return predict_dice_from_features(self.classes[class_name].offset, self.weights, features)


def predict_dice_from_features(offset: float, weights: Mapping[str, float], features: Mapping[str, float]) -> float:
    """Predict Dice from `features`, with the log-linear error model given by `offset` and `weights`."""
    log_error = offset + sum(weight * np.log(features[name] + MIN_ERROR) for name, weight in weights.items())
    return float(np.clip(1 + MIN_ERROR - np.exp(log_error), 0, 1))
