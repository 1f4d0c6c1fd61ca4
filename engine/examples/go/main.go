// Pays an order and writes its event, in one transaction.
//
//	DATABASE_URL=postgres://... go run .
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strconv"

	"github.com/jackc/pgx/v5"
)

func payOrder(ctx context.Context, conn *pgx.Conn, orderID int, traceparent string) (eventID string, err error) {
	headers := map[string]string{"type": "OrderPaid"}
	if traceparent != "" {
		headers["traceparent"] = traceparent
	}
	err = pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, "UPDATE orders SET status = 'paid' WHERE id = $1", orderID); err != nil {
			return err
		}
		const insert = `INSERT INTO outbox.events (topic, key, payload, headers)
			VALUES ('orders', $1, $2, $3) RETURNING id`
		return tx.QueryRow(ctx, insert, strconv.Itoa(orderID), `{"status": "paid"}`, headers).Scan(&eventID)
	})
	return eventID, err
}

func run(ctx context.Context) error {
	conn, err := pgx.Connect(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	eventID, err := payOrder(ctx, conn, 42, os.Getenv("TRACEPARENT"))
	if err == nil {
		fmt.Println(eventID)
	}
	return err
}

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}
