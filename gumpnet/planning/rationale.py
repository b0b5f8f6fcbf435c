"""The reasons in plans.json: why the planner chose each value of the `auto` configuration."""

import json

from gumpnet.config.plans import Configuration
from gumpnet.planning.schedules import Workload
from gumpnet.planning.sizes import DatasetSizes


def explain_configuration(
    configuration: Configuration, sizes: DatasetSizes, workload: Workload, mirror_reason: str
) -> dict[str, str]:
    """Return the reason for each parameter of `configuration`, which was planned from `sizes` and `workload`."""
    values = configuration.model_dump(mode="json")

    def format_values(prefix: str, *names: str) -> str:
        """Format the parameters `names` under the dotted path `prefix` as name=value, with JSON values."""
        parent = values
        for key in filter(None, prefix.split(".")):
            parent = parent[key]
        return ", ".join(f"{name}={json.dumps(parent[name])}" for name in names)

    windows = "; ".join(
        f"channels[{index}]: " + ", ".join(f"{key}={json.dumps(channel[key])}" for key in ("window_hu", "window"))
        for index, channel in enumerate(values["channels"])
    )
    reasons = {
        "channels": f"{windows}. A CT window covers percentiles 0.5 to 99.5 of each class, plus a margin for the "
        "surrounding tissue. Other modalities have no fixed unit, so without a window each scan is scaled by its own "
        "percentiles. Their brighter values are compressed, not clipped, since they may be the target. "
        "rgb_to_0_1 and rescale_to_0_1 are scaled as in nnU-Net.",
        "plane": f"{format_values('', 'plane')}: the plane is axial, unless the scans are 2D or their spacing along "
        "another axis is over 1.5 times the axial spacing.",
        "start": f"{format_values('', 'start')}: the detector needs no user input, and initializes the contours more "
        "accurately than loose boxes do.",
        "box_gap_mm": f"{format_values('', 'box_gap_mm')}: a quarter of the width of the narrowest class, so that two "
        "limbs get two boxes and the parts of one bone get one. It is 0 if a class has many connected components.",
        "augmentation": f"{format_values('augmentation', 'thickest_slice_mm', 'coarsest_pixel_mm')}: 1/25 of the "
        "shortest class and 1/5 of the thinnest. Pose, shape, size, blur, noise, contrast and slice thickness are "
        "varied, since they differ between sites. "
        f"{format_values('augmentation', 'bias_field', 'metal_rate', 'ct_anatomy')}: bias fields are simulated only "
        "without CT; metal, marrow, contrast agent and other body parts only for CT, and metal not for micro-CT.",
        "augmentation.mirror": f"{format_values('augmentation', 'mirror')}: {mirror_reason}",
        "detector.architecture": f"{format_values('detector.architecture', 'patch_px')}: twice the widest connected "
        f"component ({sizes.max_component_width_mm:.3g} mm), up to 128 pixels. The detector predicts coarse masks, "
        "since boxes cannot represent nested, touching or very numerous structures.",
        "detector.frame": f"{format_values('detector.frame', 'spacing_mm')}: the thinnest class "
        f"({sizes.min_thickness_mm:.3g} mm) should span about 5 pixels. "
        f"{format_values('detector.frame', 'neighbours_mm')}: context slices up to a fifth of the scan length "
        f"({sizes.length_mm:.3g} mm) away indicate the position of a slice.",
        "detector.confidence": f"{format_values('detector', 'confidence')}: a box without a coarse mask initializes a "
        "contour only if it is more likely a true than a false positive.",
        "detector.tracking": f"{format_values('detector', 'tracking')}: coarse masks already use context slices.",
        "atlases": f"{format_values('atlases', 'most_cases', 'classes') if configuration.atlases else 'atlases=null'}: "
        "with few training cases a network can overfit their appearance, whereas registration matches shape. Classes "
        "with many scattered connected components are excluded, since they have no consistent position.",
        "levelset.frame": f"{format_values('levelset.frame', 'spacing_mm', 'size_px')}: the median pixel spacing, "
        "increased if the median scan would exceed 512 pixels, as long as the thinnest class spans 8 pixels. "
        f"{format_values('levelset.frame', 'neighbours_mm')}: thin context slices separate structures that touch in "
        "one slice.",
        "levelset.unit_px": f"{format_values('levelset', 'unit_px', 'narrow_band')}: a narrow band makes phi local, "
        "so training converges fast, and the network can run on patches and crops.",
        "levelset.edge": f"{format_values('levelset.edge', 'per_class', 'widths')}: one edge function g per class can "
        "represent the boundary between two classes. The network is narrow enough to train on a CPU.",
        "levelset.iteration": f"{format_values('levelset.iteration', 'steps')}: the initialization is close to the "
        "boundary, so a few small steps along g are enough.",
        "levelset.loss": "class_weights are equal, since all classes are sampled equally often. "
        f"{format_values('levelset.loss', 'earlier_steps_weight')}: deep supervision keeps the first step accurate.",
        "levelset.patch_px": f"{format_values('levelset', 'patch_px')}: patches at the contours skip empty parts of a "
        "slice.",
        "levelset.box_start_rate": f"{format_values('levelset', 'box_start_rate')}: this fraction of the samples is "
        "initialized from boxes, as user corrections are.",
        "levelset.box_shift_px": f"{format_values('levelset', 'box_shift_px')}: the paper's 10 of 512 pixels, scaled "
        "to frame.size_px, and at least 2.",
        "levelset.wrong_box_rate": f"{format_values('levelset', 'wrong_box_rate')}: false positive boxes train the "
        "network to remove contours that contain no structure.",
        "levelset.crop_margin_px": f"{format_values('levelset', 'crop_margin_px')}: with this margin few crops need "
        "expanding.",
        "optimiser": f"{format_values('levelset.optimiser', 'method', 'warm_up_fraction', 'decay_fraction')}: in a "
        "short run Muon converges much faster than AdamW, and warm-up and a long decay suit such a run.",
        "schedules": f"detector.cpu.{format_values('detector.cpu', 'epochs')}, "
        f"levelset.cpu.{format_values('levelset.cpu', 'epochs')}: {workload.megapixels:.3g} million pixels in and "
        f"around the labels get about {workload.core_minutes:.0f} minutes on one core in float32, of which the "
        f"detector gets {workload.detector_fraction:.0%}.",
        "clean_up": f"clean_up lists {len(configuration.clean_up)} of {workload.class_count} classes: post-processing "
        "applies only to classes with few connected components. smaller_than_ml is 5% of the typical component's "
        "volume, farther_than_mm is 30% of its length, and thinner_than_mm is 1/35 of its length, as for a false "
        "positive on one or two slices. alone_under_ml is 5% of the smallest volume of the class in any case.",
    }
    if workload.level_set_count < workload.class_count:
        reasons["levelset.shared_by"] = (
            f"shared_by assigns {workload.class_count} classes to {workload.level_set_count} level sets: each level "
            "set adds computation, so distant classes share one."
        )
    return reasons
