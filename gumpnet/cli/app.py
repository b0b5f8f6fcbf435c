"""The entry point. Commands import their library code lazily, so that help and usage errors appear immediately."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

import gumpnet
from gumpnet.cli import convert, dataset_import, evaluate, models, nnunet, predict, review, train
from gumpnet.cli.process import configure_allocator, configure_libraries, use_temporary_matplotlib_directory
from gumpnet.cli.terminal import IS_PROGRESS_HIDDEN, escape_unencodable_output, print_error, print_message
from gumpnet.errors import GumpError, UsageError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # Locals can hold patient data.
    rich_markup_mode=None,  # rich's panels truncate option names at 80 columns.
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "import": dataset_import.run_import,
    "plan_and_preprocess": train.run_plan_and_preprocess,
    "train": train.run_train,
    "predict": predict.run_predict,
    "evaluate": evaluate.run_evaluate,
    "report": evaluate.run_report,
    "explain": predict.run_explain,
    "review": review.run_review,
    "atlas": predict.run_atlas,
    "convert": convert.run_convert,
    "models": models.run_models,
    "export": models.run_export,
    "install": models.run_install,
    "demo": train.run_demo,
}
for name, command in _COMMANDS.items():  # A command's docstring is its help text.
    app.command(name, short_help=(command.__doc__ or "").partition("\n")[0])(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_message(f"gumpnet {gumpnet.__version__}")
        raise typer.Exit


@app.callback()
def run_gump(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Segment medical images with a box detector and learned level sets.

    The workflow and the dataset format are nnU-Net's: plan_and_preprocess, train, predict. The environment variables
    GUMP_RAW, GUMP_PREPROCESSED and GUMP_RESULTS set the data directories, which default to ~/gump (nnUNet_raw is used
    if GUMP_RAW is unset).

    This is research software, not a medical device.
    """


def main() -> None:
    """Run the command in `sys.argv`. The exit code is 2 after a usage error, and 1 after any other error."""
    configure_allocator()
    configure_libraries()
    escape_unencodable_output()
    try:
        translation = nnunet.translate_arguments(sys.argv[1:])
        for message in translation.messages:
            print_message(message)
        with use_temporary_matplotlib_directory(), IS_PROGRESS_HIDDEN.set(translation.hides_progress):
            app(translation.arguments, prog_name="gump")
    except GumpError as error:
        print_error(str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename and error.strerror else str(error)
        print_error(f"{cause}. Finished files are intact. Fix the error, and run the same command to resume.")
        sys.exit(1)
