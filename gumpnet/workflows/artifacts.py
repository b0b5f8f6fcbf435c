"""Writers for all outputs of a mask, shared by `predict`, `atlas`, `convert` and the review page."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gumpnet.data.labels import IGNORED, Labels
from gumpnet.data.mask_metadata import MaskMetadata
from gumpnet.errors import GumpError, UsageError
from gumpnet.export.masked_scan import MaskedScan
from gumpnet.export.options import Outputs
from gumpnet.export.provenance import Provenance
from gumpnet.imaging.dicom.series import DicomSeries
from gumpnet.imaging.io.cases import Case
from gumpnet.imaging.io.writer import save_mask
from gumpnet.imaging.volume import Volume
from gumpnet.workflows.case_results import CaseResult
from gumpnet.workflows.output_directory import Writer

if TYPE_CHECKING:
    from trimesh import Trimesh


def validate_outputs(outputs: Outputs, labels: Labels) -> None:
    """Raise UsageError if `outputs` cannot be produced for `labels`."""
    if outputs.mirror and outputs.mirror not in (label.laterality for label in labels.classes):
        raise UsageError(f"--mirror: none of {', '.join(labels.names)} has {outputs.mirror} in its name.")


def build_case_result(
    case: Case,
    masked: MaskedScan,
    outputs: Outputs,
    provenance: Provenance,
    messages: Sequence[str] = (),
    extra_writers: Mapping[str, Writer] | None = None,
) -> CaseResult:
    """Collect the mask of `masked` and the writers of `outputs`. No file is generated until its writer is called.

    `extra_writers` holds the writers of method-specific files by suffix.
    """
    writers, components = dict(extra_writers or {}), None
    if outputs.triangle_limit:  # Only printable and simplified meshes omit parts.
        from gumpnet.export.omitted_parts import describe_omitted_parts

        messages = [*messages, *describe_omitted_parts(masked, outputs)]
    if outputs.has_meshes:
        writers |= _create_mesh_writers(masked, outputs)
    if outputs.pieces:
        try:
            components = [component for component, _ in masked.components]
            writers |= _create_component_writers(masked, outputs, case.mask_suffix)
        except GumpError as error:  # The mask and its other outputs are still written.
            writers[f".pieces/mask{case.mask_suffix}"] = partial(_raise_error, error)
    if outputs.dicom_seg:
        writers[".seg.dcm"] = partial(_save_dicom_seg, case, masked, provenance)
    if outputs.rtstruct:
        writers[".rtstruct.dcm"] = partial(_save_structure_set, case, masked, provenance)
    if outputs.preview:
        suffix = ".preview.png" if case.mask_suffix == ".png" else ".png"
        writers[suffix] = lambda file: file.write_bytes(masked.preview_png)
    if outputs.report:
        writers[".html"] = partial(_save_report, case.name, masked, provenance, list(messages), outputs.pieces)
    mask = Volume(masked.labels.to_values(masked.label_indices), masked.scan.grid)
    metadata = _build_metadata(masked, provenance)
    return CaseResult(mask, metadata, masked.labels, writers, masked.measurements, messages, components)


def _build_metadata(masked: MaskedScan, provenance: Provenance) -> MaskMetadata:
    labels = masked.labels
    if labels.ignore and masked.label_indices.max() != IGNORED:  # A dataset that imports the mask then needs none.
        labels = Labels(classes=labels.classes)
    return (provenance.inherited or MaskMetadata()).model_copy(update={"labels": labels, "origin": provenance.origin})


def _raise_error(error: GumpError, file: Path) -> None:
    raise error


def _format_file_stem(value: int, class_name: str) -> str:
    """Return a safe file stem. `value` distinguishes class names that differ only in replaced characters."""
    return f"{value}_" + re.sub(r"[^\w-]+", "_", class_name)[:50]


def _save_mesh(build_mesh: Callable[[], Trimesh], file: Path) -> None:
    from gumpnet.export.meshes import serialize_stl

    file.write_bytes(serialize_stl(build_mesh()))


def _create_mesh_writers(masked: MaskedScan, outputs: Outputs) -> dict[str, Writer]:
    writers: dict[str, Writer] = {}
    for index in masked.patches:
        label = masked.labels.classes[index]
        stem = _format_file_stem(label.values[0], label.name)
        writers[f".{stem}.stl"] = partial(_save_mesh, partial(masked.get_mesh, index, outputs))
        if outputs.mirror and label.laterality == outputs.mirror:
            writers[f".{stem}.mirrored.stl"] = partial(_save_mesh, partial(masked.get_mirrored_mesh, index, outputs))
    return writers


def _create_component_writers(masked: MaskedScan, outputs: Outputs, mask_suffix: str) -> dict[str, Writer]:
    def save_component_mask(class_names: list[str], file: Path) -> None:
        save_mask(masked.build_component_mask(class_names), file)

    labels, names_by_stem = masked.labels, {"mask": masked.labels.names}
    if labels.has_overlap:  # A voxel can then belong to components of several classes.
        names_by_stem = {
            f"mask.{_format_file_stem(label.values[0], label.name)}": [label.name] for label in labels.classes
        }
    writers: dict[str, Writer] = {
        f".pieces/{stem}{mask_suffix}": partial(save_component_mask, names) for stem, names in names_by_stem.items()
    }
    for component, patch in masked.components:
        build_mesh = partial(masked.get_component_mesh, component, patch, outputs)
        writers[f".pieces/{_format_file_stem(component.value, component.name)}.stl"] = partial(_save_mesh, build_mesh)
    return writers


def _require_dicom_series(case: Case, object_type: str, option: str) -> DicomSeries:
    if not isinstance(case.channels[0], DicomSeries):
        raise GumpError(f"a {object_type} must refer to a DICOM series. Pass the series as input, or omit {option}.")
    return case.channels[0]


def _save_dicom_seg(case: Case, masked: MaskedScan, provenance: Provenance, file: Path) -> None:
    from gumpnet.export.dicom_seg import build_dicom_seg

    series = _require_dicom_series(case, "DICOM SEG", "--dicom-seg")
    build_dicom_seg(series, Volume(masked.label_indices, masked.scan.grid), masked.labels, provenance).save_as(file)


def _save_structure_set(case: Case, masked: MaskedScan, provenance: Provenance, file: Path) -> None:
    from gumpnet.export.rtstruct import build_structure_set

    series = _require_dicom_series(case, "structure set", "--rtstruct")
    build_structure_set(series, Volume(masked.label_indices, masked.scan.grid), masked.labels, provenance).save_as(file)


def _save_report(
    name: str, masked: MaskedScan, provenance: Provenance, messages: list[str], with_components: bool, file: Path
) -> None:
    from gumpnet.export.case_report import render_case_report

    file.write_bytes(render_case_report(name, masked, provenance, messages, with_components))
