"""The provenance of a mask, as stated in reports and DICOM objects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gumpnet.data.codes import AnatomicalCode
from gumpnet.data.mask_metadata import MaskMetadata, Origin, ReviewStatus
from gumpnet.export.validation_scores import ValidationScore
from gumpnet.store.model import Model
from gumpnet.store.registry import BUNDLED_DIRECTORIES


@dataclass(frozen=True)
class Provenance:
    """The source, review status and class metadata of a mask."""

    made_by: str | None = None
    """A description of the model or the atlases. None for an external mask."""
    status: ReviewStatus = "draft"
    codes: Mapping[str, AnatomicalCode] = field(default_factory=dict)
    validation_scores: Mapping[str, ValidationScore] = field(default_factory=dict)
    """Keyed by class name, as is `codes`."""
    inherited: MaskMetadata | None = None
    """The metadata of a mask that is converted or reviewed. None if the mask has just been generated."""

    def inherit_metadata(self, metadata: MaskMetadata) -> Provenance:
        """Return this provenance for a mask with `metadata`. The scores are kept only if their model made it."""
        scores = self.validation_scores if metadata.origin.made_by == self.made_by else {}
        return Provenance(metadata.origin.made_by, metadata.status, self.codes, scores, metadata)

    @property
    def origin(self) -> Origin:
        """How the mask was made."""
        if self.inherited:
            return self.inherited.origin
        source: Literal["automatic", "external"] = "automatic" if self.made_by else "external"
        return Origin(source=source, made_by=self.made_by, is_edited=self.status == "edited")


def format_model_name(folds: Sequence[Model]) -> str:
    """Return the display name of the model that consists of `folds`."""
    for name, directory in BUNDLED_DIRECTORIES.items():
        if folds[0].location == str(directory):
            return f"{name} (bundled)"
    return f"{folds[0].metadata.name}, fold {', '.join(fold.metadata.fold for fold in folds)}"
