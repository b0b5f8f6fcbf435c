"""Train the stages of a fold, then finalize its model. Until then, all state is in the directory `unfinished`."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gumpnet.config.plans import Stage
from gumpnet.data.dataset import UNLABELLED_DIRECTORY
from gumpnet.data.splits import choose_split
from gumpnet.errors import GumpError
from gumpnet.evaluation.summary import Summary
from gumpnet.files import lock_directory, remove_partial_files
from gumpnet.initialization.base import Initialization
from gumpnet.networks.backends.torch_backend import TorchBackend
from gumpnet.networks.device import Device
from gumpnet.networks.ensembles import DetectorEnsemble, LevelSetEnsemble
from gumpnet.networks.errors import translate_runtime_errors
from gumpnet.networks.weights import StateDict
from gumpnet.parallel import count_usable_cores
from gumpnet.paths import DataDirectories
from gumpnet.planning.prepared_dataset import PreparedDataset, lock_prepared_dataset
from gumpnet.preprocessing.cache import CachedCase
from gumpnet.reporting import NULL_REPORTER, Reporter
from gumpnet.store.model import MODEL_FILE
from gumpnet.training.atlas_selection import AtlasSelection
from gumpnet.training.checkpoint import Checkpoint
from gumpnet.training.dice_curve import DiceCurve
from gumpnet.training.distributed import DistributedContext, join_process_group
from gumpnet.training.finalize import UNFINISHED_DIRECTORY, finalize_model
from gumpnet.training.gpu_tuning import fit_schedule_to_memory
from gumpnet.training.initializations import InitializationsByCase, predict_initializations
from gumpnet.training.logs import LoggingReporter, draw_contour_figure, is_contour_figure_due, plot_progress
from gumpnet.training.loop import run_stage
from gumpnet.training.pretrained import load_pretrained_weights
from gumpnet.training.resume import CheckpointStore
from gumpnet.training.run_config import TrainingOptions, create_stage_run_config, limit_steps
from gumpnet.training.stages import STAGES, StageSetup, set_up_stage
from gumpnet.training.timing import format_duration, measure_seconds_per_step

_MAX_WORKER_COUNT = 12
_MIN_STEPS_TO_TIME = 200


@dataclass(frozen=True)
class TrainingResult:
    """The directory of a trained fold and its validation scores, if this call computed any."""

    output_directory: Path
    validation: Summary | None


def train(
    directories: DataDirectories,
    dataset: str,
    configuration: str,
    options: TrainingOptions,
    reporter: Reporter = NULL_REPORTER,
) -> TrainingResult | None:
    """Train `configuration` on fold `options.fold` of `dataset`. Under torchrun, only rank 0 returns a result."""
    results = list(train_folds(directories, dataset, configuration, options, [options.fold], reporter))
    return results[0] if results else None


def train_folds(
    directories: DataDirectories,
    dataset: str,
    configuration: str,
    options: TrainingOptions,
    folds: Sequence[str],
    reporter: Reporter = NULL_REPORTER,
) -> Iterator[TrainingResult]:
    """Train `folds` in sequence, ignoring `options.fold`. All folds are checked before the first one is trained."""
    device = Device.choose(options.device, reporter)
    with (
        lock_prepared_dataset(directories, dataset, configuration) as prepared,
        join_process_group(device) as context,
        translate_runtime_errors("Lower batch_size in plans.json, or use a larger device."),
    ):
        runs = [_Run(directories, prepared, replace(options, fold=fold), device, context, reporter) for fold in folds]
        while runs:
            run = runs.pop(0)
            if context.rank:
                run.train_as_worker()
                continue
            if folds[1:]:
                reporter.say(f"Fold {run.options.fold} ({len(folds) - len(runs)} of {len(folds)}).")
            with lock_directory(run.directory):
                remove_partial_files(run.directory)
                result = TrainingResult(run.directory, run.train_and_finalize())
            yield result


class _Run:
    """The training of one fold. `STAGES` defines what differs between its stages."""

    def __init__(
        self,
        directories: DataDirectories,
        prepared: PreparedDataset,
        options: TrainingOptions,
        device: Device,
        context: DistributedContext,
        reporter: Reporter,
    ) -> None:
        self.prepared, self.options, self.device, self.context = prepared, options, device, context
        self.configuration, self.labels = prepared.configuration, prepared.raw.labels
        self.split = choose_split(prepared.splits, options.fold, list(prepared.cached))
        self.cases = [prepared.cached[name] for name in sorted(self.split.train)]
        for index, name in enumerate(self.labels.names):
            if not any(index in case.slices_by_class for case in self.cases):
                raise GumpError(
                    f'No training case of fold {options.fold} contains "{name}". Train another fold, or use -f all.'
                )
        self.slice_count = sum(case.orientation.shape[0] for case in self.cases)
        self.unlabelled = prepared.select_unlabelled_cases(self.split)
        self.all_cases = [*self.cases, *self.unlabelled]
        stages = self.configuration.stages
        if options.stage not in (None, *stages):
            raise GumpError(f'These plans have no stage "{options.stage}", only {", ".join(stages)}. Omit --stage.')
        self.requested_stages: list[Stage] = [options.stage] if options.stage else stages
        # On a CPU, data loader workers would only take cores from the network.
        spare_cores = 0 if device.is_cpu else max(count_usable_cores() // context.world_size - 1, 0)
        self.worker_count = min(spare_cores, _MAX_WORKER_COUNT) if options.workers is None else options.workers
        dataset_directory = directories.results / prepared.raw.directory.name
        self.directory = dataset_directory / prepared.configuration_name / f"fold_{options.fold}"
        self.contours_directory = self.directory / "contours"
        self.reporter = LoggingReporter(self.directory / "training.log", reporter)
        self.atlases = AtlasSelection(prepared, self.cases, self.directory)
        self.store = CheckpointStore(
            self.directory,
            options,
            lambda stage: create_stage_run_config(
                stage, prepared, self.split, self.unlabelled, options, "cpu" if device.is_cpu else "gpu"
            ),
        )
        self.checkpoints: dict[Stage, Checkpoint] = {}

    def train_as_worker(self) -> None:
        """Train each stage that rank 0 broadcasts."""
        while task := self.context.broadcast_from_rank_zero():
            stage, checkpoint, initializations = task
            seed = checkpoint.config.seed
            setup = set_up_stage(stage, self.all_cases, self.configuration, self.labels, seed, initializations)
            run_stage(setup, checkpoint, self.device, self.worker_count, lambda: None, NULL_REPORTER, self.context)

    def train_and_finalize(self) -> Summary | None:
        """Train the requested stages on rank 0, and finalize the model if all stages are then finished."""
        if (self.directory / MODEL_FILE).is_file() and not self.options.overwrite:
            self.store.require_matching_model()
            self.reporter.say(f"{self.directory} is finished already. To train it again, add --overwrite.")
            self.context.broadcast_from_rank_zero(None)
            return None
        self.checkpoints = self.store.open_checkpoints(self.configuration.stages, self._discard_stage_outputs)
        self._report_unlabelled_cases()
        self._report_expected_duration()
        for stage in self.requested_stages:
            if not self._is_finished(stage):
                self._train_stage(stage)
            if (compute_map50 := STAGES[stage].compute_map50) and self.split.val:
                cases, weights = [self.prepared.cached[n] for n in self.split.val], self.checkpoints[stage].weights
                score = compute_map50(weights, cases, self.configuration, self.labels, self.device)
                self.reporter.say(f"{STAGES[stage].title}: mAP@0.5 is {score:.3f} on the validation slices.")
        self.context.broadcast_from_rank_zero(None)
        for stage in self.configuration.stages:
            if not self._is_finished(stage):
                self.reporter.say(f"The model is finished once --stage {stage} is trained too.")
                return None
        fold, atlases = self.options.fold, self.atlases.load_state_dict()
        summary = finalize_model(
            self.prepared, fold, self.split, self.checkpoints, atlases, self.directory, self.device, self.reporter
        )
        shutil.rmtree(self.directory / UNFINISHED_DIRECTORY)
        self.reporter.say(f"The model is finished: {self.directory}")
        return summary

    def _is_finished(self, stage: Stage) -> bool:
        return stage in self.checkpoints and self.checkpoints[stage].progress.finished

    def _discard_stage_outputs(self, stage: Stage) -> None:
        if STAGES[stage].selects_atlases:
            self.atlases.file.unlink(missing_ok=True)

    def _report_unlabelled_cases(self) -> None:
        if self.unlabelled:
            self.reporter.say(f"Learning from {len(self.unlabelled)} unlabelled scans too.")
        if count := len(self.prepared.unlabelled) - len(self.unlabelled):
            reason = "they are validation cases" if self.configuration.has_coarse_masks else "there are no coarse masks"
            self.reporter.say(f"{count} of the scans in {UNLABELLED_DIRECTORY} are excluded because {reason}.")

    def _report_expected_duration(self) -> None:
        durations_s, world_size = [], self.context.world_size
        for stage in self.requested_stages:
            config, progress = self.checkpoints[stage].config, self.checkpoints[stage].progress
            steps = config.schedule.epochs * config.schedule.get_steps_per_epoch(self.slice_count) - progress.steps
            if config.minutes and not progress.finished:
                durations_s.append(60 * config.minutes - progress.seconds)
            elif steps >= _MIN_STEPS_TO_TIME and not progress.finished:
                if STAGES[stage].selects_atlases and self.atlases.is_pending:
                    steps += min(steps, self.atlases.baseline_steps)
                setup = set_up_stage(stage, self.all_cases, self.configuration, self.labels, config.seed)
                batch_size = fit_schedule_to_memory(setup, config.schedule, self.device, world_size).batch_size
                step_s = measure_seconds_per_step(setup, batch_size // world_size, self.device, self.worker_count)
                durations_s.append(step_s * steps * config.schedule.batch_size / batch_size)
        if durations_s:
            self.reporter.say(f"Training should take about {format_duration(sum(durations_s))}, excluding validation.")

    def _run_baseline(self, stage: Stage, cases: list[CachedCase], holdout: CachedCase) -> Sequence[Initialization]:
        """Train `stage` briefly on `cases`, and return its initializations for `holdout`."""
        setup = replace(self._create_setup(stage, cases, None, NULL_REPORTER), title="Baseline detector")
        config = limit_steps(self.checkpoints[stage].config, self.atlases.baseline_steps, self.slice_count)
        schedule = fit_schedule_to_memory(setup, config.schedule, self.device, 1)
        checkpoint = Checkpoint.from_config(config.model_copy(update={"schedule": schedule}))
        run_stage(setup, checkpoint, self.device, self.worker_count, lambda: None, self.reporter)
        return self._run_detector([holdout], checkpoint.weights)[holdout.name]

    def _run_detector(self, cases: list[CachedCase], weights: StateDict) -> InitializationsByCase:
        ensemble = DetectorEnsemble([weights], self.configuration, self.labels, TorchBackend(self.device))
        return predict_initializations(ensemble, cases)

    def _compute_initializations(self, stage: Stage, cases: list[CachedCase]) -> InitializationsByCase | None:
        """Return the initializations that `stage` is trained on, or None if it needs no predicted ones."""
        source = STAGES[stage].initialized_by
        if source is None or not self.configuration.has_coarse_masks:
            return None
        if not self._is_finished(source):
            raise GumpError(f'Stage "{stage}" needs the initializations of "{source}". Train --stage {source} first.')
        return self._run_detector(cases, self.checkpoints[source].weights)

    def _create_setup(
        self, stage: Stage, cases: list[CachedCase], initializations: InitializationsByCase | None, reporter: Reporter
    ) -> StageSetup:
        checkpoint, pretrained = self.checkpoints[stage], self.options.pretrained
        setup = set_up_stage(stage, cases, self.configuration, self.labels, checkpoint.config.seed, initializations)
        if checkpoint.config.pretrained_hash and not checkpoint.weights:
            if pretrained is None:
                raise GumpError("This run was started with -pretrained_weights. Pass that option again to resume it.")
            fraction = load_pretrained_weights(setup.network, stage, self.configuration, self.labels, pretrained)
            reporter.say(f"{setup.title}: {fraction:.0%} of the weights come from {pretrained.metadata.name}.")
            if fraction < 0.5:
                reporter.say("The architectures differ. To match them, pass that model to plan_and_preprocess --like.")
        return setup

    def _train_stage(self, stage: Stage) -> None:
        definition, checkpoint, world_size = STAGES[stage], self.checkpoints[stage], self.context.world_size
        config, steps = checkpoint.config, checkpoint.progress.steps
        if definition.selects_atlases and self.atlases.is_pending:
            self.atlases.select_and_save(lambda cases, case: self._run_baseline(stage, cases, case), self.reporter)
        initializations = self._compute_initializations(stage, self.all_cases)
        setup = self._create_setup(stage, self.all_cases, initializations, self.reporter)
        if not steps:
            schedule = fit_schedule_to_memory(setup, config.schedule, self.device, world_size)
            config = checkpoint.config = config.model_copy(update={"schedule": schedule})
        duration = f"{config.minutes:.3g} minutes" if config.minutes else f"{config.schedule.epochs} epochs"
        processes = f"{world_size} x " if world_size > 1 else ""
        resumed = f"; resuming after step {steps}" if steps else ""
        self.reporter.say(
            f"{setup.title}: {len(self.cases)} cases, {config.schedule_name} schedule, {duration}, batch "
            f"{config.schedule.batch_size}, seed {config.seed}, on {processes}{self.device}{resumed}."
        )

        cases = [self.prepared.cached[name] for name in sorted(self.split.val)]
        curve = DiceCurve(self.directory / "progress.json", cases, self.configuration, self.labels, self.device)
        curve.truncate_after(stage, steps)

        def save_progress() -> None:
            checkpoint.save(self.store.get_file(stage))
            curve.add_point(stage, self.checkpoints)
            panels = {
                STAGES[name].title: (self.checkpoints[name].progress, curve.dice_by_step.get(name, {}))
                for name in self.configuration.stages
                if name in self.checkpoints
            }
            plot_progress(self.directory / "progress.png", panels)
            if definition.evolves_contours:
                self._draw_contours(stage, checkpoint)

        if definition.evolves_contours and not steps:
            shutil.rmtree(self.contours_directory, ignore_errors=True)
        self.context.broadcast_from_rank_zero((stage, checkpoint, initializations))
        run_stage(setup, checkpoint, self.device, self.worker_count, save_progress, self.reporter, self.context)

    def _draw_contours(self, stage: Stage, checkpoint: Checkpoint) -> None:
        epoch = len(checkpoint.progress.epoch_losses) + bool(checkpoint.current_epoch_losses)
        if checkpoint.progress.finished or is_contour_figure_due(self.contours_directory, epoch):
            backend, case = TorchBackend(self.device), self.prepared.cached[min(self.split.val or self.split.train)]
            ensemble = LevelSetEnsemble([checkpoint.weights], self.configuration, self.labels, backend)
            initializations = (self._compute_initializations(stage, [case]) or {}).get(case.name)
            draw_contour_figure(self.contours_directory, epoch, ensemble, case, initializations)
