"""The HTTP routes that concern the whole worklist."""

from dataclasses import asdict
from functools import partial
from typing import Any

import flask

from gumpnet.errors import GumpError
from gumpnet.export.colours import get_class_hex
from gumpnet.export.options import Outputs
from gumpnet.files import Record, parse_json
from gumpnet.paths import DataDirectories
from gumpnet.review import learning
from gumpnet.review.jobs import JobRunner
from gumpnet.review.worklist import Worklist
from gumpnet.workflows.artifacts import validate_outputs

JsonResponse = dict[str, Any]
_MIN_MINUTES, _MAX_MINUTES = 0.001, 100_000


class _LearnRequest(Record):
    minutes: float | None


def parse_request[Body](schema: type[Body]) -> Body:
    """Parse the body of the current request as `schema`."""
    return parse_json(flask.request.get_data(), schema, "the request")


def get_tab_id() -> str:
    """Return the id of the tab that sent the current request."""
    return flask.request.args.get("tab", "?")


def create_worklist_routes(worklist: Worklist, jobs: JobRunner, directories: DataDirectories) -> flask.Blueprint:
    """Create the routes that concern all of `worklist`: its classes, rows, outputs and `jobs`."""
    routes, project = flask.Blueprint("worklist", __name__), worklist.project

    @routes.get("/classes")
    def list_classes() -> list[JsonResponse]:
        """List the labels. A combination of overlapping regions takes the colour and boxes of its smallest region."""
        labels, sizes = project.labels, list(map(len, project.labels.label_indices_by_class))
        class_indices = [min(c.class_indices, key=lambda index: sizes[index]) for c in labels.label_combinations]
        return [
            {"name": name, "label": labels.names[class_index], "colour": get_class_hex(class_index)}
            for name, class_index in zip(project.label_names, class_indices, strict=True)
        ]

    @routes.get("/worklist")
    def get_worklist() -> JsonResponse:
        job = jobs.latest and jobs.latest.get_status()  # Read first, so that the rows include a finished job's results.
        configuration = project.model and project.model.metadata.configuration
        model = configuration and {"plane": configuration.plane, "steps": configuration.levelset.iteration.steps}
        rows = worklist.list_rows() + worklist.list_rejected_rows()
        return {"job": job, "model": model, "outputs": asdict(project.outputs), "cases": rows}

    @routes.post("/close")
    def close_tab() -> JsonResponse:
        worklist.tabs.close_tab(get_tab_id())
        return {}

    @routes.post("/outputs")
    def set_outputs() -> JsonResponse:
        outputs = parse_request(Outputs)
        validate_outputs(outputs, project.labels)
        project.outputs = outputs
        return get_worklist()

    @routes.post("/learn")
    def start_training() -> JsonResponse:
        minutes = parse_request(_LearnRequest).minutes
        if minutes is None or not _MIN_MINUTES <= minutes <= _MAX_MINUTES:
            raise GumpError(f"Training did not start: enter a duration of {_MIN_MINUTES} to {_MAX_MINUTES:,} minutes.")
        jobs.start_job("Training", partial(learning.train_and_redraft, worklist, directories, minutes))
        return get_worklist()

    @routes.post("/atlas")
    def start_atlas_drafts() -> JsonResponse:
        jobs.start_job("Atlas drafts", partial(learning.draft_from_atlases, worklist), is_preemptible=True)
        return get_worklist()

    @routes.post("/stop")
    def stop_job() -> JsonResponse:
        jobs.stop_job()
        return get_worklist()

    return routes
