"""The names and keywords that the release's docs show, its flags and its exit codes still work."""

import inspect
import json
import pkgutil

import pytest
from click.testing import CliRunner

from result_backends import Backend
from result_backends.cli import main
from tests.release.golden_files import GOLDEN
from tests.release.surface import command_surface


def exists(name):
    """Return whether ``module:name`` or ``module:class.member`` is there, if only as a field."""
    module, _, path = name.partition(":")
    first, _, member = path.partition(".")
    thing = getattr(pkgutil.resolve_name(module), first, None)
    if thing is None or not member:
        return thing is not None
    return hasattr(thing, member) or any(member in inspect.get_annotations(c) for c in thing.mro())


def missing_keywords(function, keywords):
    parameters = inspect.signature(function).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return []
    return [
        k for k in keywords if k not in parameters or parameters[k].kind.name == "POSITIONAL_ONLY"
    ]


def test_every_documented_name_takes_its_documented_keywords():
    problems = []
    for name, keywords in json.loads((GOLDEN / "46522a6/documented.json").read_text()).items():
        if not exists(name):
            problems.append(f"{name} is gone")
        elif keywords:
            missing = missing_keywords(pkgutil.resolve_name(name), keywords)
            problems += [f"{name} does not take {keyword}" for keyword in missing]
    assert problems == []


def test_a_lost_name_or_keyword_is_noticed():
    assert not exists("result_backends:Backend.lost")
    assert missing_keywords(lambda a, /, b, *, c: 0, ["a", "b", "c", "d"]) == ["a", "d"]


def test_every_released_flag_and_argument_is_there():
    old, new = json.loads((GOLDEN / "0.1.0.commands.json").read_text()), command_surface()
    for name, facts in old.items():  # what was required may have become optional
        assert new.get(name) in (facts, {**facts, "required": False}), name
    commands = {name.split(" ")[0] for name in old}
    added = [name for name in new.keys() - old.keys() if name.split(" ")[0] in commands]
    assert [name for name in added if new[name]["required"]] == []


@pytest.mark.parametrize(
    ("code", "arguments"),
    [
        (0, "get done failed"),
        (0, "wait done"),
        (1, "list --url {url}.missing"),
        (2, "list --limit many"),
        (2, "list --url nosuch://"),
        (3, "get done unknown"),
        (3, "forget unknown"),
        (4, "wait failed"),
        (5, "wait unknown --timeout 0"),
        (6, "health --url {url}.missing;{url}"),
    ],
)
def test_exit_codes(code, arguments, tmp_path):
    url = f"sqlite:///{tmp_path}/r.db"
    with Backend.from_url(url) as backend:
        backend.mark_as_done("done", 1)
        backend.mark_as_failure("failed", KeyError("page"))
    words = arguments.format(url=url).split()
    done = CliRunner().invoke(main, words, env={"RESULT_BACKEND_URL": url})
    assert done.exit_code == code, done.output
