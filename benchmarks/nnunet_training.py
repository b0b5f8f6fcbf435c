"""Train nnU-Net's 2d configuration, fold 0, without mirroring, for a set time; its learning rate decays over that time.

python benchmarks/nnunet_training.py DATASET_ID MINUTES cpu|cuda [--validate]

With 0 minutes it saves random weights that predict only background, which serve for timing predictions.
"""

import sys
import time

import torch
from nnunetv2.run.run_training import get_trainer_from_args

TRAINER = "nnUNetTrainerNoMirroring"


def main(dataset: str, minutes: float, device: str, validate: bool) -> None:
    trainer = get_trainer_from_args(dataset, "2d", 0, TRAINER, device=torch.device(device))
    trainer.on_train_start()
    trainer.network.train()
    step_count, start_s = 0, time.monotonic()
    while (elapsed_s := time.monotonic() - start_s) < 60 * minutes:
        trainer.optimizer.param_groups[0]["lr"] = trainer.initial_lr * (1 - elapsed_s / (60 * minutes)) ** 0.9
        trainer.train_step(next(trainer.dataloader_train))
        step_count += 1
    if step_count:
        pixel_count = step_count * trainer.batch_size * torch.Size(trainer.configuration_manager.patch_size).numel()
        print(f"{step_count} steps; pixels per second: {pixel_count / elapsed_s:.0f}")
    else:
        trainer.network.decoder.seg_layers[-1].bias.data[0] = 100
    trainer.save_checkpoint(f"{trainer.output_folder}/checkpoint_final.pth")
    if validate:
        trainer.perform_actual_validation(False)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), sys.argv[3], "--validate" in sys.argv)
