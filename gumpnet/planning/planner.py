"""The planner, which derives the `auto` and `paper` configurations from a dataset fingerprint."""

import math
from collections.abc import Sequence
from typing import get_args

import numpy as np

from gumpnet.config.plans import (
    MIN_MAX_CHANNEL_NAME,
    RGB_CHANNEL_NAME,
    RGB_WINDOW,
    AtlasPlan,
    Augmentation,
    Channel,
    Configuration,
    DenseYoloPlan,
    DetectorPlan,
    EdgePlan,
    FramePlan,
    IterationPlan,
    LevelSetPlan,
    LossPlan,
    OptimizerPlan,
    Plans,
    PostprocessingPlan,
    Stage,
)
from gumpnet.data.metadata import is_unscaled
from gumpnet.files import hash_values
from gumpnet.imaging.slice_transform import SIZE_STEP_PX, round_up
from gumpnet.planning.fingerprint import Fingerprint
from gumpnet.planning.laterality import plan_mirroring
from gumpnet.planning.paper import create_paper_configuration
from gumpnet.planning.rationale import explain_configuration
from gumpnet.planning.schedules import Workload
from gumpnet.planning.shared_level_sets import plan_shared_level_sets
from gumpnet.planning.sizes import DatasetSizes, normalize_weights, round_significant

_MAX_ATLAS_CASE_COUNT = 8
_MAX_SOLID_COMPONENT_COUNT = 4
# Only a long run gains more from a larger network than from more steps.
_LONG_RUN_MINUTES = 20
# Simulated implants have human sizes, and would cover a scan with finer pixels.
_MIN_CLINICAL_PIXEL_MM = 0.1


def _measure_class_intensity_range(fingerprint: Fingerprint, index: int) -> tuple[float, float]:
    """Return the range of the typical intensities of all classes in the channel `index`."""
    intensities_by_class = (
        [entry.intensity[index] for entry in fingerprint.get_class_fingerprints(class_name) if entry.intensity]
        for class_name in fingerprint.labels.names
    )
    ranges = np.array(
        [np.median(percentiles, axis=0) for percentiles in intensities_by_class if percentiles] or [np.arange(2.0)]
    )
    return float(ranges.min()), float(ranges.max())


def _plan_channel(fingerprint: Fingerprint, index: int, is_ct: bool) -> Channel:
    """Plan the normalization of the channel `index`, which its name selects as in nnU-Net."""
    name = fingerprint.channel_names[index]
    if name.strip().casefold() == RGB_CHANNEL_NAME:
        return Channel(name=name, window_hu=None, window=RGB_WINDOW, highlights="clip")
    if name.strip().casefold() == MIN_MAX_CHANNEL_NAME:
        return Channel(name=name, window_hu=None, window=None, percentiles=(0, 100), highlights="clip")
    if not (is_ct or is_unscaled(name)):
        return Channel(name=name, window_hu=None, window=None, highlights="compress")
    low, high = _measure_class_intensity_range(fingerprint, index)
    if is_ct:
        margin = max(0.15 * (high - low), 100)
        return Channel(name=name, window_hu=(round(low - margin), round(high + margin)), window=None, highlights="clip")
    margin = high - low or max(abs(high), 1)
    return Channel(name=name, window_hu=None, window=(low - margin, high + margin), highlights="compress")


def _plan_frame(sizes: DatasetSizes, pixel_mm: float, offsets_mm: Sequence[float]) -> FramePlan:
    """Plan an input with context slices at plus and minus each of `offsets_mm`, without duplicate slices."""
    # Rounded up, so that the typical scan still fits the frame: to micrometres, or else to three significant digits.
    steps_per_mm = 1000 if pixel_mm >= 0.02 else 10 ** (2 - math.floor(math.log10(pixel_mm)))
    spacing_mm = math.ceil(pixel_mm * steps_per_mm - 0.01) / steps_per_mm
    steps = {max(1, round(mm / sizes.slice_mm)) for mm in offsets_mm if sizes.is_3d}
    return FramePlan(
        size_px=min(max(round_up(round(sizes.width_mm / spacing_mm), SIZE_STEP_PX), 2 * SIZE_STEP_PX), 512),
        spacing_mm=spacing_mm,
        neighbours_mm=tuple(
            sorted(sign * round_significant(step * sizes.slice_mm) for step in steps for sign in (-1, 1))
        ),
    )


def _plan_frames(sizes: DatasetSizes) -> tuple[FramePlan, FramePlan]:
    """Return the input plans of the detector and of the level set stage."""
    fine_mm = max(sizes.native_pixel_mm, min(sizes.width_mm / 512, sizes.min_thickness_mm / 8))
    coarse_mm = max(fine_mm, min(sizes.width_mm / 128, sizes.min_thickness_mm / 5))
    nearest_mm = max(sizes.slice_mm, coarse_mm)
    farthest_mm = max(sizes.length_mm / 5, nearest_mm)
    context_mm = np.geomspace(nearest_mm, farthest_mm, 1 + min(2, int(math.log(farthest_mm / nearest_mm, 2.5))))
    fine_context_mm = [mm for mm in (2 * fine_mm, 6 * fine_mm) if max(mm, sizes.slice_mm) < sizes.min_thickness_mm]
    return _plan_frame(sizes, coarse_mm, context_mm.tolist()), _plan_frame(sizes, fine_mm, fine_context_mm)


def _plan_optimizer(learning_rate: float) -> OptimizerPlan:
    return OptimizerPlan(
        method="muon",
        learning_rate=learning_rate,
        weight_decay=0.05,
        warm_up_fraction=0.03,
        decay_fraction=0.9,
        max_gradient_norm=2,
    )


def _widen_for_classes(widths: tuple[int, ...], class_count: int) -> tuple[int, ...]:
    return tuple(max(width, min(round_up(2 * class_count, 8), 64)) for width in widths)


def _plan_detector(sizes: DatasetSizes, frame: FramePlan, workload: Workload) -> DetectorPlan:
    assert frame.spacing_mm
    patch_px = min(
        max(round_up(2 * sizes.max_component_width_mm / frame.spacing_mm, SIZE_STEP_PX), 64), 128, frame.size_px
    )
    architecture = DenseYoloPlan(
        widths=_widen_for_classes((16, 32, 64, 96), len(sizes.classes)),
        stem_stride=2,
        patch_px=patch_px,
        slice_step_mm=round_significant(min(frame.spacing_mm, sizes.min_component_length_mm / 10)),
        box_loss_weight=0.02,
    )
    return DetectorPlan(
        architecture=architecture,
        frame=frame,
        confidence=0.5,
        tracking=None,
        share_of_minutes=workload.detector_fraction,
        optimiser=_plan_optimizer(0.014),
        **workload.plan_schedules("detector", 8 if patch_px <= 96 else 4, patch_px),
    )


def _plan_level_sets(
    sizes: DatasetSizes, frame: FramePlan, workload: Workload, shared_by: tuple[tuple[str, ...], ...]
) -> LevelSetPlan:
    level_set_count, is_long = workload.level_set_count, workload.get_stage_minutes("levelset") >= _LONG_RUN_MINUTES
    return LevelSetPlan(
        frame=frame,
        unit_px=4 if frame.size_px <= 128 else 8,
        narrow_band=True,
        edge=EdgePlan(
            widths=_widen_for_classes((32, 48, 64, 96) if is_long else (24, 48, 64), level_set_count),
            stem_stride=2,
            design="elaborate",
            rectifier="softplus",
            gamma=1,
            learn_gamma=False,
            per_class=True,
        ),
        iteration=IterationPlan(
            widths=_widen_for_classes((16,), level_set_count),
            stem_stride=2,
            steps=2,
            sees_phi_and_g=True,
            relaxation=True,
        ),
        loss=LossPlan(
            k=8,
            bce_weight=3,
            dice_weight=1,
            lsf_weight=0,
            class_weights=normalize_weights(dict.fromkeys(sizes.classes, 1)),
            earlier_steps_weight=0.25,
            edge_weight=0,
        ),
        patch_px=64,
        box_shift_px=max(2, round(frame.size_px * 10 / 512)),
        wrong_box_rate=0.1,
        box_start_rate=0.15,
        crop_margin_px=max(6, frame.size_px // 64),
        shared_by=shared_by,
        optimiser=_plan_optimizer(0.01),
        **workload.plan_schedules("levelset", 8, 64, cost=1.35 if is_long else 1),
    )


def _plan_augmentation(sizes: DatasetSizes, mirror: bool, is_ct: list[bool]) -> Augmentation:
    is_texture = (
        all(class_sizes.component_count > _MAX_SOLID_COMPONENT_COUNT for class_sizes in sizes.classes.values())
        and not sizes.is_3d
    )
    return Augmentation(
        rotation_deg=180 if is_texture else 15,
        scale_change=0.2,
        mirror=mirror,
        elastic=0.06,
        scanner=True,
        bias_field=0 if any(is_ct) else 0.2,
        ct_anatomy=all(is_ct),
        thickest_slice_mm=round_significant(sizes.min_component_length_mm / 25),
        coarsest_pixel_mm=round_significant(sizes.min_thickness_mm / 5),
        metal_rate=0.1 if all(is_ct) and sizes.native_pixel_mm >= _MIN_CLINICAL_PIXEL_MM else 0,
    )


def _plan_atlases(sizes: DatasetSizes, is_ct: list[bool]) -> AtlasPlan | None:
    solid_classes = tuple(
        name for name, class_sizes in sizes.classes.items() if class_sizes.component_count <= _MAX_SOLID_COMPONENT_COUNT
    )
    if not solid_classes:
        return None
    return AtlasPlan(
        most_cases=_MAX_ATLAS_CASE_COUNT, classes=solid_classes, trial_steps=400, without_trial=not all(is_ct)
    )


def _plan_postprocessing(sizes: DatasetSizes) -> dict[str, PostprocessingPlan]:
    return {
        name: PostprocessingPlan(
            smaller_than_ml=round_significant(0.05 * class_sizes.component_ml),
            farther_than_mm=round_significant(
                0.3 * max(class_sizes.component_width_mm, class_sizes.component_length_mm)
            ),
            thinner_than_mm=round_significant(class_sizes.component_length_mm / 35),
            alone_under_ml=round_significant(0.05 * class_sizes.min_volume_ml),
        )
        for name, class_sizes in sizes.classes.items()
        if class_sizes.component_count <= _MAX_SOLID_COMPONENT_COUNT
    }


def _create_auto_configuration(fingerprint: Fingerprint, is_ct: list[bool]) -> Configuration:
    sizes = DatasetSizes(fingerprint)
    mirror, mirror_reason = plan_mirroring(fingerprint)
    coarse, fine = _plan_frames(sizes)
    shared_by = plan_shared_level_sets(fingerprint)
    workload = Workload.from_fingerprint(fingerprint, sizes, coarse, fine, len(shared_by or sizes.classes))
    configuration = Configuration(
        channels=tuple(_plan_channel(fingerprint, index, ct) for index, ct in enumerate(is_ct)),
        plane=sizes.plane,
        start="detector",
        box_gap_mm=round_significant(
            min(
                class_sizes.component_width_mm / 4 * (class_sizes.component_count <= _MAX_SOLID_COMPONENT_COUNT)
                for class_sizes in sizes.classes.values()
            )
        ),
        augmentation=_plan_augmentation(sizes, mirror, is_ct),
        detector=_plan_detector(sizes, coarse, workload),
        atlases=_plan_atlases(sizes, is_ct),
        levelset=_plan_level_sets(sizes, fine, workload, shared_by),
        clean_up={} if fingerprint.labels.has_overlap else _plan_postprocessing(sizes),
    )
    reasons = explain_configuration(configuration, sizes, workload, mirror_reason)
    return configuration.model_copy(update={"reasons": reasons})


def create_plans(dataset: str, fingerprint: Fingerprint, is_ct: list[bool]) -> Plans:
    """Create the plans of `dataset` from its `fingerprint`. `is_ct` has one entry for each channel."""
    auto = _create_auto_configuration(fingerprint, is_ct)
    configurations = {"auto": auto, "paper": create_paper_configuration(fingerprint, auto)}
    return Plans(
        dataset=dataset,
        labels=fingerprint.labels,
        configurations=configurations,
        as_planned=hash_values(configurations),
    )


def copy_network_plans(plans: Plans, name: str, other: Configuration) -> Plans:
    """Return `plans` with the networks of `other` in the configuration `name`, so that its weights can be loaded.

    The returned plans count as edited.
    """
    current = plans.configurations[name]
    loss = other.levelset.loss.model_copy(update={"class_weights": current.levelset.loss.class_weights})
    shared_by = current.levelset.shared_by if other.has_coarse_masks else ()
    replaced_keys = (*get_args(Stage), "schedules")
    retained_reasons = {key: reason for key, reason in current.reasons.items() if not key.startswith(replaced_keys)}
    changes = {
        "start": other.start,
        "detector": other.detector,
        "atlases": current.atlases if other.has_coarse_masks else None,
        "levelset": other.levelset.model_copy(update={"loss": loss, "shared_by": shared_by}),
        "reasons": retained_reasons | {stage: f"{stage} is copied from the --like model." for stage in get_args(Stage)},
    }
    return plans.model_copy(
        update={"configurations": plans.configurations | {name: current.model_copy(update=changes)}}
    )
