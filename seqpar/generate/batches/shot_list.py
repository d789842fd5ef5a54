"""Read the file of `--prompt-path`: plain prompts, JSON Lines, or a table with a header."""

import csv
import dataclasses
import filecmp
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from seqpar_kernels.errors import UsageError

from ...options.declarations import INPUT_OPTIONS, Request
from ...options.option import without_repeated_keys
from ...options.spelling import OptionError
from .. import inputs
from ..inputs import SourcedRequest

_FILE_KEYS = {*INPUT_OPTIONS, "from_latents", "lora_path", "lora_path_2"}
_KEY = "|".join(Request.options())
_QUOTE = "[\"'\u201c\u201d\u2018\u2019]"
# An object that starts with one of our keys, or that has a prompt. Some models take other JSON as their prompt.
_STARTS_AS_JSON = re.compile(rf"\[?\s*\{{\s*{_QUOTE}?({_KEY}){_QUOTE}?\s*:|\{{.*{_QUOTE}prompt{_QUOTE}\s*:")
_DELIMITERS = ",;\t"
_WHAT_IS_READ = "save it as plain text with a prompt on each line, as JSON Lines, or as CSV or TSV with a header"
_OTHER_SUFFIXES = (
    *(".yaml", ".yml", ".toml", ".ini", ".xml", ".html", ".htm", ".rtf", ".pdf", ".srt", ".vtt", ".edl", ".fdx"),
    *(".xls", ".xlsx", ".ods", ".numbers", ".doc", ".docx", ".odt", ".pages"),
)
_OTHER_FORMATS = {  # by a pattern that is searched for in the whole text
    "RTF": r"\A\{\\rtf",
    "a PDF": r"\A%PDF",
    "XML or HTML": r"(?i)\A<(\?xml|!doctype|html)",
    "YAML or TOML": rf"(?m)\A---$|^ *(- +)?(prompts|{_KEY})(:( |$)| ?= ?[\"'\d\[])|\A(- .*(\n+|\Z))+\Z",
    "JSON": rf"(?m)^[ \t]*[\[{{] *$|\A\[\s*{_QUOTE}|^[ \t]*{_QUOTE}({_KEY}){_QUOTE}\s*:",
    "a table with no header of options": r"\A([^\t\n]*\t.*(\n+|\Z))+\Z",
}

Line = tuple[int, dict[str, Any] | str]
"""A line's number, and its options or its prompt."""


def load_requests(source: str, base: Request) -> list[SourcedRequest]:
    """A request for each line. It is `base` with the line as its prompt, or with the line's options."""
    requests = []
    for number, line in _lines(source):
        values: dict[str, Any] = {"prompt": line} if isinstance(line, str) else line
        sourced = SourcedRequest(base, _location(source, number), () if isinstance(line, str) else tuple(values))
        with sourced.errors_located():
            request = base.updated(values)
            folder = Path(source).expanduser().parent
            found = {name: _locate(name, getattr(request, name), folder) for name in _FILE_KEYS & values.keys()}
            if own_arguments := values.get("pipeline_args"):
                files = {name: x for name, x in own_arguments.items() if inputs.is_file_argument(name, x)}
                located = {name: _locate("pipeline_args", x, folder) for name, x in files.items()}
                found["pipeline_args"] = (request.pipeline_args or {}) | located
            requests.append(sourced._replace(request=dataclasses.replace(request, **found)))
    if not requests:
        raise OptionError("prompt_path", f"{source!r} holds no prompt")
    return requests


def _location(source: str, number: int) -> str:
    return f"--prompt-path {source!r}, line {number}: "


def _locate(option: str, value: Any, folder: Path) -> Any:
    """A relative path may start from the working directory or from the list's `folder`, if that leaves no doubt."""
    if isinstance(value, tuple | list):
        return type(value)(_locate(option, each, folder) for each in value)
    if not (value and isinstance(value, str) and os.path.exists(beside := folder / value)):
        return value
    if not os.path.exists(value):
        return str(beside)
    if os.path.samefile(value, beside) or filecmp.cmp(value, beside, shallow=False):
        return value
    both = f"{os.path.abspath(value)!r} and {os.path.abspath(beside)!r}"
    raise OptionError(option, f"{value!r} names two different files, {both}; write the whole path of one")


def _lines(source: str) -> Iterator[Line]:
    suffix = Path(source).suffix.lower()
    if suffix in _OTHER_SUFFIXES:
        raise OptionError("prompt_path", f"{source!r} is a {suffix} file, which is not read; {_WHAT_IS_READ}")
    text = _read_text(source)
    lines = {number: line for number, raw in enumerate(text.split("\n"), 1) if (line := raw.strip())}
    if suffix in (".csv", ".tsv") or _is_header(next(iter(lines.values()), "")):
        yield from _rows(source, text)
    # A line of JSON with a mistake in it must not pass for a prompt, so only its start is looked at.
    elif suffix in (".jsonl", ".ndjson", ".json") or any(map(_STARTS_AS_JSON.match, lines.values())):
        yield from ((number, _json_object(line, _location(source, number))) for number, line in lines.items())
    else:
        for kind, pattern in _OTHER_FORMATS.items():
            if re.search(pattern, text.strip()):
                raise OptionError("prompt_path", f"{source!r} looks like {kind}, which is not read; {_WHAT_IS_READ}")
        yield from lines.items()


def _read_text(source: str) -> str:
    """The file is UTF-8, UTF-16 or UTF-32. Every line of the result ends in a line feed."""
    data = inputs.read_file(Path(source).expanduser(), "prompt_path", inputs.MAX_FILE_BYTES)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise OptionError("prompt_path", f"{source!r} is not UTF-8 at line {line}; save it as UTF-8") from None
    if "\0" in text:
        raise OptionError("prompt_path", f"{source!r} is not text; save it as UTF-8")
    return re.sub(r"\r+\n|\r", "\n", text).replace("\ufeff", "").replace("\x1a", "")


def _json_object(line: str, location: str) -> dict[str, Any]:
    try:
        values = json.loads(line, object_pairs_hook=without_repeated_keys)
    except UsageError as error:
        raise UsageError(f"{location}{error}") from None
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise UsageError(f'{location}it must be one whole JSON object, such as {{"prompt": "a cat", "seed": 5}}')
    return values


def _option_of(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().lstrip("-")).lower()


def _is_header(line: str) -> bool:
    """A spreadsheet may save a table as .txt. Its header is then the only sign of that."""
    names = [_option_of(cell.strip('" ')) for cell in re.split(f"[{_DELIMITERS}]", line)]
    return "prompt" in names and (len(names) == 1 or "\t" in line or len({*names} & Request.options().keys()) > 1)


def _rows(source: str, text: str) -> Iterator[Line]:
    """An empty cell sets nothing. A column whose option can be repeated may come several times."""
    text = re.sub(r"\Asep=.", "", text)  # a hint for Excel
    header = text.lstrip().partition("\n")[0]
    delimiter = "\t" if source.lower().endswith(".tsv") else ","  # for a table of one column
    delimiter = max(delimiter + _DELIMITERS, key=header.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)
    names: list[str] = []
    number = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not names:
                names = _column_names(cells)
            elif any(cells) and list(map(_option_of, cells)) != names:  # joined tables repeat their header
                with SourcedRequest(Request(), _location(source, number), tuple(names)).errors_located():
                    values = _values_of(cells, names)
                yield number, values
            number = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{_location(source, number)}its quotation marks do not pair up ({error})") from None
    except _BadHeader as error:
        raise UsageError(f"{_location(source, number)}{error}") from None


class _BadHeader(Exception):
    pass


def _column_names(headings: Sequence[str]) -> list[str]:
    names = list(map(_option_of, headings))
    options = Request.options()
    for heading, name in zip(headings, names):
        if name and name not in options:
            raise _BadHeader(
                f"the first row must be a header, and {heading!r:.80} is not an option; "
                f"the options are {', '.join(options)}"
            )
        if name and names.count(name) > 1 and not options[name].repeatable:
            raise _BadHeader(f"the header has {name} twice")
    return names


def _values_of(cells: Sequence[str], names: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for column, cell in enumerate(cells):
        if not cell:
            continue
        if column >= len(names) or not names[column]:
            advice = "put quotation marks around a text that holds a comma"
            raise UsageError(f"column {column + 1} holds {cell!r:.80} and has no heading; {advice}")
        option = Request.options()[name := names[column]]
        if option.kind is int:
            # A spreadsheet rounds a long number to 1.23457E+11, and 1.000 may mean a thousand.
            if not re.fullmatch(r"-?[0-9]{1,30}(\.0)?", cell):
                raise OptionError(name, f"must be a whole number in plain digits, got {cell!r:.80}")
            values[name] = int(cell.removesuffix(".0"))
        elif option.repeatable:
            values[name] = (*values.get(name, ()), *option.parse(cell))
        else:
            values[name] = option.parse(cell.lower() if option.kind is bool or option.choices else cell)
    return values
