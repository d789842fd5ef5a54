"""The file of `--prompt-path`, as people and their spreadsheets save it."""

import pytest

from seqpar.generate.batches.shot_list import load_requests
from seqpar.options.declarations import Request


@pytest.fixture
def read(tmp_path):
    def requests(name, data):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return [each.request.given() for each in load_requests(str(tmp_path / name), Request())]

    return requests


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompts(encoding, newline, read):
    text = newline.join(["a cat ", "", " \t", "一只猫, café", ""])
    assert read("p", text.encode(encoding)) == [{"prompt": "a cat"}, {"prompt": "一只猫, café"}]


@pytest.mark.parametrize(
    "prompt",
    ['{"scene": "a cat"}', "[wide shot] a cat", "prompt, polite waiters, at noon", '"Run!" she says', "style: noir"],
)
def test_a_prompt_that_only_resembles_another_format_is_a_prompt(prompt, read):
    assert read("p.txt", f"{prompt}\na dog") == [{"prompt": prompt}, {"prompt": "a dog"}]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", 'prompt,seed,save_latents,guidance_scale\n"a cat, ""Tom""",5,true,\na dog,,,2.5\n'),
        ("a.CSV", '\ufeffPrompt;Seed;Save Latents;Guidance-Scale;\n"a cat, ""Tom""";05;TRUE;;\n;;;\na dog;;;2.5;'),
        ("a.csv", 'sep=,\n\nprompt, seed, save_latents, guidance_scale\n"a cat, ""Tom""", 5.0, True\na dog,,, 2.50'),
        ("a.tsv", 'prompt\tseed\tsave_latents\tguidance_scale\na cat, "Tom"\t5\ttrue\na dog\t\t\t2.5'),
        ("a.txt", 'prompt\tseed\tsave_latents\tguidance_scale\na cat, "Tom"\t5\ttrue\na dog\t\t\t2.5'.encode("utf-16")),
    ],
)  # fmt: skip
def test_a_table(name, data, read):
    cat = {"prompt": 'a cat, "Tom"', "seed": 5, "save_latents": True}
    assert read(name, data) == [cat, {"prompt": "a dog", "guidance_scale": 2.5}]


def test_a_cell_may_hold_lines_and_a_column_may_be_repeated(read):
    found = read("a.csv", 'prompt,lora_scale,lora_scale\n"a cat\r\njumps",1,0.5')
    assert found == [{"prompt": "a cat\njumps", "lora_scale": (1, 0.5)}]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("p", "\n\n", "no prompt"),
        ("p", b"a\ncaf\xe9", "not UTF-8 at line 2"),
        ("p", "a cat\0\0", "not text"),
        ("a.csv", "prompt,seed\n", "no prompt"),
        ("a.csv", "a cat,5\n", "line 1: the first row must be a header, and 'a cat'"),
        ("a.csv", "prompt,notes\na,b", "'notes' is not an option"),
        ("a.csv", "prompt,seed,seed\na,1,2", "has seed twice"),
        ("a.csv", 'prompt\n"a\nb"\na cat, sitting', "line 4: column 2 holds 'sitting'"),
        ("a.csv", 'prompt\n"a cat\na dog', "line 2: its quotation marks"),
        ("a.csv", "prompt,seed\na,1.23457E+11", "line 2: seed must be a whole number in plain digits"),
        ("a.csv", "prompt;fps\na;23,976", "fps must be a number, got '23,976'"),
        ("a.jsonl", '{"prompt": "a", "seed": 1, "seed": 2}', "line 1: 'seed' is given twice"),
        ("a.txt", "{\u201cprompt\u201d: \u201ca cat\u201d}", "one whole JSON object"),
        ("a.txt", '[\n  "a cat",\n  "a dog"\n]', "looks like JSON"),
        ("a.txt", "{\\rtf1\\ansi\na cat\\\n}", "looks like RTF"),
        ("a.txt", "- a cat\n- a dog\n", "looks like YAML"),
        ("a.txt", "shots:\n  - prompt: a cat\n", "looks like YAML"),
        ("a.txt", "a cat\t5\na dog\t6\n", "a table with no header"),
        ("a.xlsx", b"PK\3\4\xff", r"a \.xlsx file"),
    ],
)
def test_what_cannot_be_read_is_refused_by_its_cause(name, data, message, read):
    with pytest.raises(ValueError, match=message):
        read(name, data)


def test_a_relative_path_must_name_one_file(read, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    line = '{"image_path": "a.png", "pipeline_args": {"control_image": "a.png"}}'
    (beside := tmp_path / "a.png").write_text("one")
    assert read("a.jsonl", line) == [{"image_path": (str(beside),), "pipeline_args": {"control_image": str(beside)}}]
    (here / "a.png").write_text("one")
    assert read("a.jsonl", line)[0]["image_path"] == ("a.png",)
    (here / "a.png").write_text("two")
    with pytest.raises(ValueError, match=f"two different files, '{here}/a.png' and '{beside}'"):
        read("a.jsonl", line)
