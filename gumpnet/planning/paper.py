"""The `paper` configuration, with the published parameters."""

import json

from gumpnet.config.plans import (
    Augmentation,
    Configuration,
    DetectorPlan,
    EdgePlan,
    FramePlan,
    IterationPlan,
    LevelSetPlan,
    LossPlan,
    OptimizerPlan,
    Schedule,
)
from gumpnet.planning.fingerprint import Fingerprint
from gumpnet.planning.sizes import normalize_weights


def create_paper_configuration(fingerprint: Fingerprint, auto: Configuration) -> Configuration:
    """Create the published configuration for `fingerprint`, with the channels and plane of `auto`."""
    labels = fingerprint.labels
    frame = FramePlan(size_px=512, spacing_mm=None, neighbours_mm=())
    optimizer = OptimizerPlan(
        learning_rate=1e-4, weight_decay=0, warm_up_fraction=0, decay_fraction=25 / 150, max_gradient_norm=None
    )
    schedule = Schedule(epochs=150, steps_per_epoch=None, batch_size=8)
    detector_schedule = Schedule(epochs=200, steps_per_epoch=None, batch_size=16)
    mirror = auto.augmentation.mirror and not labels.has_laterality
    class_weights = normalize_weights({label.name: 1.0 if label.laterality else 2.0 for label in labels.classes})
    return Configuration(
        channels=auto.channels,
        plane=auto.plane,
        start="detector",
        box_gap_mm=None,
        augmentation=Augmentation(
            rotation_deg=15 if mirror else 10,
            scale_change=0,
            mirror=mirror,
            elastic=0,
            scanner=False,
            bias_field=0,
            ct_anatomy=False,
            thickest_slice_mm=0,
            coarsest_pixel_mm=0,
            metal_rate=0,
        ),
        detector=DetectorPlan(
            architecture="yolov8s",
            frame=frame,
            confidence=0.5,
            tracking=None,
            share_of_minutes=0.25,
            optimiser=OptimizerPlan(
                learning_rate=1e-3, weight_decay=0.02, warm_up_fraction=0.03, decay_fraction=0.7, max_gradient_norm=10
            ),
            cpu=detector_schedule,
            gpu=detector_schedule,
        ),
        atlases=None,
        levelset=LevelSetPlan(
            frame=frame,
            unit_px=512,
            narrow_band=False,
            edge=EdgePlan(
                widths=(32, 64, 128, 256, 512),
                stem_stride=1,
                design="elaborate",
                rectifier="relu",
                gamma=1,
                learn_gamma=False,
                per_class=False,
            ),
            iteration=IterationPlan(
                widths=(16, 32, 64, 128, 256), stem_stride=1, steps=3, sees_phi_and_g=False, relaxation=False
            ),
            loss=LossPlan(
                k=1500,
                bce_weight=10,
                dice_weight=1,
                lsf_weight=0.01,
                class_weights=class_weights,
                earlier_steps_weight=0,
                edge_weight=0,
            ),
            patch_px=None,
            box_shift_px=10,
            wrong_box_rate=0,
            box_start_rate=1,
            crop_margin_px=32,
            optimiser=optimizer,
            cpu=schedule,
            gpu=schedule,
        ),
        clean_up={},
        reasons={
            "all": "All parameters follow sections 3.4 and 4.2 of the GUMP-Net paper, except those listed here.",
            "channels": f"The paper specifies no intensity window, so auto's is used. {auto.reasons['channels']}",
            "plane": auto.reasons["plane"],
            "augmentation": "mirror=true and rotation_deg=15 are the paper's ankle settings: no class has laterality."
            if mirror
            else "mirror=false and rotation_deg=10 are the paper's pelvis settings: flips could swap left and right.",
            "detector.optimiser": "The paper specifies no optimizer. method=adamw and learning_rate=0.001 are used, "
            "with warm-up and decay.",
            "levelset.unit_px": "The paper specifies no unit for phi. With unit_px=512 (the input size), loss.k=1500 "
            "gives a sigmoid about one pixel wide.",
            "levelset.loss.class_weights": f"class_weights={json.dumps(class_weights)}: a class without "
            "laterality has twice the weight of the others, as the sacrum has in the paper.",
        },
    )
