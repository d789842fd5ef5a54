"""What to say about a flag that we do not have.

The flags of xDiT's and Wan's own scripts are pointed to ours, but not accepted, because their values often differ.
"""

import difflib
from collections.abc import Collection

# Each of our flags, with the names that other tools give it.
_OTHER_NAMES = {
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
    "--dp-size": "data_parallel_degree",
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
_WITHOUT_EQUIVALENT = {
    **dict.fromkeys(("use_parallel_vae", "convert_model_dtype"), "is not needed: seqpar always does that"),
}


def advice(word: str, known: Collection[str]) -> str:
    """The message for an argument that is not among the `known` flags."""
    flag = word.partition("=")[0]
    name = flag.lstrip("-").replace("-", "_")
    hyphenated = flag.replace("_", "-")
    if name in _WITHOUT_EQUIVALENT:
        return f"{flag} {_WITHOUT_EQUIVALENT[name]}"
    equivalents = [ours for ours, theirs in _OTHER_NAMES.items() if name in theirs.split() and ours.split()[0] in known]
    if equivalents or hyphenated in known:
        return f"unrecognized argument {flag}: here it is {equivalents[0] if equivalents else hyphenated}"
    # A flag that starts with another letter is another flag, however alike the rest is.
    close = difflib.get_close_matches(hyphenated, [x for x in known if x[:3] == hyphenated[:3]], 1, 0.85)
    return f"unrecognized argument {flag}" + (f" (did you mean {close[0]}?)" if close else "")
