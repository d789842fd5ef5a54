"""A sample of scripts/pipeline_matrix.py, and what the generic family gives every pipeline."""

import functools
import json
import threading

import av
import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline, FluxPipeline
from PIL import Image

import seqpar
from scripts import pipeline_matrix, pipeline_zoo
from seqpar.cli.main import main, parse
from seqpar.families import registry
from seqpar.families.generic import arguments
from seqpar.families.generic.dry_run import DryRun, Untraceable
from seqpar.families.generic.pipeline import PipelineClass
from seqpar.generate import inputs
from tests.generate.support import generate
from tests.generate.weight_files import save
from tests.support import wan

pytestmark = pytest.mark.slow
SMALL = {"height": 32, "width": 32, "num_inference_steps": 2}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: pipeline_zoo.save(f"{name}Pipeline", tmp_path_factory.mktemp(name)))


def words(folder, out, *flags):
    sizes = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    return [
        "generate",
        "--device=cpu",
        f"--model-path={folder}",
        "--prompt=a cat",
        f"--output-path={out}",
        *sizes,
        *flags,
    ]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("LTX2ImageToVideo", "--use-fsdp-inference"),  # sound
        ("MiniMaxH3Modular", "--use-fsdp-inference"),  # modular, with sound and no step callback
        ("WanVACE", ""),  # a video and a mask, with Wan's parallel VAE
        ("FluxInpaint", ""),
        ("SanaVideo", ""),  # it calls its length `frames`
        ("SkyReelsV2DiffusionForcing", ""),  # it copies its scheduler
        ("LTXI2VLongMultiPrompt", ""),  # it has a `seed` of its own, and misreads what a callback returns
        ("PRX", ""),  # its text encoder is half of a model
        ("ZImage", "--enable-cfg-parallel"),  # its batch is a list
    ],
)
def test_two_ranks_equal_stock_diffusers(name, flags, on_ranks, tmp_path):
    verdict, _ = on_ranks(2, pipeline_matrix.compare, f"{name}Pipeline", tmp_path, tuple(flags.split()))
    assert verdict.outcome == "equal", verdict


@pytest.mark.parametrize(
    ("name", "flag"),
    [("FluxInpaint", "--image-path"), ("WanVideoToVideo", "--video-path"), ("FluxControl", "--image-path")],
)
def test_an_input_that_is_needed_is_asked_for_before_loading(name, flag, folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr("seqpar.generate.batches.running.run_all", None)
    with pytest.raises(ValueError, match=f"{flag} is required by {name}Pipeline"):
        generate(words(folder_of(name), tmp_path))


def test_a_shift_or_a_guidance_that_is_no_argument_reaches_the_scheduler_or_the_guider(folder_of, tmp_path):
    folder, call = folder_of("HunyuanVideo15"), pipeline_zoo.SETUPS["HunyuanVideo15Pipeline"].call
    flags = "--seed=7", "--flow-shift=9", "--guidance-scale=2", "--output-file-name=out.mkv"
    generate(words(folder, tmp_path, *pipeline_matrix.flags_for(call, tmp_path), *flags))
    pipe = DiffusionPipeline.from_pretrained(folder)
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, shift=9.0)
    pipe.guider = pipe.guider.new(guidance_scale=2.0)
    expected = pipe(**call, generator=torch.Generator().manual_seed(7), output_type="np").frames[0] * 255
    assert np.abs(wan.frames(tmp_path / "out.mkv") - expected).max() < 1
    with pytest.raises(ValueError, match="--flow-shift is not a setting of QwenImagePipeline"):  # it computes its own
        generate(words(folder_of("QwenImage"), tmp_path, "--flow-shift=9"))


def test_a_switch_whose_name_ends_like_a_files_is_stored_and_used_again(folder_of, tmp_path):
    call = pipeline_zoo.SETUPS["Kandinsky6TI2VAPipeline"].call
    flags = (
        *pipeline_matrix.flags_for(call, tmp_path),
        "--pipeline-arg=sample_audio=false",
        "--output-file-name=out.mp4",
    )
    generate(words(folder_of("Kandinsky6TI2VA"), tmp_path, *flags))
    again = parse(["generate", f"--model-path={folder_of('Kandinsky6TI2VA')}", f"--config={tmp_path / 'out.mp4'}"])
    assert again.pipeline_args["sample_audio"] is False


def test_sound_goes_into_the_mp4(folder_of, tmp_path):
    call = pipeline_zoo.SETUPS["LTX2Pipeline"].call
    flags = *pipeline_matrix.flags_for(call, tmp_path), "--seed=7", "--output-file-name=out.mp4"
    generate(words(folder_of("LTX2"), tmp_path, *flags))
    expected = pipeline_zoo.run_stock("LTX2Pipeline", folder_of("LTX2"), 7).audio[0]
    with av.open(str(tmp_path / "out.mp4")) as video:
        found = np.concatenate([frame.to_ndarray() for frame in video.decode(audio=0)], 1)
    assert len(found) == len(expected) and 0 <= found.shape[1] - expected.shape[1] < 2048  # AAC pads its last block
    assert np.corrcoef(found[0, : expected.shape[1]], expected[0])[0, 1] > 0.5


def test_a_dry_runs_error_is_judged_by_its_cause_and_not_by_its_words(folder_of, tmp_path, monkeypatch, capsys):
    stock = FluxPipeline.__call__

    @functools.wraps(stock)
    def call(self, **arguments):
        if arguments["prompt"] == "wrong":
            raise ValueError("the metadata of this subclass is fake")
        self.vae.decoder.conv_in.weight.untyped_storage().tolist()  # which needs a tensor with data
        return stock(self, **arguments)

    monkeypatch.setattr(FluxPipeline, "__call__", call)
    assert main(words(folder_of("Flux"), tmp_path, "--prompt=wrong")) == 2
    assert "loading" not in capsys.readouterr().out
    assert main(words(folder_of("Flux"), tmp_path)) == 0
    assert "cannot run without weights" in capsys.readouterr().out


def test_a_size_that_cannot_be_known_in_advance_is_saved_and_named(folder_of, tmp_path, monkeypatch, capsys):
    stock = FluxPipeline.__call__
    narrower = functools.wraps(stock)(lambda self, **call: stock(self, **call | {"width": 16}))
    monkeypatch.setattr(FluxPipeline, "__call__", narrower)
    command = words(folder_of("Flux"), tmp_path)
    assert main(command) == 2 and "--width" in capsys.readouterr().err and not list(tmp_path.iterdir())
    monkeypatch.setattr(DryRun, "__call__", lambda *_: Untraceable("it reads its weights' values"))
    assert main(command) == 2 and "--width" in capsys.readouterr().err
    assert Image.open(tmp_path / "a_cat.png").size == (16, 32)


def _cancel_and_repeat(folder, out):
    steps, cancel = [], threading.Event()
    with seqpar.Generator(folder, device="cpu", output_path=out, seed=1, **SMALL) as model:
        first = model.generate("a cat", progress=lambda *step: steps.append(step), return_frames=True)
        with pytest.raises(seqpar.Cancelled):
            model.generate("a cat", num_inference_steps=50, progress=lambda *_: cancel.set(), cancel=cancel)
        return steps, first.frames, model.generate("a cat", return_frames=True).frames


def test_progress_and_cancelling_with_no_step_callback(folder_of, on_ranks, tmp_path):
    (steps, first, again), _ = on_ranks(2, _cancel_and_repeat, folder_of("FluxModular"), tmp_path)
    assert steps == [(1, 2), (2, 2)] and np.array_equal(first, again) and first.std() > 1


def kohya_lora(folder):
    """A LoRA for Flux's joined q, k and v, which only diffusers' converter can read, and the pipeline with it added."""
    pipe = DiffusionPipeline.from_pretrained(folder)
    attention, noise = pipe.transformer.transformer_blocks[0].attn, torch.Generator().manual_seed(0)
    width = attention.to_q.in_features
    down, up = torch.randn(2, width, generator=noise), torch.randn(3 * width, 2, generator=noise) / 4
    for layer, rows in zip((attention.to_q, attention.to_k, attention.to_v), up.chunk(3)):
        layer.weight.data += rows @ down / 2
    key = "lora_unet_double_blocks_0_img_attn_qkv"
    return {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up, f"{key}.alpha": torch.tensor(1.0)}, pipe


def assert_equals(path, pipe):
    expected = pipe("a cat", **SMALL, generator=torch.Generator().manual_seed(7), output_type="np").images[0] * 255
    assert np.abs(np.asarray(Image.open(path)) - expected).max() < 1


def test_a_lora_that_only_the_pipelines_converter_reads(folder_of, tmp_path):
    tensors, adapted = kohya_lora(folder := folder_of("Flux"))
    generate(words(folder, tmp_path, "--seed=7", f"--lora-path={save(tmp_path / 'a.safetensors', tensors)}"))
    assert_equals(tmp_path / "a_cat.png", adapted)
    with pytest.raises(AssertionError):
        assert_equals(tmp_path / "a_cat.png", DiffusionPipeline.from_pretrained(folder))
    stray = tensors | {"lora_unet_no_such_layer.lora_down.weight": torch.ones(2, 2)}
    with pytest.raises(ValueError, match="no_such_layer"):
        generate(words(folder, tmp_path, f"--lora-path={save(tmp_path / 'b.safetensors', stray)}"))


def test_a_denoiser_in_a_single_file(folder_of, tmp_path):
    _, changed = kohya_lora(folder := folder_of("Flux"))
    tensors = {f"model.diffusion_model.{name}": x for name, x in changed.transformer.state_dict().items()}
    path = save(tmp_path / "a.safetensors", tensors)
    generate(words(folder, tmp_path, "--seed=7", f"--transformer-weights-path={path}"))
    assert_equals(tmp_path / "a_cat.png", changed)


@pytest.mark.parametrize("flag", ["--quantization=fp8", "--quantization=int8", "--step-cache=1000"])
def test_a_lossy_flag_changes_the_result_alike_on_any_mesh(flag, folder_of, on_ranks, tmp_path):
    def command(name, *flags):
        return words(folder_of("QwenImage"), tmp_path, "--seed=7", f"--output-file-name={name}.png", *flags)

    generate(command("exact"))
    generate(command("one", flag))
    on_ranks(2, generate, command("two", flag, "--use-fsdp-inference"))
    exact, one, two = (np.asarray(Image.open(tmp_path / f"{name}.png"), int) for name in ("exact", "one", "two"))
    assert np.abs(one - two).max() <= 1 < np.abs(one - exact).max()


def test_plan_takes_any_pipeline_and_reads_no_weights(folder_of, hub, capsys):
    hub.repositories["some/model"] = folder_of("QwenImage")
    assert main(["plan", "--model-path=some/model", "--height=64", "--width=96", "--num-gpus=2", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["best"].startswith("--num-gpus 2") and plan["tokens"] >= 4 * 6
    assert not [name for name in hub.fetched if name.endswith(".safetensors")]


def test_an_image_keeps_its_transparency_for_a_pipeline_that_takes_it(folder_of):
    (picture := wan.picture(32, 32)).putalpha(100)
    kind = PipelineClass(registry.locate(str(folder_of("QwenImageLayered")))[0])
    assert np.array_equal(arguments.decoded(kind, {"image": inputs.to_rgb(picture)}, None)["image"], picture)
