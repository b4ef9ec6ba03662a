"""Every name, call, flag and exit code of a release still works."""

import json
import pkgutil

import pytest
from click.testing import CliRunner

from result_backends import Backend
from result_backends.cli import main
from tests.release.surface import GOLDEN, command_surface, describe

POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"


def released(kind):
    return json.loads((GOLDEN / f"0.1.0.{kind}.json").read_text())


def broken_calls(old, new):
    """Why a call that fitted the ``old`` parameters might not fit the ``new`` ones."""
    by_name = {name: (kind, default) for name, kind, default in new}
    kinds = {kind for _, kind, _ in new}
    for position, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in kinds:
                yield f"{name} is gone"
        elif name not in by_name:
            yield f"{name} is gone"
        elif default is not None and by_name[name][1] != default:
            yield f"the default of {name} has changed"
        elif kind in POSITIONAL and (new[position][0] != name or by_name[name][0] != kind):
            yield f"{name} has moved"
    known = {name for name, _, _ in old}
    for name, kind, default in new:
        if name not in known and default is None and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


def test_every_released_name_takes_the_same_calls():
    problems = []
    for name, old in released("python").items():
        new = describe(pkgutil.resolve_name(name))
        if old.get("parameters") is not None:
            problems += [(name, why) for why in broken_calls(old["parameters"], new["parameters"])]
        if "home" in old:
            at_home = pkgutil.resolve_name(f"{old['home']}:{name.partition(':')[2]}")
            assert at_home is pkgutil.resolve_name(name)
            assert set(old["bases"]) <= set(new["bases"]), name
        assert old.get("awaited") in (None, new.get("awaited")), name
    assert problems == []


@pytest.mark.parametrize(
    ("new", "why"),
    [
        (lambda a: 0, "b is gone"),
        (lambda a, b=2: 0, "the default of b has changed"),
        (lambda a, *, b=1: 0, "b has moved"),
        (lambda a, b=1, *, c: 0, "c is new and required"),
    ],
)
def test_a_changed_signature_is_noticed(new, why):
    old = describe(lambda a, b=1: 0)["parameters"]
    assert list(broken_calls(old, describe(new)["parameters"])) == [why]


def test_every_released_flag_and_argument_is_there():
    old, new = released("commands"), command_surface()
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
