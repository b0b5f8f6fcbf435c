"""Decide which stored checkpoints a run can resume."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gumpnet.config.plans import Stage
from gumpnet.errors import GumpError
from gumpnet.store.model import MODEL_FILE, Model, StageRunConfig
from gumpnet.training.checkpoint import Checkpoint
from gumpnet.training.finalize import UNFINISHED_DIRECTORY
from gumpnet.training.run_config import TrainingOptions, find_config_differences


@dataclass(frozen=True)
class CheckpointStore:
    """The checkpoints and the finished model in the `directory` of a fold."""

    directory: Path
    options: TrainingOptions
    create_config: Callable[[Stage], StageRunConfig]

    def get_file(self, stage: Stage) -> Path:
        """Return the path of the checkpoint of `stage`."""
        return self.directory / UNFINISHED_DIRECTORY / f"{stage}.safetensors"

    def require_matching_model(self) -> None:
        """Raise an error unless the finished model was trained with the requested configuration."""
        stages = Model.open(self.directory).metadata.training
        if changes := {name for stage in stages for name in self._find_differences(stage, stages[stage].request)}:
            raise GumpError(
                f"{self.directory} contains a finished model, which differs in {' and '.join(sorted(changes))}. Add "
                "--overwrite to replace it; it stays in use until the new one is finished."
            )

    def open_checkpoints(self, stages: Sequence[Stage], on_restart: Callable[[Stage], None]) -> dict[Stage, Checkpoint]:
        """Load or create the checkpoints of `stages`, and call `on_restart` before creating one.

        A stage that was not requested is taken from the finished model if that matches, and is otherwise omitted.
        """
        checkpoints: dict[Stage, Checkpoint] = {}
        for stage in stages:
            if (file := self.get_file(stage)).is_file():
                stored = Checkpoint.load(file)
                changes = self._find_differences(stage, stored.config)
                if changes and stored.progress.steps and not self.options.overwrite:
                    raise GumpError(
                        f"{file} cannot be resumed after a change of {' and '.join(changes)}. "
                        "Undo the change, or add --overwrite to restart that stage."
                    )
                if not changes:
                    checkpoints[stage] = stored
        for stage in stages:
            if stage in checkpoints:
                continue
            if self.options.stage in (None, stage):
                on_restart(stage)
                # Saved before any step, so that a resumed run knows the options of the later stages.
                checkpoints[stage] = Checkpoint.from_config(self.create_config(stage))
                checkpoints[stage].save(self.get_file(stage))
            elif (self.directory / MODEL_FILE).is_file():
                model = Model.open(self.directory)
                trained = model.metadata.training.get(stage)
                if trained and not self._find_differences(stage, trained.request):
                    weights = model.load_weights()[stage]
                    checkpoints[stage] = Checkpoint(trained.request, trained.progress, [], weights, {})
        return checkpoints

    def _find_differences(self, stage: Stage, stored: StageRunConfig) -> list[str]:
        options = self.options if self.options.stage in (None, stage) else None
        return find_config_differences(stored, self.create_config(stage), options)
