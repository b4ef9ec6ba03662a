"""The command line as data."""

import click

from result_backends.cli import main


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
