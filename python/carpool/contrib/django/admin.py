"""Django's admin imports this by itself."""

from django.contrib import admin

from carpool.contrib.django._admin.views import BackfillAdmin
from carpool.contrib.django.models import Backfill

__all__: list[str] = []

admin.site.register(Backfill, BackfillAdmin)
