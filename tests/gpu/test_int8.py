"""8-bit attention on GPUs."""

import re

import pytest

from tests.generate.test_demo import seen_in
from tests.support import wan


@pytest.mark.slow
def test_a_clip_from_four_rtx_4090s_follows_its_prompt_and_reports_its_error(on_gpus, tmp_path):
    flags = "--num-gpus=4 --ulysses-degree=2 --ring-degree=2 --attention-backend=triton_int8 --wire=int8 --seed=7"
    command = (
        "-m",
        "seqpar",
        "generate",
        "--prompt=a red circle moving right",
        "--num-inference-steps=6",
        *flags.split(),
    )
    finished = on_gpus(*command, gpus=4, arch=89, gigabytes=24, cwd=tmp_path)
    assert "lossy: --wire int8, --attention-backend triton_int8" in finished.stdout
    assert "failed its check" not in finished.stderr
    assert 0.001 < float(re.search(r"8-bit attention had a relative error of ([\d.]+),", finished.stdout)[1]) < 0.02
    (video,) = tmp_path.glob("outputs/*.mp4")
    assert seen_in(wan.frames(video) / 255) == ("red", "right")
