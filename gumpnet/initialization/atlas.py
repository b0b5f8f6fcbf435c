"""Initialization from warped atlases: the joint model segments the scan, and its memberships are the coarse masks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np
import torch

from gumpnet.atlas.hyperparameter_search import DEFAULT_WEIGHTS
from gumpnet.atlas.joint import RegistrationWeights, SegmentationWeights
from gumpnet.atlas.sampling_grids import SamplingGrid
from gumpnet.atlas.scans import Atlas, create_working_scan, to_sampling_grid
from gumpnet.atlas.solver import FUSED_COUNT, EnergyWeights, solve_joint_model
from gumpnet.config.plans import Configuration
from gumpnet.data.labels import Labels
from gumpnet.imaging.io.cases import check_scan
from gumpnet.imaging.orientation import CanonicalOrientation
from gumpnet.imaging.volume import Volume
from gumpnet.initialization.base import Initialization
from gumpnet.initialization.coarse_masks import initialize_from_logits
from gumpnet.networks.ensembles import compute_class_margins
from gumpnet.networks.weights import StateDict, filter_by_prefix

_MIN_MEMBERSHIP = 1e-4


@dataclass(frozen=True)
class AtlasInitializer:
    """Initializes the classes `class_indices` from `atlases`."""

    atlases: Sequence[Atlas]
    """Without their mirror images."""
    configuration: Configuration
    labels: Labels
    class_indices: Sequence[int]
    weights: EnergyWeights = DEFAULT_WEIGHTS

    @property
    def augmented_atlases(self) -> list[Atlas]:
        """The atlases, followed by their mirror images if the configuration allows mirroring."""
        mirrored = (a.create_mirror_image(self.labels) for a in self.atlases if self.configuration.augmentation.mirror)
        return [*self.atlases, *mirrored]

    def initialize(self, channels: Sequence[Volume], previous: Sequence[Initialization]) -> list[Initialization]:
        """Replace the classes `class_indices` in `previous` by the atlas segmentation of `channels`."""
        pairs = zip(previous, self.compute_initializations(channels), strict=True)
        return [initialization.replace_classes(warped, self.class_indices) for initialization, warped in pairs]

    def compute_initializations(self, channels: Sequence[Volume]) -> list[Initialization]:
        """Segment all classes in `channels`, by canonical slice. The masks are final: the joint model evolved them."""
        grid, is_ct = channels[0].grid, self.configuration.is_ct
        check_scan(channels, is_ct, self.labels.has_laterality or self.atlases[0].is_oriented)
        scan, has_bias = create_working_scan(channels, is_ct), [not ct for ct in is_ct]
        model = solve_joint_model(scan, self.augmented_atlases, FUSED_COUNT, "joint", self.weights, has_bias).model

        orientation = CanonicalOrientation.from_grid(grid, self.configuration.plane)
        transform = self.configuration.detector.frame.create_transform(orientation)
        shape = np.array([orientation.shape[0], *transform.content.shape])[np.argsort(orientation.stored_axes)]
        step = grid.shape / shape
        detector_grid = to_sampling_grid(grid).create_subgrid(shape.tolist(), (step - 1) / 2, step)
        memberships = scan.grid.create_interpolator(detector_grid, model.u)(model.u).numpy()
        initializations = []
        for planes in zip(*map(orientation.get_view, memberships), strict=True):
            margins = compute_class_margins(np.log(np.maximum(planes, _MIN_MEMBERSHIP))[None], self.labels)[0]
            coarse = initialize_from_logits(margins, (), transform, self.configuration)
            masks = {class_index: replace(mask, is_final=True) for class_index, mask in coarse.masks.items()}
            initializations.append(Initialization(coarse.boxes, masks))
        return initializations

    def to_state_dict(self) -> StateDict:
        """Return the tensors to store. Atlases are keyed by index, so that no case name is stored."""
        tensors = {
            "registration": torch.tensor(astuple(self.weights.registration), dtype=torch.float64),
            "segmentation": torch.tensor(astuple(self.weights.segmentation), dtype=torch.float64),
            "class_indices": torch.tensor(self.class_indices),
            "is_oriented": torch.tensor([atlas.is_oriented for atlas in self.atlases]),
        }
        for index, atlas in enumerate(self.atlases):
            affine = torch.tensor(atlas.grid.voxel_to_ras_mm)
            tensors |= {f"{index}.image": atlas.image, f"{index}.classes": atlas.classes, f"{index}.affine": affine}
        return tensors

    @staticmethod
    def from_state_dicts(
        folds: Sequence[StateDict], configuration: Configuration, labels: Labels
    ) -> AtlasInitializer | None:
        """Merge the state dicts of `folds`, which may be empty, without duplicate scans.

        A class uses atlases if it does in at least half of the folds. Return None if no class does.
        """
        state_dicts = [tensors for tensors in folds if tensors]
        votes = Counter(index for tensors in state_dicts for index in tensors["class_indices"].tolist())
        if not (class_indices := [index for index, count in votes.items() if 2 * count >= len(folds)]):
            return None
        atlases: list[Atlas] = []
        for tensors in state_dicts:
            for index, is_oriented in enumerate(tensors["is_oriented"].tolist()):
                stored = filter_by_prefix(str(index), tensors)
                grid = SamplingGrid(tuple(stored["image"].shape[1:]), stored["affine"].numpy())
                atlas = Atlas(grid, stored["image"], str(len(atlases)), stored["classes"], is_oriented)
                if not any(other.is_same_scan(atlas) for other in atlases):
                    atlases.append(atlas)
        registration, segmentation = (state_dicts[0][key].tolist() for key in ("registration", "segmentation"))
        weights = EnergyWeights(RegistrationWeights(*registration), SegmentationWeights(*segmentation))
        return AtlasInitializer(atlases, configuration, labels, class_indices, weights)
