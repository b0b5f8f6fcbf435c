"""A stored model: one directory with model.json and one safetensors file."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator
from safetensors import SafetensorError, deserialize

from gumpnet.config.migrations import PLANS_VERSION, migrate_model
from gumpnet.config.plans import Configuration, DirectoryName, Schedule, Stage, normalize_configuration
from gumpnet.data.codes import AnatomicalCode
from gumpnet.data.labels import Labels
from gumpnet.errors import GumpError
from gumpnet.files import Document, Record, hash_values, read_json, write_atomically, write_json
from gumpnet.networks.weights import StateDict, filter_by_prefix
from gumpnet.store.calibration import Calibration

MODEL_FILE = "model.json"
ATLASES_PREFIX, ONNX_PREFIX = "atlases", "onnx"


class StageRunConfig(Record):
    """All inputs that determine the training of one stage."""

    plans_hash: str
    split_hash: str
    data_hash: str
    pretrained_hash: str | None
    pretrained_on: tuple[str, ...] = ()
    """The hashes of the scans that the pretrained model was trained on."""
    seed: int
    schedule_name: Literal["cpu", "gpu"]
    schedule: Schedule
    minutes: float | None
    """If set, this time limit ends the stage instead of the schedule's epoch count."""


class StageProgress(Record):
    """The progress of training one stage."""

    steps: int = 0
    seconds: float = 0
    finished: bool = False
    epoch_losses: tuple[float, ...] = ()


class TrainedStage(Record):
    """The run configuration and the progress of one stage."""

    request: StageRunConfig
    progress: StageProgress


class ClassScores(Record):
    """Metrics of one class, over the validation cases in which either mask contains it."""

    cases: int
    mean: dict[str, float]
    sd: dict[str, float]
    """Both are keyed by the metric names of summary.json. A single case has no SD."""


class ModelMetadata(Document):
    """The content of model.json."""

    format_version: int = PLANS_VERSION
    gumpnet_version: str
    dataset: Annotated[str, Field(pattern=r"^Dataset\d+_[^/\\]+$")]
    configuration_name: DirectoryName
    fold: Annotated[str, Field(pattern=r"^(\d+|all)$")]
    labels: Labels
    configuration: Configuration
    loose_boxes_px: dict[str, tuple[float, float, float, float]]
    """For loose initialization: the union of each class's training boxes, relative to the slice's centre."""
    cleaned_classes: tuple[str, ...]
    training: dict[Stage, TrainedStage]
    weights_sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    trained_on: tuple[str, ...] = ()
    """The hashes of the training scans, so that a model fine-tuned from this one is not validated on them."""
    atlas_classes: tuple[str, ...] = ()
    """The classes initialized from atlases. If any, the weights contain coarse copies of the training scans."""
    validation_dice: dict[str, float] | None = None
    """By class, for those present in the validation cases. None without validation and in format version 1."""
    validation_scores: dict[str, ClassScores] | None = None
    """All metrics, for the same classes."""
    codes: dict[str, AnatomicalCode] | None = None
    """By class, from dataset.json."""
    calibration: Calibration | None = None
    """None without validation, and in format version 1."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_format(cls, content: Any) -> Any:
        return migrate_model(content, normalize_configuration)

    @model_validator(mode="after")
    def _validate_classes(self) -> Self:
        self.configuration.validate_classes(self.labels)
        if not set(self.cleaned_classes) <= set(self.configuration.clean_up):
            raise ValueError("each of cleaned_classes needs thresholds in configuration.clean_up")
        return self

    @property
    def weights_file(self) -> str:
        """The file name, derived from the content so that replacing model.json switches models atomically."""
        return f"weights-{self.weights_sha256[:16]}.safetensors"

    @property
    def name(self) -> str:
        """The dataset and the configuration, as `dataset/configuration`."""
        return f"{self.dataset}/{self.configuration_name}"

    def compute_content_hash(self) -> str:
        """Hash the fields that determine a mask. Output directories store the hash, so exclude any new field."""
        return hash_values(self.model_dump(mode="json", exclude={"validation_scores", "codes", "calibration"}))


@dataclass(frozen=True)
class Model:
    """One fold of a stored model. `read_file` reads its files by name."""

    metadata: ModelMetadata
    location: str
    read_file: Callable[[str], bytes]

    @staticmethod
    def open(directory: Path) -> Model:
        """Read the metadata of the model in `directory`."""
        metadata = read_json(directory / MODEL_FILE, ModelMetadata)
        return Model(metadata, str(directory), lambda name: (directory / name).read_bytes())

    def read_weights_bytes(self) -> bytes:
        """Read the weights file and verify its checksum."""
        name = self.metadata.weights_file
        try:
            content = self.read_file(name)
        except FileNotFoundError:
            content = b""
        if hashlib.sha256(content).hexdigest() != self.metadata.weights_sha256:
            raise GumpError(f"{self.location}: {name} is missing or damaged. Copy the model again.")
        return content

    def load_weights(self) -> dict[str, StateDict]:
        """Return the state dicts by stage, and the atlases under `ATLASES_PREFIX` if there are any."""
        from safetensors.torch import load

        tensors = self._parse_weights(load)
        groups = [*self.metadata.configuration.stages, *[ATLASES_PREFIX] * bool(self.metadata.atlas_classes)]
        return {group: filter_by_prefix(group, tensors) for group in groups}

    def load_onnx_networks(self) -> dict[str, bytes]:
        """Return the ONNX graphs by stage. Only a model with coarse masks has them."""
        tensors = dict(self._parse_weights(deserialize))
        return {stage: bytes(tensor["data"]) for stage, tensor in filter_by_prefix(ONNX_PREFIX, tensors).items()}

    def _parse_weights(self, parse: Callable[[bytes], Any]) -> Any:
        try:
            return parse(self.read_weights_bytes())
        except SafetensorError:
            raise GumpError(f"{self.location}: the weights are not safetensors. Export the model again.") from None

    def save(self, directory: Path) -> None:
        """Write the model to `directory`, and delete any outdated weights there."""
        content = self.read_weights_bytes()
        with write_atomically(directory / self.metadata.weights_file) as stream:
            stream.write(content)
        write_json(directory / MODEL_FILE, self.metadata)
        for file in directory.glob("weights-*.safetensors"):
            if file.name != self.metadata.weights_file:
                file.unlink()
