import time

from carpool.contrib.django import Migrations
from carpool.migrations import Limits
from shop.models import Customer

migrations = Migrations()


@migrations.define("full_name", Customer, instances=True, limits=Limits(bytes_written=8_000))
def full_name(ctx, customer):
    customer.full_name = f"{customer.first} {customer.last}"
    return customer


@migrations.define("phones", Customer, skip_on=ValueError, reversible=True)
def phones(ctx, customer):
    return {"phone": f"+{int(customer['phone'].replace(' ', ''))}"}


@migrations.define("initials", Customer)
def initials(ctx, customer):
    return {"first": f"{customer['first'][0]}."}  # It fails: one customer has no first name.


@migrations.define("scores", Customer.objects.filter(score=None), external=True, columns=["last"])
def scores(ctx, customer):
    time.sleep(0.05)  # as a call to another service would
    return {"score": len(customer["last"])}


migrations.delete("purge", Customer.objects.filter(phone="unknown"))
