"""The state of one stage in one safetensors file, so that weights, optimizer state and progress change atomically."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from gumpnet.errors import GumpError
from gumpnet.files import Document, parse_json, write_atomically
from gumpnet.networks.weights import StateDict, filter_by_prefix, pack_tensors
from gumpnet.store.model import StageProgress, StageRunConfig, TrainedStage
from gumpnet.training.optimizers import CombinedOptimizer
from gumpnet.training.teacher import Teacher


class _Metadata(Document):
    stage: TrainedStage
    open_epoch_losses: list[float]


@dataclass
class Checkpoint:
    """Everything that is needed to resume the training of one stage."""

    config: StageRunConfig
    progress: StageProgress
    current_epoch_losses: list[float]
    weights: StateDict
    """Empty before the first step."""
    optimizer_state: StateDict

    @staticmethod
    def from_config(config: StageRunConfig) -> Checkpoint:
        """Return the checkpoint before the first step of `config`."""
        return Checkpoint(config, StageProgress(), [], {}, {})

    @staticmethod
    def load(file: Path) -> Checkpoint:
        """Read the checkpoint in `file`."""
        try:
            with safe_open(file, "pt") as stored:
                metadata = parse_json(stored.metadata()["training"].encode(), _Metadata, file)
                tensors = {key: stored.get_tensor(key).clone() for key in stored.keys()}  # noqa: SIM118
        except SafetensorError, KeyError, TypeError:
            raise GumpError(f"{file} is damaged. Delete it to train that stage again.") from None
        config, progress = metadata.stage.request, metadata.stage.progress
        state_dicts = filter_by_prefix("weights", tensors), filter_by_prefix("optimiser", tensors)
        return Checkpoint(config, progress, metadata.open_epoch_losses, *state_dicts)

    @property
    def trained_stage(self) -> TrainedStage:
        """The record of this stage in model.json."""
        return TrainedStage(request=self.config, progress=self.progress)

    def save(self, file: Path) -> None:
        """Write the checkpoint to `file` atomically."""
        metadata = _Metadata(stage=self.trained_stage, open_epoch_losses=self.current_epoch_losses)
        groups = {"weights": self.weights, "optimiser": self.optimizer_state}
        with write_atomically(file) as stream:
            stream.write(pack_tensors(groups, {"training": metadata.model_dump_json()}))

    def capture_state(
        self, network: torch.nn.Module, optimizer: CombinedOptimizer, teacher: Teacher | None = None
    ) -> None:
        """Store references to the current state of `network`, `optimizer` and `teacher`."""
        self.weights, self.optimizer_state = dict(network.state_dict()), optimizer.get_state()
        if teacher:
            self.optimizer_state |= {f"teacher.{key}": value for key, value in teacher.network.state_dict().items()}

    def restore_state(
        self, network: torch.nn.Module, optimizer: CombinedOptimizer, teacher: Teacher | None = None
    ) -> None:
        """Load the stored state into `network`, `optimizer` and `teacher`."""
        network.load_state_dict(self.weights)
        optimizer.load_state(self.optimizer_state)
        if teacher:
            teacher.network.load_state_dict(filter_by_prefix("teacher", self.optimizer_state))
