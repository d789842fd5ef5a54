"""Every option of generation: those that are fixed when a model is loaded, and those of one request.

To add an option, add a field here and use it. Its flag, its keyword and its key in JSON Lines follow from the field,
and so does a field of the server's requests if `http` is set.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

from .option import ImageInput
from .option_set import OptionSet, option

GROUPS = {
    "what to generate": None,
    "sampling": "For Wan's three official models, the defaults are those of its makers.",
    "weights": None,
    "LoRAs": (
        "Repeat --lora-path to stack LoRAs. They apply to both experts unless --lora-path-2 is given. Then the two "
        "flags make separate lists, so a LoRA that is meant for both experts must be given to both flags."
    ),
    "ranks": None,
    "speed": None,
    "memory": "With none of these flags, seqpar chooses what fits. A switch that is set to false is never chosen.",
    "lossy speed-ups": None,
    "output": None,
}
"""The headings of `--help`, in order, each with its description."""

INPUT_OPTIONS = ("image_path", "last_image_path", "mask_path", "video_path", "audio_path")
"""The options of a request that name its input files."""

_SCALE, _LORA_SCALE = (0, 1000), (-100, 100)


@dataclass(frozen=True, kw_only=True)
class LoraOptions(OptionSet):
    """The LoRAs that a model is loaded with. A request may give its own, in place of those."""

    lora_path: tuple[str, ...] | None = option(
        "a safetensors file, a folder, or HUB_ID[/FILE]", "LoRAs", for_any_model=True, is_path=True
    )
    lora_weight_name: tuple[str, ...] | None = option(
        "the file to take from that folder or repository", "LoRAs", for_any_model=True
    )
    lora_scale: tuple[float, ...] | None = option(
        "the strength: give one for all the LoRAs, or one for each (default: 1)",
        "LoRAs",
        limits=_LORA_SCALE,
        for_any_model=True,
    )
    lora_path_2: tuple[str, ...] | None = option(
        "a LoRA in the low-noise expert's own list", "LoRAs", for_any_model=True, is_path=True
    )
    lora_weight_name_2: tuple[str, ...] | None = option(
        "as --lora-weight-name, for the low-noise expert", "LoRAs", for_any_model=True
    )
    lora_scale_2: tuple[float, ...] | None = option(
        "as --lora-scale, for the low-noise expert", "LoRAs", limits=_LORA_SCALE, for_any_model=True
    )

    def given_lora_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.given().items() if name in LoraOptions.options()}


@dataclass(frozen=True)
class LoadOptions(LoraOptions):
    """The options that are fixed when a model is loaded."""

    model_path: str | None = option(
        "a hub id or a diffusers folder (default: a small built-in model)", "weights", is_path=True
    )
    revision: str | None = option("the branch, tag or commit of a hub id", "weights")
    transformer_weights_path: str | None = option(
        "a safetensors or GGUF file that replaces the transformer, or the high-noise expert if there are two",
        "weights",
        is_path=True,
    )
    transformer_weights_path_2: str | None = option(
        "a safetensors or GGUF file that replaces the low-noise expert", "weights", is_path=True
    )
    vae_path: str | None = option("a safetensors file that replaces the VAE", "weights", is_path=True)
    text_encoder_path: str | None = option(
        "a safetensors or GGUF file that replaces the text encoder", "weights", is_path=True
    )

    base_lora_path: tuple[str, ...] | None = option(
        "a LoRA that is part of the model, as a recipe's is: --lora-path and a request's LoRAs add to it",
        "LoRAs",
        is_path=True,
    )
    base_lora_path_2: tuple[str, ...] | None = option(
        "as --base-lora-path, for the low-noise expert", "LoRAs", is_path=True
    )
    lora_merge_mode: Literal["auto", "dynamic", "merge"] = option(
        "merge rounds the LoRAs into the weights, which is faster, and dynamic keeps them separate. The default merges "
        "only base LoRAs, and only into weights that seqpar quantises",
        "LoRAs",
        "auto",
    )

    device: Literal["cpu", "cuda"] | None = option("where the ranks run (default: on GPUs, if there are any)", "ranks")
    num_gpus: int | None = option("how many ranks to start, on GPUs or on CPU", "ranks")
    dp_size: int = option(
        "how many replicas share those ranks, each making other requests (default: 1)", "ranks", 1, limits=(1, 4096)
    )
    ray_address: str | None = option(
        "place the replicas on this Ray cluster, each within one machine: HOST:PORT, or auto", "ranks"
    )
    ulysses_degree: int | None = option("how many ranks share the heads, through all-to-all", "ranks")
    ring_degree: int | None = option("how many ranks pass keys and values around a ring", "ranks")
    sp_degree: int | None = option("the product of those two degrees, which is only checked", "ranks")
    tp_size: int = option("must be 1, since there is no tensor parallelism", "ranks", 1)
    enable_cfg_parallel: bool = option("run the two guidance passes on the two halves of the ranks", "ranks", False)
    dist_timeout: float | None = option("seconds after which a stalled rank ends the job", "ranks", limits=(1, 10**7))

    attention_backend: str | None = option("`seqpar doctor` lists the backends (default: auto)", "speed")
    enable_torch_compile: bool = option("compile the transformer's blocks", "speed", False)
    warmup: bool = option("first run one step of each expert, so that the timings leave out compiling", "speed", False)
    fuse_norms: bool | None = option("run norms, RoPE and modulation in Triton kernels (default: on GPUs)", "speed")

    max_gpu_memory: float | None = option(
        "the most that seqpar's tensors may take on each GPU, in 10^9 bytes (default: what the card has free, less 1)",
        "memory",
        limits=(1e-9, 10**6),
        metavar="GB",
        gpu_only=True,
    )
    use_fsdp_inference: bool | None = option("shard the transformers' weights over the ranks", "memory")
    dit_cpu_offload: bool | None = option("keep the idle expert on the host", "memory", gpu_only=True)
    dit_layerwise_offload: bool | None = option(
        "stream the transformers' blocks from the host", "memory", gpu_only=True
    )
    text_encoder_cpu_offload: bool | None = option("stream the text encoder from the host", "memory", gpu_only=True)
    vae_cpu_offload: bool | None = option("keep the VAE on the host while denoising", "memory", gpu_only=True)
    pin_cpu_memory: bool = option(
        "pin the offloaded transformer weights, for faster copies", "memory", False, gpu_only=True
    )

    fast: bool = option(
        "choose the 8-bit and bfloat16 paths that suit this card and its link. It skips no step and no tile, and the "
        "flags that you give win",
        "lossy speed-ups",
        False,
        lossy=True,
    )
    quantization: Literal["fp8", "int8", "none"] | None = option(
        "run the blocks' linear layers in 8 bits, which halves their memory: int8 suits GeForce and Ampere cards, and "
        "fp8 Hopper and Blackwell; none also keeps a quantised file's matmuls from rounding their inputs",
        "lossy speed-ups",
        stored=True,
        lossy=True,
    )
    step_cache: float | None = option(
        "skip the rest of a step if its first block's output has changed by less than this share, such as 0.05",
        "lossy speed-ups",
        limits=(0, 1000),
        metavar="THRESHOLD",
        stored=True,
        lossy=True,
    )
    sparse_attention: float | None = option(
        "attend to this share of the key tiles, such as 0.25",
        "lossy speed-ups",
        limits=(0.001, 1),
        metavar="SHARE",
        stored=True,
        lossy=True,
    )
    wire: Literal["int8", "none"] | None = option(
        "send attention's tensors in 8 bits, at half the traffic", "lossy speed-ups", stored=True, lossy=True
    )
    vae_precision: Literal["fp32", "bf16"] | None = option(
        "the decoder's dtype (default: fp32)", "lossy speed-ups", stored=True, lossy=True
    )
    vae_tiling: bool = option(
        "run the VAE on overlapping tiles and blend them, which saves memory. Wan's VAE has no need of it",
        "lossy speed-ups",
        False,
        stored=True,
        lossy=True,
    )

    def without_none(self) -> "LoadOptions":
        """A copy with None in place of "none", which keeps `fast` from choosing that option."""
        quantization = None if self.quantization == "none" else self.quantization
        return replace(self, quantization=quantization, wire=None if self.wire == "none" else self.wire)


@dataclass(frozen=True)
class Request(LoraOptions):
    """The options of one video or image. Where one is None, the model's default applies."""

    prompt: str | None = option("what to show", "what to generate", http="any", stored=True)
    image_path: tuple[ImageInput, ...] = option(
        "the first frame, or the image to edit: a file or an http(s) URL. Repeat it if the model takes several",
        "what to generate",
        (),
        is_path=True,
    )
    last_image_path: ImageInput = option("the last frame: a file or an http(s) URL", "what to generate", is_path=True)
    mask_path: ImageInput = option(
        "an image or a video that is white where the result may change", "what to generate", is_path=True
    )
    video_path: tuple[str, ...] = option(
        "the video to edit or to follow. Repeat it if the model takes several", "what to generate", (), is_path=True
    )
    audio_path: str | None = option("the sound to follow", "what to generate", is_path=True)
    seed: int | None = option(
        "default: a random seed, which is printed", "what to generate", limits=(0, 2**63 - 1), http="any", stored=True
    )
    num_outputs_per_prompt: int | None = option(
        "make this many results, with consecutive seeds", "what to generate", limits=(1, 1000), metavar="N"
    )
    from_latents: str | None = option(
        "only decode the latents that an earlier run saved", "what to generate", is_path=True
    )

    preset: Literal["480p", "720p"] | None = option("a standard size", "sampling", stored=True, server_default=True)
    height: int | None = option(
        "in pixels; it overrides --480p and --720p", "sampling", http="any", stored=True, server_default=True
    )
    width: int | None = option(
        "in pixels; it overrides --480p and --720p", "sampling", http="any", stored=True, server_default=True
    )
    num_frames: int | None = option(
        "for Wan, 4n + 1 (default: 81, or 121 for TI2V-5B)", "sampling", http="video", stored=True, server_default=True
    )
    fps: float | None = option(
        "the frame rate at which the video plays",
        "sampling",
        limits=(0.1, 240),
        http="video",
        stored=True,
        server_default=True,
    )
    num_inference_steps: int | None = option(
        "the number of denoising steps", "sampling", limits=(1, 1000), http="any", stored=True, server_default=True
    )
    negative_prompt: str | None = option(
        "what guidance steers away from", "sampling", http="any", stored=True, server_default=True
    )
    guidance_scale: float | None = option(
        "given alone, it applies to both experts; 1 turns guidance off",
        "sampling",
        limits=_SCALE,
        http="any",
        stored=True,
        server_default=True,
    )
    guidance_scale_2: float | None = option(
        "the low-noise expert's guidance", "sampling", limits=_SCALE, http="any", stored=True, server_default=True
    )
    true_cfg_scale: float | None = option(
        "the guidance of Flux, Qwen-Image and HunyuanVideo",
        "sampling",
        limits=_SCALE,
        http="any",
        stored=True,
        server_default=True,
    )
    scheduler: Literal["unipc", "euler"] | None = option(
        "euler is for distilled models", "sampling", http="any", stored=True, server_default=True
    )
    flow_shift: float | None = option(
        "a higher shift spends more of the steps at high noise",
        "sampling",
        limits=(0.01, 100),
        http="any",
        stored=True,
        server_default=True,
    )
    boundary_ratio: float | None = option(
        "the noise level at which the second expert takes over",
        "sampling",
        limits=(0, 1),
        http="any",
        stored=True,
        server_default=True,
    )
    pipeline_args: dict[str, Any] | None = option(
        "any other argument of the pipeline's call, as JSON or else as text. Repeat it to give several",
        "sampling",
        metavar="NAME=VALUE",
        stored=True,
        server_default=True,
    )

    output_path: str = option(
        "the folder for the results (default: outputs)", "output", "outputs", for_any_model=True, is_path=True
    )
    output_file_name: str | None = option(
        "default: a name from the prompt, which never replaces a file", "output", for_any_model=True
    )
    output_format: Literal["h264", "prores", "ffv1", "png"] | None = option(
        "h264 is an mp4, and prores a mov for grading; ffv1 (an mkv) and png (a folder of frames) are lossless",
        "output",
        stored=True,
        for_any_model=True,
    )
    crf: int | None = option(
        "H.264's quality: lower is better and larger (default: 16)",
        "output",
        limits=(0, 51),
        http="video",
        stored=True,
        server_default=True,
        for_any_model=True,
    )
    save_settings: bool = option(
        "also store the settings, with the prompt, inside the result, and not only in its folder's hidden record",
        "output",
        False,
        server_default=True,
        for_any_model=True,
    )
    save_latents: bool = option("keep the final latents beside the video", "output", False)
