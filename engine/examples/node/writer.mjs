// Pays an order and writes its event, in one transaction.
//
//   npm install
//   DATABASE_URL=postgres://... node writer.mjs

import console from "node:console";
import { env } from "node:process";
import pg from "pg";

async function payOrder(client, orderId, traceparent) {
  await client.query("BEGIN");
  try {
    await client.query("UPDATE orders SET status = 'paid' WHERE id = $1", [orderId]);
    const { rows } = await client.query(
      "INSERT INTO outbox.events (topic, key, payload, headers) VALUES ('orders', $1, $2, $3) RETURNING id",
      [String(orderId), JSON.stringify({ status: "paid" }), { type: "OrderPaid", traceparent }],
    );
    await client.query("COMMIT");
    return rows[0].id;
  } catch (error) {
    await client.query("ROLLBACK");
    throw error;
  }
}

// One client, not a pool: a transaction must stay on its connection.
const client = new pg.Client({ connectionString: env.DATABASE_URL });
await client.connect();
try {
  console.log(await payOrder(client, 42, env.TRACEPARENT));
} finally {
  await client.end();
}
