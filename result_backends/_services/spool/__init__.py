"""The spool: outcomes wait on disk while the store is down, and are replayed when it answers."""

from result_backends._services.spool.service import (
    Spool,
    attach_spool,
    spool_of,
    with_backlog,
)

__all__ = ["Spool", "attach_spool", "spool_of", "with_backlog"]
