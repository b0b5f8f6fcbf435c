"""Export of a model's networks as ONNX files for other programs. See docs/onnx.md."""

from collections.abc import Sequence

from gumpnet.networks.onnx_export import convert_to_onnx
from gumpnet.reporting import Reporter
from gumpnet.store.model import MODEL_FILE, Model


def build_onnx_files(models: Sequence[Model], reporter: Reporter) -> dict[str, bytes]:
    """Convert `models` to ONNX, and return the file contents by path relative to the directory or archive."""
    files = {}
    for model in models:
        metadata, weights = model.metadata, model.load_weights()
        directory = f"fold_{metadata.fold}"
        files[f"{directory}/{MODEL_FILE}"] = model.read_file(MODEL_FILE)
        for stage in metadata.configuration.stages:
            name = f"{directory}/{stage}.onnx"
            files[name], error = convert_to_onnx(stage, weights[stage], metadata.configuration, metadata.labels)
            reporter.say(f"{name} agrees with torch: its largest relative error is {error:.1g}.")
        if classes := metadata.atlas_classes:
            reporter.say(f"{', '.join(classes)} are initialized from atlases, which are not exported.")
    return files
