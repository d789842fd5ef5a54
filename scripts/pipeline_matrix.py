"""Run `seqpar generate` on a tiny instance of each of diffusers' pipelines, and compare its files with stock diffusers.

A pipeline is equal if no pixel differs by more than one level of 255, and no sample of its sound by more than 1e-4.
It is refused if the command ends with one line and exit code 2. The script prints the manual's table, and fails if any
pipeline is wrong or ends in a traceback, or if under 90% are equal. Run it as `python -m scripts.pipeline_matrix`.
"""

import argparse
import contextlib
import io
import json
import logging
import re
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from PIL import Image

from seqpar import launch
from seqpar.cli.main import main as seqpar_command
from seqpar.comm import distributed
from seqpar.comm.agreement import all_gather_json
from seqpar.media import encoding
from seqpar.media.values import Clip

from . import pipeline_zoo
from .pipeline_zoo import other_shape

SEED = 7
FPS = 24
_FLAGS = {
    **dict.fromkeys(("image", "images", "reference_images", "cond_image", "control_image"), "image_path"),
    **dict.fromkeys(("mask_image", "mask", "control_mask"), "mask_path"),
    **dict.fromkeys(("video", "control_video", "driving_video", "pose_video", "face_video"), "video_path"),
    **dict.fromkeys(("num_frames", "frames", "video_length"), "num_frames"),
    **{"last_image": "last_image_path", "frame_rate": "fps"},
    **{name: name for name in ("prompt", "negative_prompt", "height", "width", "num_inference_steps", "fps")},
    **{name: name for name in ("guidance_scale", "true_cfg_scale")},
}


class Verdict(NamedTuple):
    outcome: str  # equal, refused, wrong or traceback
    detail: str


def flags_for(call: dict[str, Any], folder: Path, fps: int = FPS) -> list[str]:
    """The flags that a user would give for a stock call. Its images and videos are saved in `folder`, with no loss."""
    words = []
    for name in sorted(call, key=lambda name: list(_FLAGS).index(name) if name in _FLAGS else -1):
        value = call[name]
        values = value if name.endswith("images") or (name == "image" and isinstance(value, list)) else [value]
        for index, each in enumerate(values):
            if isinstance(each, Image.Image):
                each.save(each := folder / f"{name}{index}.png")
            elif isinstance(each, list) and each and isinstance(each[0], Image.Image):
                clip, each = Clip(np.stack(each)), folder / f"{name}.mkv"
                encoding.write(each, ".mkv", clip, fps=fps)
            flag = _FLAGS.get(name, "").replace("_", "-")
            text = str(each) if flag or isinstance(each, Path) else json.dumps(each)
            words.append(f"--{flag}={text}" if flag else f"--pipeline-arg={name}={text}")
    return words


def read_results(folder: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """All the frames or pictures that were saved, and any sound."""
    if not (video := folder / "out.mkv").exists():
        return np.stack([np.asarray(Image.open(path)) for path in sorted(folder.glob("*.png"), key=_number)]), None
    with av.open(str(video)) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    with av.open(str(video)) as container:
        chunks = [
            x.to_ndarray().reshape(-1, x.layout.nb_channels).T
            for s in container.streams.audio
            for x in container.decode(s)
        ]
    return frames, np.concatenate(chunks, 1) if chunks else None


def _number(path: Path) -> int:
    return int(re.sub(r"\D", "", path.stem) or 1)


def compare(name: str, folder: Path, flags: tuple[str, ...] = (), is_reshaped: bool = False) -> Verdict:
    """Every rank calls it with the same empty folder. Rank 0's verdict is the one that counts.

    If it `is_reshaped`, seqpar gets inputs that are twice as wide as the set-up's, and videos at twice the rate.
    """
    world, model, call = distributed.world("cpu"), folder / "model", pipeline_zoo.SETUPS[name].call
    (inputs := folder / f"inputs of rank {world.rank}").mkdir(parents=True)
    if world.rank == 0:
        with contextlib.redirect_stderr(io.StringIO()):  # progress bars
            pipeline_zoo.save(name, model)
            pixels, sound = vars(pipeline_zoo.run_stock(name, model, SEED)).values()
    is_video = all_gather_json(world, world.rank == 0 and pixels.ndim == 5 and "Layered" not in name)[0]
    wide = other_shape.widened(call) if is_reshaped else {}
    given = flags_for(call | other_shape.at_twice_the_rate(wide), inputs, 2 * FPS if wide else FPS)
    if any(other_shape.is_video(*argument) for argument in wide.items()):
        given.append(f"--fps={FPS}")
    words = ["generate", "--device=cpu", f"--model-path={model}", f"--seed={SEED}", *given, *flags]
    words += [f"--output-path={folder / 'results'}", f"--output-file-name=out.{'mkv' if is_video else 'png'}"]
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        code = seqpar_command(words)
    if code or world.rank > 0:
        return Verdict("refused" if code == 2 else "traceback", said.getvalue().partition("error: ")[2].strip())
    frames, found_sound = read_results(folder / "results")
    if wide:
        fitted = other_shape.for_stock(name, wide, *frames.shape[1:3])
        with contextlib.redirect_stderr(io.StringIO()):
            pixels, sound = vars(pipeline_zoo.run_stock(name, model, SEED, **fitted)).values()
    expected = (pixels * 255).round().reshape(-1, *pixels.shape[-3:])
    if frames.shape != expected.shape:
        return Verdict("wrong", f"{frames.shape} in place of {expected.shape}")
    if (error := np.abs(frames - expected).max()) > 1:
        return Verdict("wrong", f"a pixel differs by {error:g}")
    if sound is not None and (found_sound is None or np.abs(found_sound.ravel() - sound.ravel()).max() > 1e-4):
        return Verdict("wrong", "the sound differs")
    return Verdict("equal", "with no dry run" * ("cannot run without weights" in said.getvalue()))


def run(names: list[str], flags: tuple[str, ...], scratch: Path, is_reshaped: bool) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for name in names:
        verdict = compare(name, scratch / name, flags, is_reshaped)
        if launch.is_rank_zero():
            print(f"{name}: {verdict.outcome} {verdict.detail}", file=sys.stderr, flush=True)
            (scratch / name / "verdict.json").write_text(json.dumps(verdict))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flags are passed to `seqpar generate`.")
    parser.add_argument("--only", default="", help="a regular expression for the pipelines' class names")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--other-shape", action="store_true", help="give inputs of another shape and rate")
    arguments, flags = parser.parse_known_args()
    names = sorted(name for name in pipeline_zoo.SETUPS if re.search(arguments.only, name))
    with tempfile.TemporaryDirectory() as scratch:
        launch.run(run, (names, tuple(flags), Path(scratch), arguments.other_shape), arguments.ranks, device="cpu")
        verdicts = {name: Verdict(*json.loads(Path(scratch, name, "verdict.json").read_text())) for name in names}
    print("| outcome | count | pipelines |\n|---|---|---|")
    for verdict in sorted(set(verdicts.values())):
        alike = [name.removesuffix("Pipeline") for name in names if verdicts[name] == verdict]
        print(f"| {': '.join(filter(None, verdict)).splitlines()[0]} | {len(alike)} | {', '.join(alike)} |")
    outcomes = [verdict.outcome for verdict in verdicts.values()]
    return int(bool({"wrong", "traceback"} & {*outcomes}) or outcomes.count("equal") < 0.9 * len(outcomes))


if __name__ == "__main__":
    sys.exit(main())
