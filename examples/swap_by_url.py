"""The same code on any store.

python examples/swap_by_url.py [URL ...]
"""

import sys
import uuid

from result_backends import Backend

for url in sys.argv[1:] or ["memory://", "sqlite:///results.db"]:
    with Backend.from_url(url, expires="1h") as backend:
        task_id = str(uuid.uuid4())
        backend.mark_as_started(task_id, name="render")
        backend.mark_as_done(task_id, {"pages": 3})
        late = backend.mark_as_started(task_id)
        meta = backend.wait(task_id, timeout=10)
        print(f"{meta.source}: {meta.status} {meta.result}, late write stored: {late}")
