"""Create drafts from approved labels, by atlas segmentation or by training. Only unedited drafts are replaced."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress

from gumpnet.data.dataset import LabelledCase, RawDataset, open_dataset
from gumpnet.errors import GumpError
from gumpnet.files import write_json
from gumpnet.imaging.io.cases import Case
from gumpnet.paths import DataDirectories, list_dataset_directories, parse_dataset_name
from gumpnet.review.case_writer import save_case, update_summary_table
from gumpnet.review.jobs import Job
from gumpnet.review.project import LoadedModel, ReviewSettings
from gumpnet.review.worklist import Worklist
from gumpnet.store.model import Model
from gumpnet.store.registry import find_model_directories, find_models
from gumpnet.workflows.approvals import read_approval
from gumpnet.workflows.atlas import AtlasMethod, AtlasOptions
from gumpnet.workflows.batch import BatchMethod
from gumpnet.workflows.dataset_update import synchronize_cases
from gumpnet.workflows.import_cases import ImportedCase, infer_channel_names
from gumpnet.workflows.output_records import CaseOutput

# Lower ids are left to users and to public datasets.
_FIRST_DATASET_ID = 701


def find_learned_model(directories: DataDirectories, dataset: str | None) -> list[Model]:
    """Return the folds that the review page has trained on `dataset`, if any."""
    if dataset and find_model_directories(directories.results / dataset / "auto"):
        return find_models(directories, dataset)
    return []


def create_initial_drafts(worklist: Worklist, job: Job) -> None:
    """Measure the external masks of `worklist`, predict the missing drafts, and find unreadable scans."""
    for index, case in enumerate(worklist.cases):
        job.advance("Reading the masks", index / len(worklist.cases))
        with suppress(GumpError, OSError), worklist.record_errors(case):
            worklist.measure_external_mask(case)
    job.log_debug("")
    model, masks = worklist.project.model, worklist.project.find_masks()
    if model and (missing := [case for case in worklist.cases if case.name not in masks]):
        _draft_cases(worklist, missing, model.get_method(), job, only_if_missing=True)
    summary = job.get_status()["message"]
    for index, case in enumerate(worklist.cases):
        job.advance("Checking the scans", index / len(worklist.cases))
        # A case with a record has been read before.
        if case.name not in worklist.errors and not CaseOutput(worklist.project.directory, case.name).read_record():
            with suppress(GumpError, OSError), worklist.record_errors(case):
                case.read_channels()
    job.log_debug(summary)


def draft_from_atlases(worklist: Worklist, job: Job) -> None:
    """Replace the unedited drafts of `worklist`, using its approved cases as atlases."""
    project, masks = worklist.project, worklist.project.find_masks()
    approved = [worklist.cases[row["number"]] for row in worklist.list_rows() if row["state"] == "approved"]
    if not approved:
        raise GumpError("Approve one whole scan first: it is the atlas for the others.")
    job.advance("Preparing the atlases", 0)
    atlases = [LabelledCase(c.name, c.channels, masks[c.name], colour_count=c.colour_count) for c in approved]
    dataset = RawDataset(project.directory.path, _get_channel_names(worklist, approved[0]), project.labels, atlases, [])
    method = AtlasMethod(dataset, AtlasOptions(device=project.device), job)
    method.load_model()
    _draft_cases(worklist, worklist.cases, method, job)


def train_and_redraft(worklist: Worklist, directories: DataDirectories, minutes: float, job: Job) -> None:
    """Import the approved labels, train for `minutes` from the current model, if any, and replace unedited drafts."""
    _save_outdated_approvals(worklist, job)
    project, masks = worklist.project, worklist.project.find_masks()
    cases = [
        ImportedCase(c.name, c.channels, masks.get(c.name), colour_count=c.colour_count).apply_policy("approved")
        for c in worklist.cases
    ]
    if all(case.masks is None for case in cases):
        raise GumpError("Nothing is approved yet. Approve a scan, or some of its slices, first.")
    dataset = _open_or_create_dataset(worklist, directories, _get_channel_names(worklist, worklist.cases[0]))
    synchronize_cases(dataset.directory, cases, job)

    name, pretrained = dataset.directory.name, project.model.folds[0].location if project.model else None
    planning = ["plan_and_preprocess", "-d", name, "--replan", *(["--like", pretrained] if pretrained else [])]
    training = ["train", "-d", name, "-f", "all", "--minutes", f"{minutes:g}", "--overwrite"]
    training += ["-pretrained_weights", pretrained] if pretrained else []
    training += ["-device", project.device] if project.device else []
    environment = os.environ | {f"GUMP_{kind.upper()}": str(directory) for kind, directory in directories}
    for task, command in (("Planning", planning), ("Training", training)):
        job.say(f"Running: gump {' '.join(command)}")
        start_s = time.monotonic()
        for line in job.run_command(command, environment):
            job.advance(task, min((time.monotonic() - start_s) / (60 * minutes), 1) * (command is training), line)
    project.model = LoadedModel(find_models(directories, name, folds=["all"]), project.device, project.reporter)
    _draft_cases(worklist, worklist.cases, project.model.get_method(), job)


def _save_outdated_approvals(worklist: Worklist, job: Job) -> None:
    """Save the cases that have an approval and unsaved edits, so that their files approve what the page shows."""
    for case in [worklist.cases[row["number"]] for row in worklist.list_rows() if row["hasUnsaved"]]:
        if (mask := worklist.project.find_mask(case)) and read_approval(mask):
            with worklist.lock_review(case) as review:
                job.say(" ".join(save_case(review)))


def _get_channel_names(worklist: Worklist, case: Case) -> list[str]:
    if model := worklist.project.model:
        return [channel.name for channel in model.metadata.configuration.channels]
    return infer_channel_names(case.channels[0], case.read_channels())


def _open_or_create_dataset(worklist: Worklist, directories: DataDirectories, channel_names: list[str]) -> RawDataset:
    """Open the dataset of the previous training if its classes and channels match, or else create an empty one."""
    output_directory, labels = worklist.project.directory.path, worklist.project.labels
    if (name := ReviewSettings.from_directory(output_directory).dataset) and (directories.raw / name).is_dir():
        previous = open_dataset(directories.raw / name)
        if (previous.labels.classes, previous.channel_names) == (labels.classes, channel_names):
            return previous
    used_ids = [parse_dataset_name(path.name)[0] for _, root in directories for path in list_dataset_directories(root)]
    name = re.sub(r"[^A-Za-z0-9]+", "_", output_directory.resolve().name)
    directory = directories.raw / f"Dataset{max([_FIRST_DATASET_ID - 1, *used_ids]) + 1}_{name}"
    values = {label.name: sorted(label.values) if label.values[1:] else label.values[0] for label in labels.classes}
    metadata: dict[str, object] = {
        "channel_names": dict(enumerate(channel_names)),
        "labels": {"background": 0} | values | ({"ignore": labels.ignore} if labels.ignore else {}),
        "file_ending": worklist.cases[0].mask_suffix,
    }
    if any(label.values[1:] for label in labels.classes):
        metadata["regions_class_order"] = [label.values[0] for label in labels.classes]
    write_json(directory / "dataset.json", metadata)
    ReviewSettings.update_file(output_directory, dataset=directory.name)
    return open_dataset(directory)


def _draft_cases(
    worklist: Worklist, cases: Sequence[Case], method: BatchMethod, job: Job, *, only_if_missing: bool = False
) -> None:
    project, draft_count = worklist.project, 0
    for index, case in enumerate(cases):
        job.advance("Drafting", index / len(cases), case.name)
        try:
            if worklist.is_unedited(case) and not (only_if_missing and project.find_mask(case)):
                draft_count += worklist.write_draft(case, method, only_if_missing=only_if_missing)
        except GumpError as error:
            worklist.errors[case.name] = str(error)
            project.reporter.say(str(error))
    job.say(" ".join([f"Made {draft_count} new draft{'s' * (draft_count != 1)}.", *update_summary_table(project)]))
