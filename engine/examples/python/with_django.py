"""Pays an order and writes its event, in one transaction.

pip install -r requirements.txt
DATABASE_URL=postgres://... python with_django.py

Django 6.1 requires PostgreSQL 15. With PostgreSQL 14, install Django 6.0.
"""

import json
import os
from uuid import UUID, uuid4

import django
from django.conf import settings
from django.db import models, transaction
from psycopg.conninfo import conninfo_to_dict

# In a project, settings.py replaces this block and the models need no app_label.
options = conninfo_to_dict(os.environ["DATABASE_URL"])
database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname")}
settings.configure(DATABASES={"default": {**database, "OPTIONS": options}})
django.setup()


class Order(models.Model):
    id: models.IntegerField[int, int] = models.IntegerField(primary_key=True)
    status: models.TextField[str, str] = models.TextField()

    class Meta:
        app_label = "shop"
        db_table = "orders"


class Event(models.Model):
    """Maps only columns that the writer role may insert."""

    id: models.UUIDField[UUID, UUID] = models.UUIDField(primary_key=True, default=uuid4)
    topic: models.TextField[str, str] = models.TextField()
    # Without null=True, Django stores an omitted TextField as "", which is a valid key or payload.
    key: models.TextField[str | None, str | None] = models.TextField(null=True)
    payload: models.TextField[str | None, str | None] = models.TextField(null=True)
    headers = models.JSONField(null=True)

    class Meta:
        app_label = "shop"
        db_table = '"outbox"."events"'
        # `outbox-relay migrate` owns the table.
        managed = False


@transaction.atomic
def pay_order(order_id: int, traceparent: str | None) -> UUID:
    headers = {"type": "OrderPaid"}
    if traceparent:
        headers["traceparent"] = traceparent
    order = Order.objects.get(id=order_id)
    order.status = "paid"
    order.save(update_fields=["status"])
    payload = json.dumps({"status": order.status})
    event = Event.objects.create(
        topic="orders", key=str(order.id), payload=payload, headers=headers
    )
    return event.id


if __name__ == "__main__":
    print(pay_order(42, os.environ.get("TRACEPARENT")))
