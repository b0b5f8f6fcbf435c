"""The `review` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gumpnet.cli import options
from gumpnet.cli.outputs import add_output_options
from gumpnet.cli.terminal import open_reporter
from gumpnet.errors import UsageError
from gumpnet.export.options import Outputs
from gumpnet.paths import DataDirectories


@add_output_options
def run_review(
    source: options.Scans,
    outputs: Outputs,
    extra_folds: options.ExtraFolds = None,
    output_directory: options.OutputDirectory = Path("gump-review"),
    dataset: options.OptionalDataset = None,
    model: options.ModelName = None,
    configuration: options.ModelConfiguration = None,
    folds: options.Folds = None,
    labels: Annotated[str | None, Option(help="Classes to annotate without a model, such as liver=1,spleen=2.")] = None,
    port: Annotated[int, Option(min=0, max=65535, help="Port of the local server; 0 selects a free port.")] = 0,
    browser: Annotated[bool, Option(help="Open the page in the default browser.")] = True,
    device: options.Device = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Let Save replace conflicting output files.")] = False,
) -> None:
    """Annotate scans, and correct and approve masks, in a local web page.

    The page's Train button trains or fine-tunes a model on the approved masks, and predicts the remaining scans. Edits
    are stored in the output directory.
    """
    has_model_option = any((dataset, model, configuration, folds, extra_folds))
    if has_model_option and labels is not None:
        raise UsageError("A model defines its own classes. Use --labels or a model, not both.")
    models = options.resolve_models(dataset, model, configuration, folds, extra_folds) if has_model_option else ()
    from gumpnet.data.label_maps import LabelMap
    from gumpnet.review import command

    classes = None if labels is None else LabelMap.parse(labels).source
    review_options = command.ReviewOptions(models, classes, port, browser, device, overwrite, outputs)
    with open_reporter() as reporter:
        command.run_review(DataDirectories.from_environment(), source, output_directory, review_options, reporter)
