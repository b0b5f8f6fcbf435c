"""Count the FLOPs of a prediction, and derive a lower bound on its time from this CPU's peak convolution rate.

python benchmarks/floor.py -m MODEL SCAN
"""

import argparse
import timeit
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from gumpnet.api import load_model
from gumpnet.networks.ensembles import get_input_channels
from gumpnet.networks.graphs import build_inference_graph
from gumpnet.paths import DataDirectories
from gumpnet.store.registry import find_models

SIZE_PX = 64


def count_gflop(network: torch.nn.Module, *inputs: torch.Tensor) -> float:
    with FlopCounterMode(display=False) as counter:
        network(*inputs)
    return counter.get_total_flops() / 1e9


def measure_peak_gflop_per_s(dtype: torch.dtype) -> float:
    convolution = torch.nn.Conv2d(128, 128, 3, padding=1).to(dtype, memory_format=torch.channels_last)
    features = torch.rand(8, 128, SIZE_PX, SIZE_PX).to(dtype, memory_format=torch.channels_last)
    return count_gflop(convolution, features) / min(timeit.repeat(lambda: convolution(features), number=1, repeat=20))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", dest="model", required=True)
    parser.add_argument("scan", type=Path)
    arguments = parser.parse_args()
    predictor = load_model(arguments.model, device="cpu")
    segmenter, pixels = predictor.segmenter, {"detector": [], "levelset": []}
    for ensemble in (segmenter.initializers[0].ensemble, segmenter.level_set_ensemble):

        def count_pixels(output_names, slices, *other_inputs, stage=ensemble.stage, network=ensemble._networks[0]):
            pixels[stage].append(slices[:, 0].size)
            return network(output_names, slices, *other_inputs)

        ensemble._networks[0] = count_pixels
    predictor.segment(arguments.scan)
    weights, total_gflop = (
        find_models(DataDirectories.from_environment(), None, arguments.model, None, [])[0].load_weights(),
        0,
    )
    for stage, counts in pixels.items():
        network_arguments = segmenter.configuration, segmenter.labels
        inputs = [
            torch.rand(1, count, SIZE_PX, SIZE_PX) for count in get_input_channels(stage, *network_arguments).values()
        ]
        gflop_per_pixel = (
            count_gflop(build_inference_graph(stage, weights[stage], *network_arguments), *inputs) / SIZE_PX**2
        )
        total_gflop += gflop_per_pixel * sum(counts)
        print(f"{stage}: {sum(counts) / 1e6:.1f} million pixels at {gflop_per_pixel * 1e6:.1f} kFLOP")
    for dtype in (torch.float32, torch.bfloat16):
        rate = measure_peak_gflop_per_s(dtype)
        print(f"{dtype}: {rate:.0f} GFLOP/s, so a lower bound of {total_gflop / rate:.2f} s")


if __name__ == "__main__":
    main()
