"""Jobs in a process pool, with retries and progress, and no queue.

Usage: python examples/track_jobs.py [URL]
"""

import sys
import tempfile
import uuid
from concurrent.futures import ProcessPoolExecutor

from result_backends import Backend, RetryPolicy, Schedule, Tracker, current_task

POLICY = RetryPolicy(tries=3, backoff=Schedule([0.1, 0.5]), retry_on=ConnectionError)


def count_primes(limit: int) -> int:
    task = current_task()
    if limit < 0:
        raise ValueError("the limit is negative")  # a business error: no retry
    if task.attempt == 1:
        raise ConnectionError("the first try always fails here")  # a system error
    found = 0
    for n in range(2, limit):
        found += all(n % d for d in range(2, int(n**0.5) + 1))
        if n % 2500 == 0:
            task.progress({"checked": n, "of": limit})
    return found


def main(url: str) -> None:
    limits = {f"primes-{uuid.uuid4()}": limit for limit in (10_000, -1)}
    with Backend.from_url(url) as backend, ProcessPoolExecutor(2) as pool:
        tracker = Tracker(backend, POLICY)
        for task_id, limit in limits.items():
            tracker.submit(pool, task_id, count_primes, limit)
        # Any process with the URL can wait like this.
        for meta in backend.as_completed(limits, timeout=60):
            print(f"{meta.status} on try {meta.extra['attempt']}: {meta.result!r}")
        again = tracker.run(next(iter(limits)), count_primes, 10)
        print(f"a final id does not run again: still {again.result}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if len(sys.argv) > 1 else f"sqlite:///{folder}/results.db")
