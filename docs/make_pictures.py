"""Render the figures of the documentation: a held-out phantom, segmented by the model that `gump demo` trained.

python docs/make_pictures.py gump-demo
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from gumpnet.data.phantoms import create_pelvis_phantom
from gumpnet.imaging.io.nifti import save_nifti

IMAGE_DIRECTORY = Path(__file__).parent / "images"
SLICE_INDEX = 36


def save_figure(source: Path, name: str) -> None:
    Image.open(source).convert("RGB").save(IMAGE_DIRECTORY / f"{name}.png", optimize=True)


def main(demo_directory: Path, work_directory: Path) -> None:
    scan, output = work_directory / "in/phantom.nii.gz", work_directory / "out"
    save_nifti(create_pelvis_phantom(200, (112, 112, 64))[0], scan)
    gump = (sys.executable, "-m", "gumpnet")
    model = ("-m", demo_directory / "results/Dataset001_Phantoms")
    scan_options, directory_options = (*model, "-i", scan, "-o", output), (*model, "-i", scan.parent, "-o", output)
    subprocess.run([*gump, "predict", *scan_options, "--preview"], check=True)
    subprocess.run([*gump, "explain", *scan_options, "--slices", str(SLICE_INDEX)], check=True)
    save_figure(output / "phantom.png", "preview")
    for kind in ("boxes", "evolution", "edges"):
        save_figure(output / f"phantom.slice{SLICE_INDEX:04d}.{kind}.png", kind)
    for seed in (201, 202, 203):
        save_nifti(create_pelvis_phantom(seed, (112, 112, 64))[0], scan.with_name(f"phantom{seed}.nii.gz"))
    subprocess.run([*gump, "predict", *directory_options], check=True)
    with (
        subprocess.Popen(
            [*gump, "review", *directory_options, "--no-browser"], stdout=subprocess.PIPE, text=True
        ) as server,
        sync_playwright() as playwright,
    ):
        try:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1280, "height": 720})
            page.goto(next(match[0] for line in server.stdout if (match := re.search(r"http://\S+", line))))
            page.wait_for_selector("main[aria-busy=false]")
            page.locator("[data-plane=axial] input").fill(str(SLICE_INDEX))
            page.keyboard.press("c")
            page.wait_for_selector("#surface[aria-busy=false]")
            page.locator("[data-plane=axial] > canvas").hover(position={"x": 150, "y": 330})
            page.screenshot(path=work_directory / "review.png")
        finally:
            server.terminate()
    save_figure(work_directory / "review.png", "review")


if __name__ == "__main__":
    IMAGE_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        main(Path(sys.argv[1]), Path(directory))
