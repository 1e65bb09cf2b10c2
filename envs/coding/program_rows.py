"""Program tasks from rows in the layouts of APPS, TACO, CodeContests and verl, or with a plain list of tests."""

import itertools
import json
import re
from dataclasses import dataclass, field
from typing import Any

from ninefold.data.keys import text_key
from ninefold.data.messages import as_message_list, refuse_media, to_openai_message
from ninefold.data.program_tests import cells_with_tests
from ninefold.data.questions.prompts import system_of
from ninefold.data.reading.cells import Row, first_key, parse_nested, text_field
from ninefold.envs.coding.execution import replies
from ninefold.envs.coding.execution.outputs import DEFAULT_TOLERANCE, tolerance_of
from ninefold.envs.coding.programs import Programs
from ninefold.envs.types import Task

_STATEMENT_COLUMNS = (
    "question",
    "problem",
    "prompt",
    "description",
    "problem_statement",
    "question_content",
    "instruction",
)
_SOLUTION_COLUMNS = ("solutions", "solution", "gold_standard_solution", "canonical_solution", "code")
_PYTHON_3 = (3, "python", "python3", "python 3", "py")
"""CodeContests numbers its languages."""
_MAX_SOLUTIONS = 5
_SEVERAL_RIGHT_OUTPUTS = re.compile(
    r"\b(multiple|several|many|more than one)\b[^.]{0,100}(?<!not )\b(print|output|return) any\b"
    r"|(?<!not )\b(print|output|return) any (one )?of them\b"
    r"|\b(print|output|return)(ed)?( \w+){0,3} in (any|arbitrary) order\b",
    re.IGNORECASE,
)


@dataclass
class _Tests:
    """A row's tests, as they are written in it."""

    inputs: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    function: str | None = None


def program_task(row: Row) -> Task | None:
    """Return the row's program task, or None if the row has no tests."""
    columns = cells_with_tests(row)
    if not columns:
        return None
    refuse_media(row)
    _refuse_other_judging(row)
    tests = _Tests(function=_function_name(row))
    for name, value in columns.items():
        _add_tests(tests, name, value)
    system, statement, is_whole_prompt = _statement(row)
    several = _SEVERAL_RIGHT_OUTPUTS.search(statement)
    if several:
        raise ValueError(
            f"it has several right outputs ({several[0][-40:]!r}), and only the one in its row would be rewarded"
        )
    if tests.function is None:
        inputs = [_as_text(given) for given in tests.inputs]
        outputs = [_as_text(expected) for expected in tests.outputs]
        tolerance = tolerance_of(statement, outputs)
    else:
        inputs, outputs = _as_calls(tests)
        tolerance = tolerance_of(statement, []) or DEFAULT_TOLERANCE
    data = {
        "inputs": inputs,
        "outputs": outputs,
        "function": tests.function,
        "tolerance": tolerance,
        "solutions": _solutions(row),
    }
    parts = [statement, *_instructions(row, statement, tests.function, is_whole_prompt)]
    prompt = "\n\n".join(part for part in parts if part)
    return Task(Programs.name, text_key(statement), prompt, data).with_system(system)


def _refuse_other_judging(row: Row) -> None:
    """Refuse a problem that is not judged by a Python program's standard output alone."""
    for name in ("input_file", "output_file", "checker", "generated_checker", "interactor", "interaction_format"):
        if row.get(name) and row[name] not in ("stdin", "stdout"):
            raise ValueError(f"`{name}` is set, and a program can only be judged by comparing its standard output")
    info = parse_nested(row.get("verification_info"))
    language = info.get("language") if isinstance(info, dict) else row.get("programming_language")
    if isinstance(language, str) and language.lower() not in ("", *_PYTHON_3):
        raise ValueError(f"it asks for {language[:40]}, and programs are run as Python 3")


def _function_name(cells: Row) -> str | None:
    """Return the function under test, if a row or one of its tests names one."""
    metadata = parse_nested(cells.get("metadata"))
    name = cells.get("fn_name")
    if not name and isinstance(metadata, dict):
        name = metadata.get("func_name")
    return str(name) if name else None


def _add_tests(tests: _Tests, column: str, value: Any) -> None:
    """Add one column's tests to `tests`, whichever layout they are in."""
    value = _decoded(value)
    if isinstance(value, dict):
        tests.function = _function_name(value) or tests.function
    match value:
        case None | "" | []:
            pass
        case {"test_cases": cases} if cases is not None:
            _add_tests(tests, column, cases)
        case {"inputs": list(inputs), "outputs": list(outputs)} | {"input": list(inputs), "output": list(outputs)}:
            if len(inputs) != len(outputs):
                raise ValueError(f"`{column}` has {len(inputs)} inputs and {len(outputs)} outputs")
            tests.inputs += inputs
            tests.outputs += outputs
        case list(cases):
            for case in cases:
                _add_test(tests, column, case)
        case _:
            _add_test(tests, column, value)


def _add_test(tests: _Tests, column: str, case: Any) -> None:
    input_key = first_key(case, "input", "stdin") if isinstance(case, dict) else None
    output_key = first_key(case, "output", "expected_output", "stdout", "expected") if input_key else None
    if input_key is None or output_key is None:
        raise ValueError(
            f"`{column}` must be JSON with the lists `inputs` and `outputs`, or a list of objects with `input` and "
            "`output`; tests that are code need MBPP's or HumanEval's layout"
        )
    tests.function = _function_name(case) or tests.function
    if case.get("testtype") == "functional" and tests.function is None:
        raise ValueError(f"`{column}` has tests of a function, and no `fn_name`")
    tests.inputs.append(case[input_key])
    tests.outputs.append(case[output_key])


def _decoded(value: Any) -> Any:
    """Decode a cell's JSON, which some files encode twice."""
    if isinstance(value, str) and value.startswith(('"{', '"[')):
        return parse_nested(_parse_json(value))
    return parse_nested(value)


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError(f"a test holds {text[:40]!r}, which is not JSON") from None


def _as_text(value: Any) -> str:
    """Return a test's standard input or output as text. It may be given as a list of lines."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n")
    lines = value if isinstance(value, list) else [value]
    if not all(type(line) in (str, int, float) for line in lines):
        raise ValueError("each test's input and output must be text or a list of lines, unless there is a `fn_name`")
    return "".join(str(line).rstrip("\r\n") + "\n" for line in lines)


def _as_calls(tests: _Tests) -> tuple[list[Any], list[Any]]:
    """Return the tests' arguments and results. Some files have them as text, with one JSON value to a line."""
    if not all(isinstance(value, str) for value in [*tests.inputs, *tests.outputs]):
        return tests.inputs, tests.outputs
    inputs = []
    for text in tests.inputs:
        inputs.append([_parse_json(line) for line in text.split("\n") if line.strip()])
    return inputs, [_parse_json(text) for text in tests.outputs]


def _statement(row: Row) -> tuple[str, str, bool]:
    """Return the system text, the problem, and whether the row has them as messages, which are a finished prompt."""
    system = system_of(row)
    key = first_key(row, *_STATEMENT_COLUMNS, "messages")
    messages = [to_openai_message(raw) for raw in as_message_list(row[key])] if key else []
    if not messages:
        sections = [text_field(row, *_STATEMENT_COLUMNS).strip()]
        for name in ("context", "input_format", "output_format", "constraints"):
            if row.get(name):
                heading = name.replace("_", " ").capitalize()
                sections.append(f"{heading}:\n{text_field(row, name).strip()}")
        return system, "\n\n".join(sections), False
    if [message["role"] for message in messages] not in (["user"], ["system", "user"]):
        raise ValueError(f"`{key}` must be one user message, with or without a system message before it")
    *system_messages, statement = (text_field(message, "content").strip() for message in messages)
    system = "\n\n".join(text for text in [system, *system_messages] if text)
    return system, statement, True


def _instructions(row: Row, statement: str, function: str | None, is_whole_prompt: bool) -> list[str]:
    """Return what the prompt must add to the statement, for a reply to be judged fairly."""
    parts = []
    starter = str(row.get("starter_code") or "").strip()
    if starter and starter not in statement:
        parts.append(f"Start from this code:\n\n{replies.fenced(starter)}")
    if function is None and not is_whole_prompt:
        parts.append(
            "Reply with a Python 3 program, in one code block, that reads standard input and prints the answer."
        )
    if function is not None and not (is_whole_prompt and function in statement):
        parts.append(f"Reply with Python 3 code, in one code block, that defines `{function}`.")
    return parts


def _solutions(row: Row) -> list[str]:
    """Return the row's first few solutions that parse as Python 3."""
    key = next((name for name in _SOLUTION_COLUMNS if row.get(name)), None)
    match parse_nested(row[key]) if key else []:
        case {"language": list(languages), "solution": list(sources)}:
            listed = [source for language, source in zip(languages, sources, strict=False) if _is_python(language)]
        case list(entries):
            listed = [_source_in(entry) for entry in entries]
        case other:
            listed = [other]
    texts = (text for text in listed if isinstance(text, str) and text.strip())
    programs = (_unfenced(text).replace("\r\n", "\n") for text in texts)
    return list(itertools.islice(filter(replies.parse_python, programs), _MAX_SOLUTIONS))


def _source_in(entry: Any) -> Any:
    return entry.get("solution", entry.get("code")) if isinstance(entry, dict) else entry


def _is_python(language: Any) -> bool:
    if isinstance(language, str):
        language = language.lower()
    return language in _PYTHON_3


def _unfenced(solution: str) -> str:
    """Return the last block of a solution that is written as Markdown, and any other solution as it is."""
    if "```" not in solution or replies.parse_python(solution):
        return solution
    blocks = replies.python_blocks(solution)
    return blocks[-1] if blocks else solution
