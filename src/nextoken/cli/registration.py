"""Register a command with typer, spreading each dataclass of options into flags, which typer alone cannot do."""

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Any, get_args

import typer
from typer.core import TyperCommand, TyperGroup

NO_VALUE = " "  # a flag's metavar; without one, the help suggests that it takes a value


class _PlainHelpFlag:
    """Left unset, --help would go through pydantic on every run: see `_convert`."""

    def get_help_option(self, ctx: Any) -> Any:
        flag = super().get_help_option(ctx)  # type: ignore[misc]
        if flag is not None:
            flag.default, flag.metavar = False, NO_VALUE
        return flag


class Commands(_PlainHelpFlag, TyperGroup):
    """The class of the application as a whole."""


def register(app: typer.Typer, name: str, summary: str, command: Callable[..., None]) -> None:
    """Add a command. Each parameter that is a dataclass becomes one option for each of its fields."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command, eval_str=True).parameters.values():
        if is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            parameters += inspect.signature(groups[parameter.name]).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def flat(**values: Any) -> None:
        built = {key: group(**{f.name: values.pop(f.name) for f in fields(group)}) for key, group in groups.items()}
        command(**built, **values)

    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    flat.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    kinds = {field.name: get_args(field.type)[0] for group in groups.values() for field in fields(group)}

    class Command(_PlainHelpFlag, TyperCommand):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            parameter: Any
            for parameter in self.params:
                if getattr(parameter, "is_flag", False):
                    parameter.metavar = NO_VALUE
                if parameter.name in kinds and not _has_checks(parameter):
                    parameter.process_value = partial(_convert, kinds[parameter.name], parameter.process_value)

        def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
            """A command may have a `respell` that rewrites its words first."""
            return super().parse_args(ctx, getattr(command, "respell", list)(args))

    app.command(name, short_help=summary, cls=Command)(flat)


def _has_checks(parameter: Any) -> bool:
    return parameter.required or any(
        getattr(parameter, check, None) is not None for check in ("callback", "min", "max")
    )


def _convert(annotation: Any, by_typer: Callable[[Any, Any], Any], context: Any, value: Any) -> Any:
    """Typer converts values with pydantic, whose import would delay the first token. So it gets only the hard ones."""
    if value is None:
        return None
    for kind in (str, int, float, Path, list[str]):
        if annotation in (kind, kind | None):
            try:
                return kind(value)
            except (TypeError, ValueError):
                break
    return by_typer(context, value)
