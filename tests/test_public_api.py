"""What has been public stays so. A line of public_api.txt changes only with the changelog."""

import dataclasses
import inspect
from pathlib import Path

import api_reference
import trainbridge as tb
from trainbridge import cli


def lines_of(name, value):
    yield name
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from lines_of(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield from (f"{name} is a {base.__name__}" for base in value.__bases__)
    elif inspect.isclass(value):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        yield from (f"{name}.{field.name}" for field in fields if field.name[0] != "_")
        for member, found in inspect.getmembers(value):
            if member[0] != "_" and (inspect.isfunction(found) or isinstance(found, property)):
                yield from lines_of(f"{name}.{member}", found)
    if inspect.isfunction(value) or (inspect.isclass(value) and not issubclass(value, Exception)):
        for position, parameter in enumerate(inspect.signature(value).parameters.values()):
            place = "*" if parameter.kind == parameter.KEYWORD_ONLY else position
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            if parameter.name != "self" and parameter.name[0] != "_":
                yield f"{name}({place}: {parameter.name}{default})"


def current():
    lines = set(lines_of("trainbridge", tb))
    (commands,) = cli._parser()._subparsers._group_actions
    for command, parser in commands.choices.items():
        lines |= {f"trainbridge {command} {flag}" for flag in parser._option_string_actions}
    return lines


def test_no_public_name_or_argument_has_gone_and_none_has_come_unrecorded():
    recorded = set(Path(__file__).with_name("public_api.txt").read_text().splitlines())
    assert recorded - current() == set(), "These would break users' programs"
    assert current() - recorded == set(), "Add these to public_api.txt, or hide them"


def test_the_reference_is_that_of_the_docstrings():
    assert api_reference.PAGE.read_text() == api_reference.page(), "Run tests/api_reference.py"
