"""The output options and the batch summary, shared by every command that writes masks."""

import functools
import inspect
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from gumpnet.cli.terminal import print_error, print_message
from gumpnet.export.options import MIN_TRIANGLES, Outputs

if TYPE_CHECKING:
    from gumpnet.workflows.batch import BatchResult

_PRINTABLE_HELP = "Write meshes for 3D printing: cavities filled, tiny shells removed, and thick slices interpolated."
_MAX_TRIANGLES_HELP = "Write meshes, each simplified to at most this number of triangles."
_MIRROR_HELP = "Also write the meshes of this side, mirrored and registered to the opposite side."
_PIECES_HELP = "Write each connected component separately, with its own label value, mesh and row in pieces.csv."


class LateralityName(StrEnum):
    """The values of `--mirror`."""

    left = "left"
    right = "right"


def _declare_output_options(
    *,
    mesh: Annotated[bool, Option("--mesh", help="Also write an STL surface mesh for each class.")] = False,
    printable: Annotated[bool, Option("--printable", help=_PRINTABLE_HELP)] = False,
    max_triangles: Annotated[int | None, Option(min=MIN_TRIANGLES, help=_MAX_TRIANGLES_HELP)] = None,
    mirror: Annotated[LateralityName | None, Option(help=_MIRROR_HELP)] = None,
    pieces: Annotated[bool, Option("--pieces", help=_PIECES_HELP)] = False,
    dicom_seg: Annotated[bool, Option("--dicom-seg", help="Also write a DICOM SEG for each DICOM series.")] = False,
    rtstruct: Annotated[bool, Option("--rtstruct", help="Also write an RTSTRUCT for each DICOM series.")] = False,
    preview: Annotated[bool, Option("--preview", help="Also write a PNG with the contours in three planes.")] = False,
    report: Annotated[bool, Option("--report", help="Also write CASE.html, a self-contained case report.")] = False,
) -> None:
    """Declare, through this signature, an option for each field of `Outputs`."""


def add_output_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the parameter `outputs` of `command` with the output options, and pass their values as one `Outputs`."""
    output_parameters = inspect.signature(_declare_output_options).parameters

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        output_arguments = {name: arguments.pop(name) for name in output_parameters}
        command(**arguments, outputs=Outputs(**output_arguments))

    parameters = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "outputs"]
    parameters += output_parameters.values()
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def finish_batch(output_directory: Path, result: BatchResult) -> None:
    """Print the summary and errors of `result` for `output_directory`, and exit with code 1 if there are errors."""
    counts = f"{len(result.written)} written, {len(result.skipped)} up to date, {len(result.errors)} failed"
    print_message(f"{output_directory}: {counts}.")
    for error in result.errors:
        print_error(error)
    if result.errors:
        raise typer.Exit(1)
