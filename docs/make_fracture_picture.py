"""Render the README's figure: shaded views of the bundled trauma model's result for one PENGWIN test case.

python docs/make_fracture_picture.py pengwin_006_0000.nii.gz
"""

import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from gumpnet.api import Outputs, load_model
from gumpnet.export.rendering import render_shaded_views

VIEW_COUNT = 3


def main(scan: Path) -> None:
    masked = load_model("trauma").segment(scan).to_masked_scan()
    views = render_shaded_views({index: masked.get_mesh(index, Outputs()) for index in masked.patches})
    image = Image.fromarray(np.hstack([Image.open(io.BytesIO(png)) for *_, png in views[:VIEW_COUNT]]))
    image.save(Path(__file__).parent / "images/fracture.png", optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
