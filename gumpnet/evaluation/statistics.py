"""Statistics over cases: means with confidence intervals, volume agreement and paired differences."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from gumpnet.data.labels import LabelClass
from gumpnet.evaluation.metrics import SCORES, pair_scores
from gumpnet.evaluation.summary import Summary, get_summary_key

_OVERALL_NAME = "mean of classes"
AVERAGED_METRICS = (*SCORES, "surface_dice")
COMPARED_METRICS = ("Dice", "surface_dice", "HD95", "ASSD")
RESAMPLE_COUNT = 5000


@dataclass(frozen=True)
class Estimate:
    """A statistic over cases. A field that cannot be computed from so few cases is NaN."""

    cases: int
    value: float
    low: float = math.nan
    high: float = math.nan
    """The bounds of the 95% confidence interval."""
    sd: float = math.nan
    median: float = math.nan


@dataclass(frozen=True)
class Difference:
    """A paired comparison: both means, the counts of higher and lower cases, and the Wilcoxon p-value."""

    first: float
    second: float
    gain: Estimate
    """First minus second."""
    higher: int
    lower: int
    p: float


def _get_overall_name(class_names: Collection[str]) -> str:
    """Return the name of the row that averages the classes, which is none of `class_names`."""
    name = _OVERALL_NAME
    while name in class_names:
        name += " (overall)"
    return name


def get_metric_values(summary: Summary, key: str, classes: Sequence[LabelClass]) -> np.ndarray:
    """Return the metric `key` of `summary` as a (case, class) array, with NaN where neither mask has the class."""
    return np.array([[case.get_all_metrics(label).get(key, math.nan) for label in classes] for case in summary.cases])


def _bootstrap_pooled_ratio(numerators: np.ndarray, denominators: np.ndarray) -> tuple[float, float, float]:
    """Return the mean over classes of the ratio of sums over cases, and its percentile bootstrap interval."""
    case_count = len(numerators)
    resample_counts = np.random.default_rng(0).multinomial(
        case_count, np.full(case_count, 1 / case_count), RESAMPLE_COUNT
    )
    weights = np.vstack([np.ones(case_count), resample_counts])
    numerator_sums, denominator_sums = weights @ numerators, weights @ denominators
    value, *resampled = _average_rows(
        np.divide(
            numerator_sums, denominator_sums, out=np.full_like(numerator_sums, np.nan), where=denominator_sums > 0
        )
    )
    if np.count_nonzero(denominators.any(axis=1)) < 2:
        return float(value), math.nan, math.nan
    low, high = np.nanpercentile(resampled, [2.5, 97.5]).tolist()
    return float(value), low, high


def _average_rows(values: np.ndarray) -> np.ndarray:
    return np.ma.masked_invalid(values).mean(axis=1).filled(np.nan)


def estimate_mean(values: np.ndarray) -> Estimate:
    """Estimate the mean of the class means of the (case, class) array `values`, as nnU-Net does.

    The standard deviation and median are those of the case means.
    """
    values = values[~np.isnan(values).all(axis=1)]
    if not len(values):
        return Estimate(0, math.nan)
    by_case, is_valid = _average_rows(values), ~np.isnan(values)
    sd = float(by_case.std(ddof=1)) if len(values) > 1 else math.nan
    return Estimate(
        len(values), *_bootstrap_pooled_ratio(np.nan_to_num(values), is_valid), sd, float(np.median(by_case))
    )


def _estimate_ratio(numerators: np.ndarray, denominators: np.ndarray) -> Estimate:
    return Estimate(
        int(np.count_nonzero(denominators > 0)),
        *_bootstrap_pooled_ratio(np.nan_to_num(numerators), np.nan_to_num(denominators)),
    )


def compute_intraclass_correlation(pairs: np.ndarray) -> float:
    """Return ICC(2,1), the two-way absolute agreement of single measures, of the (case, 2) array `pairs`."""
    case_count = len(pairs)
    if case_count < 3 or not np.ptp(pairs):
        return math.nan
    between_cases, differences = 2 * pairs.mean(axis=1).var(ddof=1), pairs[:, 0] - pairs[:, 1]
    residual, between_raters = differences.var(ddof=1) / 2, case_count * differences.mean() ** 2 / 2
    return float((between_cases - residual) / (between_cases + residual + 2 * (between_raters - residual) / case_count))


def get_volume_pairs_ml(summary: Summary, label: LabelClass) -> np.ndarray:
    """Return the reference and predicted volume of `label` for each case in which either mask has it."""
    pairs = np.hstack([get_metric_values(summary, key, [label]) for key in ("reference_ml", "predicted_ml")])
    return pairs[~np.isnan(pairs[:, 0])]


def _compute_class_estimates(summary: Summary, label: LabelClass) -> dict[str, Estimate]:
    keys = ("lesions", "lesions_found", "predicted_lesions", "false_lesions")
    lesions, detected, predicted, false_positives = (get_metric_values(summary, key, [label]) for key in keys)
    is_labelled = [get_summary_key(label) not in case.unlabelled_keys for case in summary.cases]
    pairs_ml = get_volume_pairs_ml(summary, label)
    bias = estimate_mean(np.diff(pairs_ml, axis=1))
    return {key: estimate_mean(get_metric_values(summary, key, [label])) for key in AVERAGED_METRICS} | {
        "lesion_recall": _estimate_ratio(detected, lesions),
        "lesion_precision": _estimate_ratio(predicted - false_positives, predicted),
        "false_lesions": estimate_mean(np.nan_to_num(false_positives[is_labelled])),
        "reference_ml": estimate_mean(pairs_ml[:, :1]),
        "volume_bias_ml": bias,
        "lower_limit_ml": Estimate(bias.cases, bias.value - 1.96 * bias.sd),
        "upper_limit_ml": Estimate(bias.cases, bias.value + 1.96 * bias.sd),
        "volume_icc": Estimate(bias.cases, compute_intraclass_correlation(pairs_ml)),
    }


def compute_estimates(summary: Summary) -> dict[str, dict[str, Estimate]]:
    """Return the estimates of `summary` by class name and measure. The last entry is the mean of the classes."""
    classes = summary.labels.classes
    overall = {key: estimate_mean(get_metric_values(summary, key, classes)) for key in AVERAGED_METRICS}
    by_class = {label.name: _compute_class_estimates(summary, label) for label in classes}
    return by_class | {_get_overall_name(by_class): overall}


def compute_case_means(summary: Summary, key: str) -> np.ndarray:
    """Return the mean over classes of the metric `key` for each case of `summary`."""
    return _average_rows(get_metric_values(summary, key, summary.labels.classes))


def _compute_difference(first: np.ndarray, second: np.ndarray) -> Difference:
    from scipy.stats import wilcoxon

    gains = first - second
    by_case = _average_rows(gains)
    changes = by_case[np.abs(by_case) > 0]
    return Difference(
        first=estimate_mean(first).value,
        second=estimate_mean(second).value,
        gain=estimate_mean(gains),
        higher=int(np.count_nonzero(changes > 0)),
        lower=int(np.count_nonzero(changes < 0)),
        p=float(wilcoxon(changes).pvalue) if len(changes) > 1 else math.nan,
    )


def compute_differences(first: Summary, second: Summary) -> dict[str, dict[str, Difference]]:
    """Compare `first` and `second` by class name and measure. The last entry is the mean of the classes.

    Both must have the same classes and cases, in the same order. A case counts for a class if either has a score.
    """
    classes, names = first.labels.classes, first.labels.names
    paired = {
        key: pair_scores(get_metric_values(first, key, classes), get_metric_values(second, key, classes), key)
        for key in COMPARED_METRICS
    }
    columns = {name: slice(n, n + 1) for n, name in enumerate(names)} | {_get_overall_name(names): slice(None)}
    return {
        name: {key: _compute_difference(a[:, selected], b[:, selected]) for key, (a, b) in paired.items()}
        for name, selected in columns.items()
    }
