"""A model without a table, which gives tasks their place in the admin and their permissions."""

from __future__ import annotations

from typing import Any

from django.db import models


class _NoRows(models.Manager[Any]):
    """Finds no rows, so that ``dumpdata`` and its like never ask for the table."""

    def get_queryset(self) -> models.QuerySet[Any]:
        return super().get_queryset().none()


class Task(models.Model):
    """Stands for tasks in the admin. To read tasks, use ``get_backend``."""

    id = models.CharField(primary_key=True, max_length=255)
    objects = _NoRows()

    class Meta:
        managed = False
        base_manager_name = "objects"
        default_permissions = ("view", "delete")
        permissions = (("retry_task", "Can retry task"), ("cancel_task", "Can cancel task"))

    def __str__(self) -> str:
        return str(self.id)
