"""Pays an order and writes its event, in one transaction.

pip install -r requirements.txt
DATABASE_URL=postgres://... python with_sqlalchemy.py
"""

import json
import os
from uuid import UUID

from sqlalchemy import FetchedValue, create_engine, make_url
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    status: Mapped[str]


class Event(Base):
    """Maps only columns that the writer role may insert."""

    __tablename__ = "events"
    __table_args__ = ({"schema": "outbox"},)

    id: Mapped[UUID] = mapped_column(primary_key=True, server_default=FetchedValue())
    topic: Mapped[str]
    key: Mapped[str | None]
    payload: Mapped[str | None]
    headers: Mapped[dict[str, str] | None] = mapped_column(JSONB)


def pay_order(session: Session, order_id: int, traceparent: str | None) -> UUID:
    headers = {"type": "OrderPaid"}
    if traceparent:
        headers["traceparent"] = traceparent
    with session.begin():
        order = session.get_one(Order, order_id)
        order.status = "paid"
        payload = json.dumps({"status": order.status})
        event = Event(topic="orders", key=str(order.id), payload=payload, headers=headers)
        session.add(event)
        session.flush()
        # After the commit, event.id would reload columns that the writer role cannot SELECT.
        return event.id


if __name__ == "__main__":
    url = make_url(os.environ["DATABASE_URL"]).set(drivername="postgresql+psycopg")
    with Session(create_engine(url)) as session:
        print(pay_order(session, 42, os.environ.get("TRACEPARENT")))
