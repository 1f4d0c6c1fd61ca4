//! Pays an order and writes its event, in one transaction.
//!
//! `DATABASE_URL=postgres://… cargo run --example writer`

use std::env;

use anyhow::{Context, Result};
use outbox_relay::Event;
use serde_json::json;
use sqlx::{Connection, PgConnection};

#[tokio::main]
async fn main() -> Result<()> {
    let database_url = env::var("DATABASE_URL").context("set DATABASE_URL")?;
    println!("{}", pay_order(&database_url, env::var("TRACEPARENT").ok().as_deref()).await?);
    Ok(())
}

pub async fn pay_order(database_url: &str, traceparent: Option<&str>) -> Result<uuid::Uuid> {
    let mut event = Event::json("orders", &json!({ "status": "paid" }))?.key("42").header("type", "OrderPaid");
    if let Some(traceparent) = traceparent {
        event = event.header("traceparent", traceparent);
    }
    let mut connection = PgConnection::connect(database_url).await?;
    let mut transaction = connection.begin().await?;
    sqlx::query("UPDATE orders SET status = 'paid' WHERE id = 42").execute(&mut *transaction).await?;
    let event_id = outbox_relay::write(&mut transaction, &event).await?;
    transaction.commit().await?;
    Ok(event_id)
}
