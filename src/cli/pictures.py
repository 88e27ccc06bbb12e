"""Turns pictures into .npy files, for `--samples`. See pictures.cpp.

The folder has request.json, and the pictures' paths in `files`. It gets one file for each batch,
named after the number of its first picture, and lastly `fault`, which is empty if all went well.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any


def convert(folder: Path, paths: list[str], request: dict[str, Any]) -> None:
    import numpy as np
    from PIL import Image, ImageOps

    def pixels_of(path: str) -> Any:
        try:
            with Image.open(path) as file:
                upright = ImageOps.exif_transpose(file)
                if upright.mode.startswith(("I", "F")):  # Pillow would clip them at 255.
                    raise ValueError("it has more than 8 bits a channel. Save it with numpy.save")
                picture = upright.convert("L" if request["channels"] == "grey" else "RGB")
        except Exception as error:  # The decoders' exceptions have no narrower base in common.
            raise ValueError(f'cannot read the picture "{path}": {error}') from error
        if request["size"]:
            picture = ImageOps.fit(picture, request["size"][::-1], Image.Resampling.BILINEAR)
        pixels = np.atleast_3d(np.asarray(picture))
        if request["channels"] == "bgr":
            pixels = pixels[..., ::-1]
        if not request["as_bytes"]:
            scaled = pixels * (request["range"] / 255) - request["means"]
            pixels = (scaled / request["deviations"]).astype(np.float32)
        return pixels.transpose(2, 0, 1) if request["channels_first"] else pixels

    count = request["batch"] or 1
    for first in range(0, len(paths), count):
        # The first pictures fill up the last batch.
        batch = np.stack([pixels_of(paths[(first + i) % len(paths)]) for i in range(count)])
        np.save(folder / f"{first}.npy", batch if request["batch"] else batch[0])


def main() -> None:
    folder, fault = Path(sys.argv[1]), ""
    paths = [os.fsdecode(path) for path in (folder / "files").read_bytes().split(b"\0")[:-1]]
    try:
        convert(folder, paths, json.loads((folder / "request.json").read_bytes()))
    except ImportError as error:
        remedy = "Install Pillow and NumPy there, or name another interpreter in QUENCH_PYTHON"
        fault = f"cannot read pictures with {sys.executable}: {error}. {remedy}"
    except (ValueError, OSError) as error:
        fault = str(error)
    (folder / "fault").write_bytes(os.fsencode(fault))


if __name__ == "__main__":
    main()
