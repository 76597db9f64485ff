"""A small Django project that shows carpool's page in the admin.

python examples/django_admin/manage.py demo
"""

import os

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
    execute_from_command_line()
