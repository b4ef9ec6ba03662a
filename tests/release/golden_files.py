"""The golden files: what each release stored of the sample on each store, and what it read back.

``python -m tests.release.golden_files COMMIT [STORE ...]`` installs that release and has it write
them. It needs the servers. The files of a release are written once, and never adapted to a change.
"""

import hashlib
import json
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.release import releases, sample
from tests.release.databases import DATABASES, to_bytes, to_text
from tests.support import servers

GOLDEN = Path(__file__).with_name("golden")


def stores_of(commit):
    """Return the names of the release's stores. Redis's index came with format 2."""
    return [name for name in DATABASES if name != "redis-index" or releases.FORMATS[commit] > 1]


def _spool_folder(database, folder):
    """Return the folder in which 46522a6 spools for this database."""
    address = json.dumps([*database.place, database.namespace, {}])
    return folder / "spool" / hashlib.sha256(address.encode()).hexdigest()[:32]


def _read_files(folder, pattern):
    paths = sorted(folder.glob(pattern))
    return {str(path.relative_to(folder)): to_text(path.read_bytes()) for path in paths}


def _write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(to_bytes(text))


def load(commit, store, database, folder):
    """Put the sample into an empty database and folder, and return what the release read of it."""
    golden = json.loads((GOLDEN / commit / f"{store}.json").read_text())
    database.load(golden["dump"])
    _write_files(folder / "objects", golden["objects"])
    _write_files(_spool_folder(database, folder), golden["spool"])
    return golden["read"]


def _record(release, store, folder):
    with ExitStack() as stack:
        kinds = {**servers.SERVERS, "mysql": servers.MySQL}
        database = DATABASES[store](
            stack, lambda name: servers.started(stack, kinds[name]()), folder
        )
        release.write_sample(database.url, folder)
        time.sleep(sample.SHORT_LEASE + 2)  # a store may round a lease up to whole seconds
        golden = {
            "dump": database.dump(),
            "objects": _read_files(folder / "objects", "*/*"),
            "spool": _read_files(_spool_folder(database, folder), "*.entry"),
            "read": release.read_sample(database.url, folder),
        }
    assert len(golden["spool"]) == (2 if release.format > 1 else 0)
    (GOLDEN / release.commit).mkdir(exist_ok=True)
    (GOLDEN / release.commit / f"{store}.json").write_text(json.dumps(golden, indent=1) + "\n")


def main(commit, *stores):
    with tempfile.TemporaryDirectory() as scratch:
        release = releases.install(commit, Path(scratch))
        for store in stores or stores_of(commit):
            _record(release, store, Path(tempfile.mkdtemp(dir=scratch)))
            print(f"Recorded {commit} on {store}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
