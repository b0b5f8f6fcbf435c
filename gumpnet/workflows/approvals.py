"""The review status of masks in an output directory."""

from pathlib import Path

from gumpnet.data.mask_metadata import NO_BOXES_HASH, Approval, read_mask_metadata
from gumpnet.imaging.io.formats import get_volume_stem
from gumpnet.workflows.output_directory import OutputDirectory
from gumpnet.workflows.output_records import CaseOutput


def read_approval(mask_file: Path) -> Approval | None:
    """Return the full or partial approval that matches the current content of `mask_file`, if any."""
    return read_mask_metadata(mask_file).approval


def is_unedited_draft(mask_file: Path) -> bool:
    """Return whether `mask_file` is a draft that was written to its directory. It may have been approved since."""
    record = CaseOutput(OutputDirectory(mask_file.parent), get_volume_stem(mask_file) or "").read_intact_record()
    return (
        record is not None and record.recipe.boxes == NO_BOXES_HASH and read_mask_metadata(mask_file).is_unedited_draft
    )
