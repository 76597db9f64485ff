"""Makes a new database, leaves a backfill in each state, and serves the admin while one runs."""

import threading

from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import BaseCommand, call_command
from django.db import connection
from shop.backfills import migrations
from shop.models import Customer

FIRST = ["Ada", "Grace", "Edsger", "Barbara", "Donald", "Frances", "Niklaus"]
LAST = ["Wu", "Okafor", "Lindqvist", "Papadopoulos", "Silva"]


def customer(number):
    return Customer(
        first="" if number == 1500 else FIRST[number % len(FIRST)],
        last=LAST[number % len(LAST)] * (10 if 2000 < number < 2600 else 1),
        phone="unknown" if number % 70 == 0 else f"44 20 7946 {number % 1000:04}",
    )


class Command(BaseCommand):
    help = __doc__

    def add_arguments(self, parser):
        parser.add_argument("port", nargs="?", type=int, default=8000)

    def handle(self, port, **options):
        connection.close()
        settings.DATABASES["default"]["NAME"].unlink(missing_ok=True)
        call_command("migrate", run_syncdb=True, verbosity=0)
        User.objects.create_superuser("admin", password="admin")
        Customer.objects.bulk_create(map(customer, range(1, 5001)))
        for name in "full_name", "phones", "initials":
            migrations.run_sync(name, check=False)

        slowly = {"fixed_batch_size": 20, "check": False}
        threading.Thread(None, migrations.run_sync, None, ["scores"], slowly, daemon=True).start()
        page = f"http://127.0.0.1:{port}/admin/carpool_django/backfill/"
        self.stdout.write(f"Open {page}, and log in as admin with the password admin.")
        call_command("runserver", f"127.0.0.1:{port}", use_reloader=False)
