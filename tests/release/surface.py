"""The public surface as data. ``python -m tests.release.surface`` records it for a release."""

import inspect
import json
from importlib import import_module
from pathlib import Path

import click

from result_backends.cli import main

GOLDEN = Path(__file__).with_name("golden")
MODULES = [
    "result_backends" + name
    for name in [
        *("", ".prometheus", ".testing", ".stores"),
        *(f".stores.{name}" for name in ("cosmos", "memcached", "memory", "mongodb")),
        *(f".stores.{name}" for name in ("redis", "sql", "tiered")),
        *(f".integrations.{name}" for name in ("celery", "dramatiq", "taskiq")),
    ]
]


def _parameters(function):
    """Name, kind and default of each. A default that is not plain data is only noted as present."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # an exception class with the built-in constructor
        return None

    def default(value):
        if value is inspect.Parameter.empty:
            return None
        return repr(value) if isinstance(value, str | int | float | tuple | None) else "..."

    return [[p.name, p.kind.name, default(p.default)] for p in parameters if p.name != "self"]


def _ours(cls):
    return cls.__module__.startswith("result_backends")


def _members(cls):
    names = {name for base in cls.__mro__ if _ours(base) for name in vars(base)}
    return sorted(name for name in names if not name.startswith("_"))


def describe(thing):
    if inspect.isclass(thing):
        return {
            "parameters": _parameters(thing),
            "home": thing.__module__,  # pickles and stored errors name it
            "bases": [
                base.__name__
                for base in thing.__mro__[1:-1]
                if not _ours(base) or hasattr(import_module("result_backends"), base.__name__)
            ],
        }
    if inspect.isroutine(thing):
        return {"parameters": _parameters(thing), "awaited": inspect.iscoroutinefunction(thing)}
    return {}


def python_surface():
    """Each public name, as ``module:name`` or ``module:class.member``."""
    found = {}
    for path in MODULES:
        module = import_module(path)
        for name in module.__all__:
            thing = getattr(module, name)
            found[f"{path}:{name}"] = describe(thing)
            for member in _members(thing) if inspect.isclass(thing) else ():
                found[f"{path}:{name}.{member}"] = describe(getattr(thing, member))
    return found


def command_surface():
    """Each command's arguments, by position, and options, by flag."""
    found = {}
    for name, command in {"": main, **main.commands}.items():
        for position, p in enumerate(command.params):
            facts = {"required": p.required, "values": p.nargs, "repeats": p.multiple}
            facts["default"] = repr(p.default) if isinstance(p.default, str | int | float) else None
            if isinstance(p, click.Option):
                found |= {f"{name} {flag}": facts | {"flag": p.is_flag} for flag in p.opts}
            else:
                before = sum(isinstance(q, click.Argument) for q in command.params[:position])
                found[f"{name} argument {before}"] = facts
    return found


if __name__ == "__main__":
    for file, surface in {"python": python_surface(), "commands": command_surface()}.items():
        lines = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in surface.items())
        (GOLDEN / f"0.1.0.{file}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
