-- The application tables of the examples. The writers use `orders`, and the consumer `totals`.
CREATE TABLE orders (id integer PRIMARY KEY, status text NOT NULL);
INSERT INTO orders VALUES (42, 'placed');

CREATE TABLE totals (key text PRIMARY KEY, events bigint NOT NULL);
