"""The app that provides `manage.py carpool` and the admin page. It has no table."""

from django.apps import AppConfig

__all__: list[str] = []


class CarpoolConfig(AppConfig):
    name = "carpool.contrib.django"
    label = "carpool_django"  # leaves "carpool" to the project's own apps
    verbose_name = "carpool"
