"""Our names for the flags of xDiT's and Wan's own scripts. They are not accepted, as their values often differ."""

import difflib
from collections.abc import Collection

_OURS = {
    "--model-path": "model ckpt_dir task",
    "--num-frames": "frame_num",
    "--width and --height": "size",
    "--num-inference-steps": "sample_steps",
    "--flow-shift": "sample_shift",
    "--scheduler": "sample_solver",
    "--guidance-scale": "sample_guide_scale",
    "--seed": "base_seed",
    "--image-path": "image input_images img_file_path",
    "--output-file-name": "save_file",
    "--output-path": "output_directory",
    "--ulysses-degree": "ulysses_size",
    "--ring-degree": "ring_size",
    "--tp-size": "tensor_parallel_degree",
    "--enable-cfg-parallel": "use_cfg_parallel",
    "--enable-torch-compile": "use_torch_compile",
    "--use-fsdp-inference": "dit_fsdp fully_shard_degree",
    "--dit-cpu-offload": "offload_model enable_model_cpu_offload",
    "--dit-layerwise-offload": "enable_sequential_cpu_offload",
    "--text-encoder-cpu-offload": "t5_cpu t5_fsdp",
    "--quantization fp8": "use_fp8_gemms",
    "--step-cache": "use_fbcache use_teacache enable_teacache",
    "--warmup": "warmup_steps warmup_calls",
}
_ALWAYS = ("use_parallel_vae", "convert_model_dtype")


def advice(word: str, known: Collection[str]) -> str:
    """What to say of an argument that is not among the `known` flags."""
    flag = word.partition("=")[0]
    name = flag.lstrip("-").replace("-", "_")
    if name in _ALWAYS:
        return f"{flag} is not needed: seqpar always does that"
    if ours := [ours for ours, theirs in _OURS.items() if name in theirs.split() and ours.split()[0] in known]:
        return f"unrecognized argument {flag}; here it is {ours[0]}"
    if (hyphenated := flag.replace("_", "-")) in known:
        return f"unrecognized argument {flag}; here it is {hyphenated}"
    close = difflib.get_close_matches(hyphenated, known, 1, 0.8)
    return f"unrecognized argument {flag}" + "".join(f"; did you mean {x}?" for x in close)
