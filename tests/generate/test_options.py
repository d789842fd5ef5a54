"""An option is declared once, and each front end spells it in its own way."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import seqpar
from seqpar.cli.main import main
from seqpar.options.declarations import LoadOptions, Request
from seqpar.options.spelling import KEYWORDS, OptionError
from tests.serve.support import QUICK, Server
from tests.support import wan

DECLARATION = '    take_number: int | None = option("a label", "sampling", limits=(1, 99), http="any")\n'
USE = '        self.log(f"take {job.request.take_number}")\n'
PROGRAM = """
import seqpar
from seqpar.cli.main import main

assert main("generate --device cpu --num-frames 1 --num-inference-steps 1 --take-number 11".split()) == 0
assert main("generate --device cpu --num-frames 1 --num-inference-steps 1 --prompt-path takes.jsonl".split()) == 0
assert main("generate --take-number 100".split()) == 2
with seqpar.Generator(device="cpu", num_frames=1, num_inference_steps=1) as model:
    model.generate(take_number=33)
    try:
        model.generate(take_number=100)
    except ValueError as error:
        print(error)
"""


def insert_before(path, anchor, line):
    text = path.read_text()
    assert text.count(anchor) == 1
    path.write_text(text.replace(anchor, line + anchor))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The Sora API")  # the client's note on OpenAI's own service
def test_a_new_option_is_one_declaration_and_the_line_that_uses_it(tmp_path, monkeypatch):
    package = shutil.copytree(wan.ROOT / "seqpar", tmp_path / "source/seqpar")
    insert_before(package / "options/declarations.py", "    output_path: str", DECLARATION)
    insert_before(package / "generate/engine.py", "        log.timings = {}\n", USE)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(package.parent), os.environ["PYTHONPATH"]]))
    monkeypatch.chdir(tmp_path)
    Path("takes.jsonl").write_text(json.dumps({"prompt": wan.PROMPT, "take_number": 22}))

    log = wan.run("-c", PROGRAM)
    assert all(f"seqpar: take {number}\n" in log for number in (11, 22, 33))
    assert "error: --take-number must be from 1 to 99" in log and "\ntake_number must be from 1 to 99" in log

    server = Server(tmp_path / "jobs")
    try:
        server.finished(server.create(QUICK | {"take_number": 44}))
        with pytest.raises(Exception, match="take_number must be from 1 to 99") as refusal:
            server.create(QUICK | {"take_number": 100})
    finally:
        server.stop()
    assert refusal.value.param == "take_number" and "seqpar: take 44\n" in server.log


def test_values_are_taken_as_numpy_pandas_and_pathlib_give_them():
    given = {"seed": np.int64(3), "height": 64.0, "fps": 8, "output_path": Path("a"), "output_file_name": "\udce9"}
    request = Request().updated(given)
    assert request.given() == {"seed": 3, "height": 64, "fps": 8.0, "output_path": "a", "output_file_name": "\udce9"}
    assert (type(request.seed), type(request.height), type(request.fps)) == (int, int, float)
    assert LoadOptions().updated({"lora_path": Path("a"), "lora_scale": [1, 0.5]}).lora_scale == (1.0, 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": "x"}, "^seed must be a whole number, got 'x'"),
        ({"seed": True}, "^seed must be a whole number"),
        ({"guidance_scale": float("nan")}, "^guidance_scale must be from 0 to 1000"),
        ({"scheduler": "ddim"}, "^scheduler must be unipc or euler"),
        ({"save_latents": 1}, "^save_latents must be true or false"),
        ({"image_path": 5}, "^image_path must be a path, a URL or a Pillow image"),
        ({"lora_scale": 2}, "^lora_scale needs lora_path$"),
        ({"lora_path": "missing.safetensors"}, "^lora_path: there is no "),
        ({"num_gpus": 0}, "^num_gpus must be at least 1"),
        ({"num_gpus": 2, "enable_cfg_parallel": True, "guidance_scale": 1}, "^guidance_scale .* enable_cfg_parallel"),
    ],
    ids=str,
)
def test_python_callers_get_errors_in_keywords(options, message, monkeypatch):
    monkeypatch.setattr("seqpar.generate.workers.processes.WorkerProcesses.load", None)
    with pytest.raises(ValueError, match=message):
        seqpar.Generator(device="cpu", **options)


def test_an_error_keeps_its_spelling_in_another_process():
    with KEYWORDS.active():
        error = OptionError("num_frames", "is odd")
    assert str(pickle.loads(pickle.dumps(error))) == "num_frames is odd"


def test_the_help_says_how_repeated_flags_and_lora_lists_behave(capsys):
    with pytest.raises(SystemExit):
        main(["generate", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "the last value is used" in text and "must be given to both flags" in text


def test_the_manual_lists_every_key_of_json_lines_and_every_field_of_http():
    generating, serving = ((wan.ROOT / "docs" / page).read_text() for page in ("batches.md", "serving.md"))
    for name, option in Request.options().items():
        assert f"`{name}`" in generating and (option.http is None or f"`{name}`" in serving), name
