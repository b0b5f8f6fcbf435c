"""The `import` command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gumpnet.cli import options
from gumpnet.cli.terminal import open_reporter, print_message
from gumpnet.errors import UsageError
from gumpnet.paths import DataDirectories

_CHANNEL_HELP = "Channel names, such as CT or fat,water. Default: inferred from the first scan's intensities."
_UNLABELLED_HELP = "Import scans without a mask into imagesUn, for semi-supervised training."
_DRAFTS_HELP = "Also import gump's own unreviewed masks as labels. They are used for training, never for validation."


class LayoutName(StrEnum):
    """The values of `--layout`."""

    folders = "folders"
    decathlon = "decathlon"
    ctpelvic1k = "ctpelvic1k"
    pengwin = "pengwin"
    totalsegmentator = "totalsegmentator"


def run_import(
    source: Annotated[Path, Argument(help="Directory with the data to import.")],
    dataset_id: Annotated[int, Option("-d", "--dataset", min=1, help="ID of the dataset to create or extend.")],
    name: Annotated[str | None, Option(help="Name of the new dataset. Default: derived from the source.")] = None,
    labels: options.LabelValues = None,
    structures: options.Structures = None,
    masks: Annotated[Path | None, Option(help="Directory of masks, if the source holds only scans.")] = None,
    channel: Annotated[str | None, Option(help=_CHANNEL_HELP)] = None,
    layout: Annotated[LayoutName | None, Option(help="Layout of the source. Default: detected.")] = None,
    add: Annotated[bool, Option("--add", help="Add the cases to an existing dataset.")] = False,
    unlabelled: Annotated[bool, Option("--unlabelled", help=_UNLABELLED_HELP)] = False,
    only_approved: Annotated[bool, Option("--only-approved", help="Use only masks approved in gump review.")] = False,
    drafts: Annotated[bool, Option("--drafts", help=_DRAFTS_HELP)] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="With --add, replace existing masks that differ.")] = False,
) -> None:
    """Create or extend a raw dataset in nnU-Net's format.

    The source holds directories of scans and masks, or a public dataset (see --layout). Every case is checked, and the
    dataset is written to GUMP_RAW. A dataset that is already in nnU-Net's format needs no import.
    """
    if drafts and only_approved:
        raise UsageError("Use --drafts or --only-approved, not both.")
    if add and (name or channel):
        raise UsageError("With --add, the dataset already has a name and channels. Omit --name and --channel.")
    from gumpnet.data.layouts import ImportOptions
    from gumpnet.workflows.dataset_import import CaseSelection, add_to_dataset, import_dataset

    directories = DataDirectories.from_environment()
    import_options = ImportOptions(labels, structures, masks, channel, layout)
    selection = CaseSelection("drafts" if drafts else "approved" if only_approved else "checked", unlabelled)
    with open_reporter() as reporter:
        if add:
            path = add_to_dataset(directories, source, dataset_id, import_options, selection, overwrite, reporter)
        else:
            path = import_dataset(directories, source, dataset_id, name, import_options, reporter, selection)
    print_message(f"Wrote {path}. Next: gump plan_and_preprocess -d {dataset_id}{' --replan' * add}")
