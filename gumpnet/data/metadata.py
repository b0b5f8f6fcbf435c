"""The schema of a raw dataset's dataset.json."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from gumpnet.data.codes import AnatomicalCode
from gumpnet.data.labels import LabelClass, Labels
from gumpnet.errors import GumpError
from gumpnet.files import read_json
from gumpnet.imaging.io.reader import prefix_errors

METADATA_FILE = "dataset.json"


def is_unscaled(channel_name: str) -> bool:
    """Return whether `channel_name` is nnU-Net's marker for a channel whose intensities need no normalization."""
    return channel_name.strip().casefold() == "nonorm"


def _to_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _key_labels_by_name(labels: Any) -> Any:
    """Invert `labels` if it maps values to names, as in the Decathlon and nnU-Net v1."""
    if isinstance(labels, dict) and all(
        key.isdecimal() and isinstance(name, str) and not name.isdecimal() for key, name in labels.items()
    ):
        if len(set(labels.values())) < len(labels):
            raise ValueError("two values have the same name")
        return {name: key for key, name in labels.items()}
    return labels


class _ListedCase(BaseModel):
    images: Annotated[list[str], BeforeValidator(_to_list)]
    label: str


class DatasetMetadata(BaseModel):
    """The keys of dataset.json that gumpnet reads. Other keys are ignored."""

    channel_names: dict[int, str] = Field(min_length=1, validation_alias=AliasChoices("channel_names", "modality"))
    labels: Annotated[dict[str, Annotated[list[int], BeforeValidator(_to_list)]], BeforeValidator(_key_labels_by_name)]
    codes: dict[str, AnatomicalCode] = {}
    regions_class_order: list[int] | None = None
    unlabelled_classes: dict[str, Annotated[list[str], BeforeValidator(_to_list)]] = {}
    """For each case, the names of the classes that are not annotated in it."""
    dataset: dict[Annotated[str, Field(pattern=r"^[^./\\][^/\\]*$")], _ListedCase] | None = None

    def to_labels(self) -> Labels:
        """Return the validated classes, sorted by label value."""
        values_by_name = {name.strip(): list(values) for name, values in self.labels.items() if values != [0]}
        ignore = next(
            (values_by_name.pop(name) for name in list(values_by_name) if name.casefold() == "ignore"), [None]
        )
        if any(name.casefold() == "background" for name in values_by_name) or len(ignore) != 1:
            raise GumpError("labels: background must be 0, and ignore must be one value.")
        if unknown := sorted(self.codes.keys() - values_by_name.keys()):
            raise GumpError(f'codes: "{unknown[0]}" is not a key of labels. Use the same spelling.')
        order = self.regions_class_order or []
        use_counts = Counter(value for values in values_by_name.values() for value in values)
        # nnU-Net writes the nth region as the nth of these values, even where no label declares that value.
        for values, output_value in zip(values_by_name.values(), order, strict=False):
            if output_value and output_value not in use_counts:
                values.insert(0, output_value)
        classes = [
            {"name": name, "values": sorted(values, key=lambda value: (use_counts[value], value not in order))}
            # Sorted by value, so that the order of keys in the file, which JSON tools change, has no effect.
            for name, values in sorted(values_by_name.items(), key=lambda entry: entry[1])
        ]
        try:
            return Labels.model_validate({"classes": classes, "ignore": ignore[0]})
        except ValidationError as error:
            causes = "; ".join(error["msg"].removeprefix("Value error, ") for error in error.errors())
            raise GumpError(f"labels: {causes}.") from None

    def get_unlabelled_classes(self) -> dict[str, tuple[LabelClass, ...]]:
        """Return `unlabelled_classes` by case, validated against `labels`."""
        labels, classes_by_case = self.to_labels(), {}
        for case_name, declared_names in self.unlabelled_classes.items():
            names = {name.strip() for name in declared_names}
            if unknown := sorted(names.difference(labels.names)):
                raise GumpError(
                    f'unlabelled_classes.{case_name}: "{unknown[0]}" is not a class. Use {", ".join(labels.names)}.'
                )
            if len(names) == len(labels.names):
                raise GumpError(f"unlabelled_classes.{case_name} lists every class. Move that scan to imagesUn.")
            classes_by_case[case_name] = tuple(label for label in labels.classes if label.name in names)
        return classes_by_case


def _read_metadata_with_word(dataset_directory: Path, word: str) -> DatasetMetadata | None:
    """Read dataset.json only if it contains `word`, since `dataset_directory` may lack one, or hold another tool's."""
    file = dataset_directory / METADATA_FILE
    is_relevant = file.is_file() and f'"{word}"'.encode() in file.read_bytes().lower()
    return read_json(file, DatasetMetadata) if is_relevant else None


def read_unlabelled_classes(dataset_directory: Path) -> dict[str, tuple[LabelClass, ...]]:
    """Return the unlabelled classes by case, if `dataset_directory` declares any."""
    metadata = _read_metadata_with_word(dataset_directory, "unlabelled_classes")
    with prefix_errors(dataset_directory / METADATA_FILE):
        return metadata.get_unlabelled_classes() if metadata else {}


def read_ignore_value(dataset_directory: Path) -> int | None:
    """Return the value of the ignore label, if `dataset_directory` declares one."""
    metadata = _read_metadata_with_word(dataset_directory, "ignore")
    with prefix_errors(dataset_directory / METADATA_FILE):
        return metadata.to_labels().ignore if metadata else None


def read_codes(dataset_directory: Path) -> dict[str, AnatomicalCode]:
    """Return the anatomical codes by class name from the dataset.json in `dataset_directory`.

    They are not part of `Labels`, so adding one does not invalidate any plan, cache or model.
    """
    file = dataset_directory / METADATA_FILE
    return read_json(file, DatasetMetadata).codes if file.is_file() else {}
