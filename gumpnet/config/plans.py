"""The schema of plans.json, the editable file that holds every parameter of a model."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from gumpnet.config.migrations import PLANS_VERSION, hash_configuration, migrate_plans
from gumpnet.data.labels import Labels
from gumpnet.files import Document, Record, hash_values
from gumpnet.imaging.orientation import CanonicalOrientation, Plane
from gumpnet.imaging.slice_transform import MAX_SIZE_PX, SIZE_STEP_PX, SliceTransform

Stage = Literal["detector", "levelset"]
"""A trained network of a model. Adding one also takes an entry in `STAGE_SIGNATURES` and in `GRAPH_CLASSES`."""
RGB_CHANNEL_NAME, MIN_MAX_CHANNEL_NAME = "rgb_to_0_1", "rescale_to_0_1"
"""nnU-Net's names for a channel that is divided by 255, and for one that is scaled between each scan's extremes."""
RGB_WINDOW = (0.0, 255.0)
_STAGES_BY_START: dict[str, tuple[Stage, ...]] = {"detector": ("detector", "levelset"), "loose": ("levelset",)}


def _validate_ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] >= pair[1]:
        raise ValueError(f"the first value must be below the second, but the interval is {list(pair)}")
    return pair


Fraction = Annotated[float, Field(ge=0, le=1)]
Percent = Annotated[float, Field(ge=0, le=100)]
SizePx = Annotated[int, Field(ge=SIZE_STEP_PX, le=MAX_SIZE_PX, multiple_of=SIZE_STEP_PX)]
Interval = Annotated[tuple[float, float], AfterValidator(_validate_ascending)]
DirectoryName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class Channel(Record):
    """The intensity normalization of one input channel."""

    name: str
    window_hu: Interval | None
    window: Interval | None
    """A fixed intensity window (`window_hu` for CT). If both are None, each scan is scaled by its `percentiles`."""
    percentiles: Annotated[tuple[Percent, Percent], AfterValidator(_validate_ascending)] = (0.5, 99.5)
    highlights: Literal["clip", "compress"]
    """How intensities above the window are mapped."""


class FramePlan(Record):
    """The size, pixel spacing and context slice offsets of a network's input."""

    size_px: SizePx
    spacing_mm: PositiveFloat | None
    neighbours_mm: tuple[float, ...]

    def create_transform(self, orientation: CanonicalOrientation) -> SliceTransform:
        """Create the transform from native slices in `orientation` to the network's input."""
        return SliceTransform.from_native_shape(
            orientation.shape[1:], orientation.spacing_mm[1:], self.size_px, self.spacing_mm
        )


class Schedule(Record):
    """The length and batch size of the training of one stage."""

    epochs: PositiveInt
    steps_per_epoch: PositiveInt | None
    """None means one step for each batch of training slices."""
    batch_size: PositiveInt

    def get_steps_per_epoch(self, slice_count: int) -> int:
        """Return `steps_per_epoch`, or if that is None the number of batches in `slice_count` slices."""
        return self.steps_per_epoch or -(-slice_count // self.batch_size)


class OptimizerPlan(Record):
    """The optimizer and its learning rate schedule."""

    method: Literal["adamw", "muon"] = "adamw"
    learning_rate: PositiveFloat
    weight_decay: NonNegativeFloat
    warm_up_fraction: Fraction
    decay_fraction: Fraction
    max_gradient_norm: PositiveFloat | None


class Augmentation(Record):
    """The spatial and intensity augmentation of training samples."""

    rotation_deg: Annotated[float, Field(ge=0, le=180)]
    scale_change: Annotated[float, Field(ge=0, le=0.5)]
    mirror: bool
    elastic: Annotated[float, Field(ge=0, le=0.2)]
    """The maximum random displacement, as a fraction of the patch size."""
    scanner: bool
    bias_field: Fraction
    ct_anatomy: bool
    thickest_slice_mm: NonNegativeFloat
    coarsest_pixel_mm: NonNegativeFloat
    metal_rate: Fraction


class StagePlan(Record):
    """The parameters that every stage has."""

    frame: FramePlan
    optimiser: OptimizerPlan
    cpu: Schedule
    gpu: Schedule


class Tracking(Record):
    """The linking and filtering of detected boxes across slices."""

    slice_step_mm: NonNegativeFloat
    weakest_confidence: Fraction
    longest_gap_mm: NonNegativeFloat
    shortest_track_mm: NonNegativeFloat
    fewest_sure_boxes: PositiveInt
    longest_span_mm: PositiveFloat | None = None


class UNetPlan(Record):
    """The channel count of each level of a U-Net, and the stride of its stem."""

    widths: tuple[PositiveInt, ...] = Field(min_length=1)
    stem_stride: Literal[1, 2, 4]

    @property
    def stride_px(self) -> int:
        """The downsampling factor of the coarsest level."""
        return int(self.stem_stride * 2 ** (len(self.widths) - 1))

    @model_validator(mode="after")
    def _validate_stride(self) -> Self:
        if self.stride_px > SIZE_STEP_PX:
            raise ValueError(f"too many widths: the total stride is {self.stride_px}, above the maximum {SIZE_STEP_PX}")
        return self


class DenseYoloPlan(UNetPlan):
    """A YOLO whose neck upsamples to its first level, where a second head predicts coarse masks."""

    patch_px: SizePx
    slice_step_mm: NonNegativeFloat
    box_loss_weight: PositiveFloat


class DetectorPlan(StagePlan):
    """The object detection module."""

    architecture: Annotated[str, Field(pattern=r"^yolo(v8|11|26)[nsmlx]$")] | DenseYoloPlan
    confidence: Fraction
    tracking: Tracking | None
    share_of_minutes: Annotated[float, Field(gt=0, lt=1)]

    @property
    def dense(self) -> DenseYoloPlan | None:
        """The architecture if it predicts coarse masks, or None for a stock YOLO."""
        return None if isinstance(self.architecture, str) else self.architecture

    @model_validator(mode="after")
    def _validate_tracking(self) -> Self:
        if self.dense and self.tracking:
            raise ValueError("tracking requires an architecture without coarse masks. Set tracking to null.")
        return self


class EdgePlan(UNetPlan):
    """The edge detector module, which predicts the edge function g."""

    design: Literal["elaborate", "simple"]
    rectifier: Literal["relu", "softplus"]
    gamma: NonNegativeFloat
    learn_gamma: bool
    per_class: bool
    """Whether each class has its own g, with thresholds that depend on that class's initialization."""


class IterationPlan(UNetPlan):
    """The iteration module, which evolves the level sets."""

    steps: PositiveInt
    sees_phi_and_g: bool
    relaxation: bool
    """Whether each step also moves a contour a learned fraction of the way to the edge in its class's g."""


class LossPlan(Record):
    """The terms and weights of the level set loss."""

    k: PositiveFloat
    bce_weight: NonNegativeFloat
    dice_weight: NonNegativeFloat
    lsf_weight: NonNegativeFloat
    class_weights: dict[str, PositiveFloat]
    earlier_steps_weight: NonNegativeFloat
    edge_weight: NonNegativeFloat


class LevelSetPlan(StagePlan):
    """The level set stage: the edge detector module, the iteration module and their training."""

    unit_px: PositiveFloat
    narrow_band: bool
    edge: EdgePlan
    iteration: IterationPlan
    loss: LossPlan
    patch_px: SizePx | None
    box_shift_px: NonNegativeFloat
    wrong_box_rate: Fraction
    box_start_rate: Fraction
    """With coarse masks, the fraction of samples that are initialized from boxes, as user corrections are."""
    crop_margin_px: PositiveInt | None
    shared_by: tuple[Annotated[tuple[str, ...], Field(min_length=1)], ...] = Field(
        default=(), exclude_if=lambda groups: not groups
    )
    """For each level set, the classes that share it. If empty, each class has its own level set."""

    def get_level_set_indices(self, labels: Labels) -> list[int]:
        """Return the index of the level set of each class in `labels`."""
        indices_by_name = {name: index for index, names in enumerate(self.shared_by) for name in names}
        return [indices_by_name.get(name, index) for index, name in enumerate(labels.names)]

    def count_level_sets(self, labels: Labels) -> int:
        """Return the number of level sets for the classes in `labels`."""
        return len(self.shared_by or labels.classes)

    @model_validator(mode="after")
    def _validate_relaxation(self) -> Self:
        if self.iteration.relaxation and not self.edge.per_class:
            raise ValueError("iteration.relaxation=true requires edge.per_class=true")
        return self


class PostprocessingPlan(Record):
    """The post-processing of one class.

    A connected component is removed only if it is small, and either thin or far from the large components of its class.
    """

    smaller_than_ml: NonNegativeFloat
    farther_than_mm: NonNegativeFloat
    thinner_than_mm: NonNegativeFloat
    alone_under_ml: NonNegativeFloat = Field(0, exclude_if=lambda ml: not ml)
    """A class with a smaller total volume is removed entirely, unless the scan's border truncates it."""


class AtlasPlan(Record):
    """Initialization from registered atlases: for small datasets, where they beat the detector on a held-out case."""

    most_cases: PositiveInt
    classes: tuple[str, ...] = Field(min_length=1)
    """The classes that may be initialized from atlases."""
    trial_steps: PositiveInt
    without_trial: bool
    """Whether to use the atlases if no case can be held out for the comparison."""


class Configuration(Record):
    """All parameters of one model, and the planner's reason for each."""

    channels: tuple[Channel, ...] = Field(min_length=1)
    plane: Plane
    start: Literal["detector", "loose"]
    box_gap_mm: NonNegativeFloat | None
    augmentation: Augmentation
    detector: DetectorPlan
    atlases: AtlasPlan | None
    levelset: LevelSetPlan
    clean_up: dict[str, PostprocessingPlan]
    reasons: dict[str, str] = Field(default_factory=dict)

    @property
    def stages(self) -> list[Stage]:
        """The stages of the model, in the order in which they are trained and run."""
        return list(_STAGES_BY_START[self.start])

    @property
    def is_ct(self) -> list[bool]:
        """Whether each channel is in Hounsfield units."""
        return [channel.window_hu is not None for channel in self.channels]

    @property
    def has_coarse_masks(self) -> bool:
        """Whether the model has a detector that predicts coarse masks."""
        return self.start == "detector" and self.detector.dense is not None

    def get_stage_plan(self, stage: Stage) -> StagePlan:
        """Return the plan of `stage`."""
        return {"detector": self.detector, "levelset": self.levelset}[stage]

    def count_input_channels(self, stage: Stage) -> int:
        """Return the number of image channels that `stage` receives, including those of context slices."""
        return len(self.channels) * (1 + len(self.get_stage_plan(stage).frame.neighbours_mm))

    def compute_hash(self, stage: Stage | None = None) -> str:
        """Hash the parameters that affect `stage`, or the whole model if `stage` is None. Reasons are excluded."""
        return hash_configuration(self.model_dump(mode="json"), stage)

    def validate_classes(self, labels: Labels) -> None:
        """Raise ValueError if a parameter is inconsistent with the classes in `labels`."""
        if set(self.levelset.loss.class_weights) != set(labels.names):
            raise ValueError(f"levelset.loss.class_weights must name exactly the classes {labels.names}")
        if shared_names := [name for names in self.levelset.shared_by for name in names]:
            if sorted(shared_names) != sorted(labels.names):
                raise ValueError(f"levelset.shared_by must name each of the classes {labels.names} once")
            if labels.has_overlap or not (self.levelset.narrow_band and self.start == "detector"):
                raise ValueError('shared_by requires narrow_band=true, start="detector" and no overlapping classes')
        if not set(self.clean_up) <= set(labels.names):
            raise ValueError(f"clean_up may name only the classes {labels.names}")
        if self.atlases and not (self.has_coarse_masks and set(self.atlases.classes) <= set(labels.names)):
            raise ValueError(f"atlases need a detector with coarse masks, and may name only the classes {labels.names}")
        if labels.has_overlap and (self.clean_up or (self.augmentation.mirror and labels.has_laterality)):
            raise ValueError("overlapping regions require clean_up={}, and mirror=false if they have laterality")
        contralateral_classes = labels.get_contralateral_classes()
        for index, label in enumerate(labels.classes):
            if self.augmentation.mirror and label.laterality and index not in contralateral_classes:
                raise ValueError(f'augmentation.mirror=true requires a contralateral class for "{label.name}"')


def normalize_configuration(configuration: dict[str, Any]) -> dict[str, Any]:
    """Validate `configuration` and return it in its serialized form, with defaults filled in."""
    return Configuration.model_validate(configuration).model_dump(mode="json")


class Plans(Document):
    """The content of plans.json: a dataset's labels and its configurations by name."""

    format_version: int = PLANS_VERSION
    dataset: str
    labels: Labels
    configurations: dict[DirectoryName, Configuration]
    as_planned: str = ""
    """The hash of the configurations as the planner wrote them, which is used to detect edits."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_format(cls, content: Any) -> Any:
        return migrate_plans(content, normalize_configuration)

    @model_validator(mode="after")
    def _validate_configurations(self) -> Self:
        for configuration in self.configurations.values():
            configuration.validate_classes(self.labels)
        return self

    @property
    def is_edited(self) -> bool:
        """Whether the configurations differ from those that the planner wrote."""
        return hash_values(self.configurations) != self.as_planned

    def has_same_parameters(self, other: Plans) -> bool:
        """Return whether these plans equal `other` apart from the reasons, which do not affect a model."""
        excluded: dict[str, Any] = {"as_planned": True, "configurations": {"__all__": {"reasons"}}}
        return self.model_dump(exclude=excluded) == other.model_dump(exclude=excluded)
