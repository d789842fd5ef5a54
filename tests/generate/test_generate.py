"""`seqpar generate` against stock diffusers."""

import errno
import json
import re
import shutil
import socket
import tempfile
from pathlib import Path
from unittest import mock

import av
import diffusers
import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from scripts.support import oracle
from seqpar.cli.main import main
from seqpar.families.generic.runner import Runner
from seqpar.weights import components, denoisers
from tests.generate.support import command, compiling, generate, latents, output
from tests.support import wan

MESH = ["--ulysses-degree", "2", "--ring-degree", "2"]


@pytest.mark.slow
def test_the_reference_command_on_four_ranks(saved, tmp_path):
    offload = ["--text-encoder-cpu-offload", "--pin-cpu-memory", "--dit-cpu-offload", "true", "--save-output"]
    log = wan.run("-m", "seqpar", *command(saved, "I2V", tmp_path), "--num-gpus=4", *MESH, *offload, "--fps=12")
    pipe = wan.pipeline("I2V")
    assert oracle.max_error(latents(tmp_path), pipe(**wan.arguments("I2V")).frames) < 1e-4
    for line in ("no effect on CPU", "seed: 7", "s per step", "peak memory", "text encoding", "decoding", " 0/4 "):
        assert log.count(line) == 1, log

    expected = pipe(**wan.arguments("I2V", output_type="np")).frames[0] * 255
    found = wan.frames(tmp_path / "out.mp4")
    assert found.shape == expected.shape and np.corrcoef(found.mean(3).ravel(), expected.mean(3).ravel())[0, 1] > 0.8
    with av.open(str(tmp_path / "out.mp4")) as video:
        stream = video.streams.video[0]
        assert (stream.codec_context.name, stream.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 12)
    data = (tmp_path / "out.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    assert sorted(path.name for path in wan.listing(tmp_path)) == ["out.latents.safetensors", "out.mp4"]


@pytest.mark.parametrize(
    ("variant", "with_image", "extra"),
    [
        ("T2V", False, MESH),
        ("TI2V", False, MESH),
        ("TI2V", True, MESH),
        ("I2V", True, ["--enable-cfg-parallel", "--use-fsdp-inference"]),
    ],
)
def test_latents_equal_stock_diffusers(on_ranks, saved, tmp_path, variant, with_image, extra):
    def call():
        return wan.arguments(variant, **{"image": wan.picture()} if with_image else {})

    on_ranks(4, generate, [*command(saved, variant, tmp_path, call()), *extra])
    stock = diffusers.WanImageToVideoPipeline if with_image else diffusers.WanPipeline
    assert oracle.max_error(latents(tmp_path), stock.from_pretrained(saved / variant)(**call()).frames) < 1e-4


def _with_local_attention(words):
    with mock.patch("seqpar.schedulers.attention", lambda q, k, v, **_: oracle.exact(q, k, v)[0].float()):
        generate(words)


def test_these_weights_would_expose_local_only_attention(on_ranks, saved, tmp_path):
    on_ranks(4, _with_local_attention, command(saved, "T2V", tmp_path))
    assert oracle.max_error(latents(tmp_path), wan.pipeline("T2V")(**wan.arguments("T2V")).frames) > 1e-2


@pytest.mark.slow
def test_two_torchrun_nodes_share_an_unset_seed(saved, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = [word for word in command(saved, "T2V", tmp_path) if word != "--seed=7"]
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    nodes = [wan.start(*launcher, f"--master-port={port}", f"--node-rank={n}", "-m", "seqpar", *words) for n in (0, 1)]
    try:
        logs = [node.communicate(timeout=300)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0], logs
    assert "ulysses 1 x ring 4" in logs[0]  # a node's 2 ranks do not divide the 3 heads
    generator = torch.Generator().manual_seed(int(re.findall(r"seed: (\d+)", logs[0])[0]))
    assert (
        oracle.max_error(latents(tmp_path), wan.pipeline("T2V")(**wan.arguments("T2V", generator=generator)).frames)
        < 1e-4
    )


def test_a_lora_reaches_both_sharded_experts_and_a_prompt_file_loads_once(on_ranks, saved, tmp_path):
    pipe, donor = wan.pipeline("T2V"), wan.pipeline("T2V").transformer
    torch.manual_seed(0)
    donor.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, target_modules=["to_q", "proj_out"], init_lora_weights=False))
    lora = tmp_path / "my lora.safetensors"
    save_file({f"transformer.{key}": x for key, x in peft.get_peft_model_state_dict(donor).items()}, lora)
    for expert in (pipe.transformer, pipe.transformer_2):
        expert.load_lora_adapter(load_file(lora), adapter_name="mine")
        expert.set_adapters("mine", 0.5)
    prompts = ["a red circle", "a green square"]
    (tmp_path / "prompts.txt").write_bytes("\ufeff{}\r\n\r\n{}\r\n".format(*prompts).encode())
    words = [word for word in command(saved, "T2V", tmp_path) if not word.startswith("--prompt")]
    words += [
        f"--prompt-path={tmp_path / 'prompts.txt'}",
        f"--lora-path={lora}",
        "--lora-scale=0.5",
        "--use-fsdp-inference",
    ]
    assert on_ranks(2, _count_loads, words) == [(1, 1), (0, 1)]
    for number, prompt in enumerate(prompts, 1):
        assert (
            oracle.max_error(latents(tmp_path, f"out_00{number}"), pipe(**wan.arguments("T2V", prompt=prompt)).frames)
            < 1e-4
        )

    save_file(
        {"transformer.nowhere.lora_A.weight": torch.ones(2, 2), "transformer.nowhere.lora_B.weight": torch.ones(2, 2)},
        lora,
    )
    assert main([*command(saved, "T2V", tmp_path), f"--lora-path={lora}"]) == 2


def _count_loads(words):
    with (
        mock.patch.object(components, "load", wraps=components.load) as parts,
        mock.patch.object(
            denoisers.Denoisers, "_load", autospec=True, side_effect=denoisers.Denoisers._load
        ) as experts,
    ):
        generate(words)
    return sum(call.args[1] == "text_encoder" for call in parts.call_args_list), experts.call_count


def test_enable_torch_compile(on_ranks, saved, tmp_path):
    assert on_ranks(2, compiling, [*command(saved, "T2V", tmp_path), "--enable-torch-compile", "--fuse-norms"]) == [
        4,
        4,
    ]
    assert oracle.max_error(latents(tmp_path), wan.pipeline("T2V")(**wan.arguments("T2V")).frames) < 1e-4


@pytest.mark.parametrize("failing", ["seqpar.wan.vae.parallel.WrappedVae.decode_frames", "av.VideoFrame"])
def test_a_failed_decode_or_encode_keeps_the_latents_and_says_how_to_finish(tmp_path, capsys, failing):
    words = ["generate", "--num-inference-steps=2", "--seed=1", f"--output-path={tmp_path}", "--output-file-name=out"]
    with mock.patch(
        failing, side_effect=MemoryError("no room"), **{"from_ndarray.side_effect": MemoryError("no room")}
    ):
        assert main(words) == 1
    (kept,) = wan.listing(tmp_path)
    message = capsys.readouterr().err
    assert f"--from-latents {kept}" in message and "no room" in message
    assert main([*words, "--from-latents", str(kept)]) == 0 and main([*words, "--output-file-name=direct"]) == 0
    assert np.array_equal(wan.frames(tmp_path / "out.mp4"), wan.frames(tmp_path / "direct.mp4"))


def test_a_default_name_never_overwrites(tmp_path):
    (tmp_path / "a_red_circle.mp4").write_text("precious")
    assert (
        main(
            [
                "generate",
                "--prompt=a red/circle!",
                "--num-inference-steps=1",
                "--num-frames=1",
                f"--output-path={tmp_path}",
            ]
        )
        == 0
    )
    assert (tmp_path / "a_red_circle.mp4").read_text() == "precious"
    assert wan.frames(tmp_path / "a_red_circle-2.mp4").shape == (1, 80, 80, 3)


def test_a_bf16_decoder_changes_the_pixels_a_little_and_the_latents_not_at_all(tmp_path):
    words = ["generate", "--device=cpu", "--num-inference-steps=2", "--num-frames=5", "--seed=1", "--save-latents"]
    for precision in ("fp32", "bf16"):
        generate([*words, f"--output-path={tmp_path}", f"--output-file-name={precision}", "--vae-precision", precision])
    assert torch.equal(latents(tmp_path, "fp32"), latents(tmp_path, "bf16"))
    assert 0 < np.abs(wan.frames(tmp_path / "fp32.mp4").astype(int) - wan.frames(tmp_path / "bf16.mp4")).mean() < 2


def test_sglangs_spellings_and_a_warm_up_leave_the_result_alone(on_ranks, saved, tmp_path):
    spellings = ["--attention-backend=fa", "--sp-degree=2", "--tp-size=1", "--warmup"]
    on_ranks(2, generate, [*command(saved, "T2V", tmp_path), *spellings])
    assert oracle.max_error(latents(tmp_path), wan.pipeline("T2V")(**wan.arguments("T2V")).frames) < 1e-4


def test_a_last_frame(on_ranks, saved, tmp_path):
    (last := wan.picture(24, 32)).save(tmp_path / "last.png")
    on_ranks(2, generate, [*command(saved, "I2V", tmp_path), f"--last-image-path={tmp_path / 'last.png'}"])
    with_it, without = (wan.pipeline("I2V")(**wan.arguments("I2V", last_image=x)).frames for x in (last, None))
    assert oracle.max_error(latents(tmp_path), with_it) < 1e-4 < oracle.max_error(without, with_it) / 10


def test_one_seed_gives_one_video_with_a_stochastic_scheduler(on_ranks, saved, tmp_path):
    pipe = wan.pipeline("T2V")
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    pipe.save_pretrained(tmp_path / "T2V")
    generate(command(tmp_path, "T2V", tmp_path / "one"))
    on_ranks(2, generate, [*command(tmp_path, "T2V", tmp_path / "two"), "--enable-cfg-parallel"])
    assert oracle.max_error(latents(tmp_path / "one"), latents(tmp_path / "two")) < 1e-4
    assert oracle.max_error(latents(tmp_path / "one"), pipe(**wan.arguments("T2V")).frames) > 1e-2


@pytest.mark.parametrize("mishap", ["removed", "now a file", "removed in a failing decode", "full"])
def test_denoising_outlives_its_folder(mishap, tmp_path, monkeypatch, capsys):
    folder, denoise, write = tmp_path / "out", Runner.denoise, Path.write_bytes
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def full(path, data=b"", *_):
        write(path, data[:9] if path.parent == folder else data)
        if path.parent == folder:
            raise OSError(errno.ENOSPC, "No space left on device")

    def failing_decode(*_):
        shutil.rmtree(folder)
        raise MemoryError

    def denoise_then_mishap(*args):
        if mishap == "full":
            monkeypatch.setattr(Path, "write_bytes", full)
            monkeypatch.setattr("seqpar.media.encoding.write", lambda path, **_: full(path))
        elif mishap == "removed in a failing decode":
            monkeypatch.setattr(Runner, "decode", failing_decode)
        else:
            shutil.rmtree(folder)
            folder.touch() if mishap == "now a file" else None
        return denoise(*args)

    monkeypatch.setattr(Runner, "denoise", denoise_then_mishap)
    code = main(["generate", "--num-inference-steps=1", "--num-frames=1", *output(folder)])
    if mishap == "removed":
        assert code == 0 and sorted(path.name for path in wan.listing(folder)) == ["out.latents.safetensors", "out.mp4"]
    else:
        (kept,) = re.findall(r"--from-latents '?(/.*safetensors)", capsys.readouterr().err)
        assert code == 1 and load_file(kept)["latents"].shape == (1, 4, 1, 10, 10)
    assert not list(tmp_path.rglob("*.part"))


def test_json_lines_hold_a_request_each_and_the_timings_are_dumped(on_ranks, saved, tmp_path):
    first = {"prompt": "a red circle", "seed": 3.0, "num_frames": 5, "output_file_name": "mine"}
    second = {"prompt": "a green square", "height": 64, "image_path": str(saved / "first frame.png")}
    (tmp_path / "requests.txt").write_text(f"\ufeff{json.dumps(first)}\r\n\r\n{json.dumps(second)}\r\n")
    words = [word for word in command(saved, "TI2V", tmp_path) if not word.startswith("--prompt")]
    words += [f"--prompt-path={tmp_path / 'requests.txt'}", f"--perf-dump-path={tmp_path / 'new/perf.json'}"]
    on_ranks(2, generate, words)

    expected = wan.arguments("TI2V", prompt=first["prompt"], num_frames=5, generator=torch.Generator().manual_seed(3))
    assert oracle.max_error(latents(tmp_path, "mine"), wan.pipeline("TI2V")(**expected).frames) < 1e-4
    expected = wan.arguments("TI2V", prompt=second["prompt"], height=64, image=wan.picture())
    pipe = diffusers.WanImageToVideoPipeline.from_pretrained(saved / "TI2V")
    assert oracle.max_error(latents(tmp_path), pipe(**expected).frames) < 1e-4
    dump = json.loads((tmp_path / "new/perf.json").read_text())
    assert [(x["seed"], x["frames"], Path(x["path"]).name) for x in dump["requests"]] == [
        (3, 5, "mine.mp4"),
        (7, 9, "out.mp4"),
    ]
    timings = dump["requests"][1]["timings"]
    assert 0 < timings["image_encoding"] + timings["denoising"] + timings["decoding"] < timings["total"]
    assert dump["loading"]["loading"] > 0 < dump["peak_memory_bytes"]
