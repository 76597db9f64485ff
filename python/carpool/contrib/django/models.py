"""What the admin page's permissions and log entries belong to. It has no table."""

from typing import Any

from django.db import models

__all__: list[str] = []


class _NoRows(models.Manager[Any]):
    """So that whatever goes through every model, such as `dumpdata`, asks for no table."""

    def get_queryset(self) -> models.QuerySet[Any]:
        return super().get_queryset().none()


class Backfill(models.Model):
    name: Any = models.CharField(primary_key=True, max_length=255)

    objects = _NoRows()

    class Meta:
        managed = False
        base_manager_name = "objects"
        default_permissions = ("view",)
        permissions = (("control_backfill", "Can pause, resume and cancel backfill"),)

    def __str__(self) -> str:
        return str(self.name)
