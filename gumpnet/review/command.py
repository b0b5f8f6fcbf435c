"""The `review` command: find the cases, then serve their page until the user stops it."""

import tempfile
import threading
import webbrowser
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from gumpnet.data.labels import Labels
from gumpnet.data.pairing import infer_channel_count, list_mask_names
from gumpnet.errors import GumpError
from gumpnet.export.options import Outputs
from gumpnet.imaging.io.cases import Case, discover_cases, find_single_case, list_volume_files
from gumpnet.imaging.io.images_2d import is_colour_image, is_image_2d
from gumpnet.imaging.io.reader import list_source_files
from gumpnet.paths import DataDirectories
from gumpnet.reporting import NULL_REPORTER, Reporter
from gumpnet.review import learning, views
from gumpnet.review.case_loader import check_stored_labels
from gumpnet.review.case_writer import archive_stale_outputs, update_summary_table
from gumpnet.review.jobs import JobRunner
from gumpnet.review.project import LoadedModel, Project, ReviewSettings
from gumpnet.review.server import bind_server
from gumpnet.review.worklist import Worklist
from gumpnet.store.model import Model
from gumpnet.store.registry import find_models
from gumpnet.workflows.artifacts import validate_outputs
from gumpnet.workflows.batch import require_separate_output
from gumpnet.workflows.output_directory import OutputDirectory
from gumpnet.workflows.prediction import describe_model


@dataclass(frozen=True)
class ReviewOptions:
    """The options of `gump review`."""

    folds: Sequence[Model] = ()
    labels: Labels | None = None
    """Without `folds` and `labels`, the output directory's previous settings apply, or else the default model."""
    port: int = 0
    open_browser: bool = True
    device: str | None = None
    overwrite: bool = False
    outputs: Outputs = field(default_factory=Outputs)


def open_worklist(
    directories: DataDirectories, source: Path, output: Path, options: ReviewOptions, reporter: Reporter = NULL_REPORTER
) -> Worklist:
    """Return the worklist of the scans in `source`, whose masks and edits are in the directory `output`."""
    require_separate_output(source, output)
    folds, labels = _select_model_and_labels(directories, output, options)
    validate_outputs(options.outputs, labels)
    check_stored_labels(output, labels)
    reporter.say(describe_model(folds) if folds else f"No model. The classes are {', '.join(labels.names)}.")
    mask_names = list_mask_names(output) if output.is_dir() else set()
    channel_count = len(folds[0].metadata.configuration.channels) if folds else _infer_channel_count(source, mask_names)
    cases, rejections = _find_cases(source, output, channel_count, mask_names, reporter)
    output.mkdir(parents=True, exist_ok=True)
    if options.labels:
        ReviewSettings.update_file(output, labels=labels)
    directory = OutputDirectory(
        output, [f for case in cases for scan in case.channels for f in list_source_files(scan)]
    )
    model = LoadedModel(folds, options.device, reporter) if folds else None
    project = Project(directory, cases, labels, model, options.overwrite, options.device, reporter, options.outputs)
    for message in archive_stale_outputs(project):
        reporter.say(message)
    return Worklist(project, rejections)


def run_review(
    directories: DataDirectories, source: Path, output: Path, options: ReviewOptions, reporter: Reporter
) -> None:
    """Serve the review page for the scans in `source` and the masks in `output` until the server is interrupted."""
    worklist, jobs = open_worklist(directories, source, output, options, reporter), JobRunner(reporter)
    _log_worklist_status(worklist, reporter)
    server, url = bind_server(worklist, jobs, directories, options.port)
    jobs.start_job("Drafts", partial(learning.create_initial_drafts, worklist), is_preemptible=True)
    with tempfile.TemporaryDirectory(prefix="gumpnet-") as private_directory:
        if options.open_browser:
            # The URL contains the token, and other users can read a browser's command line.
            redirect_file = Path(private_directory) / "review.html"
            redirect_file.write_text(f'<meta http-equiv="refresh" content="0; url={url}">', encoding="utf-8")
            threading.Thread(target=webbrowser.open, args=(redirect_file.as_uri(),), daemon=True).start()
        reporter.say(f"The page is at {url} (Ctrl+C stops it).")
        server.run()
    jobs.stop_job()
    if unsaved := [row["name"] for row in worklist.list_rows() if row["hasUnsaved"]]:
        reporter.say(
            f"Your last edits of {', '.join(unsaved)} are not in the mask yet. They are kept: run this command again, "
            "and press Save."
        )


def _select_model_and_labels(
    directories: DataDirectories, output: Path, options: ReviewOptions
) -> tuple[Sequence[Model], Labels]:
    settings = ReviewSettings.from_directory(output)
    folds = options.folds or learning.find_learned_model(directories, settings.dataset)
    if options.labels and not (folds and folds[0].metadata.labels.classes == options.labels.classes):
        return (), options.labels
    if not folds and settings.labels:
        return (), settings.labels
    folds = folds or find_models(directories)
    return folds, folds[0].metadata.labels


def _infer_channel_count(source: Path, mask_names: Collection[str]) -> int:
    """Infer the channel count of `source` from file names (CASE_0000, CASE_0001) or from RGB images."""
    directory = source.parent if source.is_file() else source
    volumes = list_volume_files(directory) if directory.is_dir() else []
    selected = [entry for entry in volumes if entry[1] == source] or volumes
    prefixes = {stem.rpartition("_")[0] for stem, _ in selected}
    related_files = [file for stem, file in volumes if stem.rpartition("_")[0] in prefixes]
    if (channel_count := infer_channel_count(related_files, mask_names)) > 1:
        return channel_count
    return 3 if selected and all(is_image_2d(file) and is_colour_image(file) for _, file in selected) else 1


def _find_cases(
    source: Path, output: Path, channel_count: int, mask_names: Collection[str], reporter: Reporter
) -> tuple[list[Case], list[str]]:
    """Return the cases in `source`, and the errors of the inputs that were rejected."""
    if source.is_file() and channel_count > 1:
        return [find_single_case(source, channel_count, reporter)], []
    cases, inventory = discover_cases(source, channel_count, [output], mask_names)
    if not cases:
        raise GumpError("\n".join(inventory.errors))
    for message in (*inventory.messages, *(f"Skipped: {error}" for error in inventory.errors)):
        reporter.say(message)
    return cases, inventory.errors


def _log_worklist_status(worklist: Worklist, reporter: Reporter) -> None:
    """Summarize `worklist`. A single case is opened here, so that an error in it ends the command."""
    if worklist.cases[1:]:
        counts = Counter(row["state"] for row in worklist.list_rows())
        reporter.say(f"{len(worklist.cases)} cases: {', '.join(f'{n} {state}' for state, n in counts.items())}.")
        return
    had_mask = worklist.project.find_mask(worklist.cases[0])
    review = worklist.get_review(worklist.cases[0])
    if not had_mask and review.mask_file:
        update_summary_table(worklist.project)
    if step_count := len(review.journal.steps):
        reporter.say(f"Resuming from your {step_count} earlier edit{'s' * (step_count > 1)}.")
    if had_mask and (missing := views.get_status(review)["missing"]):
        reporter.say(f"{review.case.name}: its mask contains no {', '.join(missing)}.")
