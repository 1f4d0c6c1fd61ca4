"""Pays an order and writes its event, in one transaction.

pip install -r requirements.txt
DATABASE_URL=postgres://... python with_psycopg.py
"""

import json
import os
from uuid import UUID, uuid4

import psycopg
from psycopg.types.json import Jsonb


def pay_order(connection: psycopg.Connection, order_id: int, traceparent: str | None) -> UUID:
    event_id = uuid4()
    headers = {"type": "OrderPaid"}
    if traceparent:
        headers["traceparent"] = traceparent
    with connection.transaction():
        connection.execute("UPDATE orders SET status = 'paid' WHERE id = %s", [order_id])
        connection.execute(
            "INSERT INTO outbox.events (id, topic, key, payload, headers)"
            " VALUES (%s, 'orders', %s, %s, %s)",
            [event_id, str(order_id), json.dumps({"status": "paid"}), Jsonb(headers)],
        )
    return event_id


if __name__ == "__main__":
    with psycopg.connect(os.environ["DATABASE_URL"]) as connection:
        print(pay_order(connection, 42, os.environ.get("TRACEPARENT")))
