"""Translation of nnU-Net's arguments to gump's, before the command line is parsed."""

import json
from contextlib import suppress
from dataclasses import dataclass, field

from gumpnet.errors import UsageError
from gumpnet.paths import DataDirectories, list_dataset_directories

_COMMANDS = ("plan_and_preprocess", "train", "predict")
_CONFIGURATIONS = ("2d", "3d_fullres", "3d_lowres", "3d_cascade_fullres")
_PLANS_HINT = "To change settings, copy a configuration in plans.json, edit it, and select it with -c."


@dataclass(frozen=True)
class _NnunetOption:
    value_count: int = 0
    accepted_values: tuple[str, ...] | None = None
    """The values that match gump's behaviour. None accepts every value."""
    hint: str = ""
    hides_progress: bool = False


_NNUNET_OPTIONS = {
    "plan_and_preprocess": {
        "--verify_dataset_integrity": _NnunetOption(),
        "--verbose": _NnunetOption(),
        "--no_pbar": _NnunetOption(hides_progress=True),
        "-npfp": _NnunetOption(1),
        "-fpe": _NnunetOption(1, ("DatasetFingerprintExtractor",), _PLANS_HINT),
        "-preprocessor_name": _NnunetOption(1, ("DefaultPreprocessor",), _PLANS_HINT),
        "--clean": _NnunetOption(hint="Changed cases are always checked again; --replan also replaces the plans."),
        "--no_pp": _NnunetOption(hint="Planning and preprocessing are one step."),
        "-pl": _NnunetOption(1, ("ExperimentPlanner",), _PLANS_HINT),
        "-overwrite_plans_name": _NnunetOption(1, ("nnUNetPlans",), _PLANS_HINT),
        "-overwrite_target_spacing": _NnunetOption(1, (), _PLANS_HINT),
        "-gpu_memory_target": _NnunetOption(1, (), "gump train adapts the batch size to the GPU's memory."),
    },
    "train": {
        "--c": _NnunetOption(),
        "--npz": _NnunetOption(hint="For probabilities, run gump predict --save_probabilities."),
        "--val": _NnunetOption(
            0, (), "Training ends with validation. To score again, run gump predict and gump evaluate."
        ),
        "--val_best": _NnunetOption(0, (), "Only the final weights are kept, and validated."),
        "--disable_checkpointing": _NnunetOption(hint="Checkpoints are small, and always written."),
        "-tr": _NnunetOption(1, ("nnUNetTrainer",), f"For a shorter run, give --epochs. {_PLANS_HINT}"),
        "-p": _NnunetOption(1, ("nnUNetPlans",), _PLANS_HINT),
    },
    "predict": {
        "--continue_prediction": _NnunetOption(),
        "--c": _NnunetOption(),
        "--disable_tta": _NnunetOption(),
        "--disable_progress_bar": _NnunetOption(hides_progress=True),
        "--not_on_device": _NnunetOption(),  # Volumes are always assembled in main memory.
        "--verbose": _NnunetOption(),
        "-npp": _NnunetOption(1),
        "-nps": _NnunetOption(1),
        "-step_size": _NnunetOption(1, hint="There is no sliding window."),
        "-chk": _NnunetOption(
            1,
            ("checkpoint_final.safetensors", "checkpoint_final.pth"),
            "Only the final weights are kept. Select a model with -m or -f.",
        ),
        "-prev_stage_predictions": _NnunetOption(
            1, (), "There is no cascade. For your own initialization, use --boxes."
        ),
        "-tr": _NnunetOption(1, ("nnUNetTrainer",), "Select a model with -d and -c, or with -m."),
        "-p": _NnunetOption(1, ("nnUNetPlans",), "Select a model with -d and -c, or with -m."),
    },
}


@dataclass
class Translation:
    """The translated `arguments`, and the `messages` that tell the user what changed."""

    arguments: list[str]
    messages: list[str] = field(default_factory=list)
    hides_progress: bool = False


def translate_arguments(arguments: list[str]) -> Translation:
    """Rewrite nnU-Net's options in `arguments`, and raise `UsageError` for those that gump cannot honour."""
    if not arguments or arguments[0] not in _COMMANDS:
        return Translation(arguments)
    command, result = arguments[0], Translation(arguments[:1])
    for option, values in _group_values_by_option(arguments[1:], command):
        if not option and command == "train" and len(values) == 3:
            result.arguments += ["-d", values[0], "-c", _translate_configuration(values[1:2], result), "-f", values[2]]
        elif not option and command == "train" and values:
            raise UsageError("Use gump train -d 1 -f 0, or nnU-Net's form: gump train 1 2d 0.")
        elif nnunet_option := _NNUNET_OPTIONS[command].get(option):
            if nnunet_option.accepted_values is not None and not (
                values and values[0] in nnunet_option.accepted_values
            ):
                usage = " ".join([option, *values[: nnunet_option.value_count]])
                raise UsageError(f"nnU-Net's {usage} is not supported. {nnunet_option.hint}")
            if nnunet_option.accepted_values is None and nnunet_option.hint:
                result.messages.append(f"{option} has no effect. {nnunet_option.hint}")
            result.hides_progress |= nnunet_option.hides_progress
            result.arguments += values[nnunet_option.value_count :]
        elif option == "--npz" and command == "predict":
            result.arguments += ["--save_probabilities", *values]
        elif option in ("-c", "--configuration") and values:
            result.arguments += [option, _translate_configuration(values, result)]
        elif command == "plan_and_preprocess" and option in ("-d", "--dataset") and values:
            result.arguments += [argument for value in values for argument in (option, value)]
        elif command == "plan_and_preprocess" and option == "-np":  # nnU-Net takes one for each configuration.
            result.arguments += [option, *values[:1]]
        else:
            result.arguments += [option, *values] if option else values
    return result


def _group_values_by_option(arguments: list[str], command: str) -> list[tuple[str, list[str]]]:
    """Pair each option in `arguments` with its values. Leading positional arguments come first, under an empty name."""
    options: list[tuple[str, list[str]]] = [("", [])]
    for argument in arguments:
        name, separator, value = argument.partition("=")
        if separator and name in (*_NNUNET_OPTIONS[command], "-i", "-o", "-m", "-d", "-f", "-c", "--configuration"):
            options.append((name, [value]))  # As in argparse. Click would keep the = in a short option's value.
        elif argument.startswith("-"):
            options.append((argument, []))
        else:
            options[-1][1].append(argument)
    return options


def _translate_configuration(names: list[str], result: Translation) -> str:
    if not set(names) <= set(_CONFIGURATIONS) or (len(names) == 1 and names[0] in _list_user_configurations()):
        if names[1:]:
            raise UsageError("-c takes one configuration.")
        return names[0]
    if "2d" not in names:
        raise UsageError(f"nnU-Net's {names[0]} is not supported. gump's networks work slice by slice: use auto.")
    result.messages.append(f"nnU-Net's {' '.join(names)} is mapped to the configuration auto.")
    return "auto"


def _list_user_configurations() -> set[str]:
    """Return the names of the planned and trained configurations, which may include nnU-Net's names."""
    directories = DataDirectories.from_environment()
    names = {entry.name for dataset in list_dataset_directories(directories.results) for entry in dataset.iterdir()}
    for dataset in list_dataset_directories(directories.preprocessed):
        with suppress(OSError, ValueError, LookupError, TypeError):  # The command itself reports the error.
            names.update(json.loads((dataset / "plans.json").read_bytes())["configurations"])
    return names
