# For local development only: the passwords are public, and the ports bind to loopback. See docs/deploying.md.
#
#   docker compose up --build -d
#   docker compose run --rm load          five minutes of orders
#   docker compose down -v
#
# For RabbitMQ instead of Kafka, set SINK=amqp://outbox:outbox@rabbitmq:5672 for `up`.
name: outbox-relay

x-relay: &relay
  build: .
  read_only: true
  cap_drop: [ALL]
  restart: unless-stopped
  environment:
    OUTBOX_DATABASE_URL: postgres://relay:relay@postgres:5432/shop
    OUTBOX_SINK: ${SINK:-kafka://kafka:19092}
    OUTBOX_HTTP: 0.0.0.0:9464
  depends_on:
    migrate: { condition: service_completed_successfully }

services:
  postgres:
    image: postgres:18
    command: [postgres, -c, wal_level=logical]
    environment: { POSTGRES_DB: shop, POSTGRES_PASSWORD: postgres }
    configs:
      - { source: roles, target: /docker-entrypoint-initdb.d/roles.sql }
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      # Over TCP, because the server that runs the init scripts listens only on its socket.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, postgres]
      interval: 2s
      retries: 30

  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INTERNAL://:19092,HOST://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_NUM_PARTITIONS: 6
    ports: ["127.0.0.1:9092:9092"]

  rabbitmq:
    image: rabbitmq:4-management
    configs:
      - { source: rabbitmq, target: /etc/rabbitmq/conf.d/20-outbox.conf }
      - { source: definitions, target: /etc/rabbitmq/definitions.json }
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:15672:15672"]

  migrate:
    build: .
    command: [migrate, --writer, shop, --relay, relay, --publication]
    environment:
      OUTBOX_DATABASE_URL: postgres://postgres:postgres@postgres:5432/shop
    depends_on:
      postgres: { condition: service_healthy }

  relay-1:
    <<: *relay
    hostname: relay-1
    ports: ["127.0.0.1:9464:9464"]

  relay-2:
    <<: *relay
    hostname: relay-2
    command: [run, --reader, wal]
    ports: ["127.0.0.1:9465:9464"]

  prometheus:
    image: prom/prometheus:v3.15.0
    volumes: ["./loadtest/monitoring:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:13.3.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/outbox-relay.json
    volumes: ["./loadtest/monitoring/grafana:/etc/grafana/provisioning:ro"]
    ports: ["127.0.0.1:3000:3000"]

  load:
    profiles: [load]
    image: postgres:18
    command: [pgbench, --no-vacuum, --client=4, --rate=200, --time=300, --progress=10, --file=/orders.sql]
    environment: { PGHOST: postgres, PGDATABASE: shop, PGUSER: shop, PGPASSWORD: shop }
    configs:
      - { source: orders, target: /orders.sql }
    depends_on:
      migrate: { condition: service_completed_successfully }

configs:
  roles:
    content: |
      CREATE ROLE shop LOGIN PASSWORD 'shop';
      CREATE ROLE relay LOGIN REPLICATION PASSWORD 'relay';

  orders:
    content: |
      INSERT INTO outbox.events (topic, key, payload, headers)
      SELECT 'orders', floor(random() * 10000)::text, '{"status": "paid"}', '{"type": "OrderPaid"}'
      FROM generate_series(1, 10);

  rabbitmq:
    content: |
      load_definitions = /etc/rabbitmq/definitions.json

  # Without a bound queue, events would be parked.
  definitions:
    content: |
      {
        "vhosts": [{"name": "/"}],
        "users": [{"name": "outbox", "password": "outbox", "tags": "administrator"}],
        "permissions": [{"user": "outbox", "vhost": "/", "configure": ".*", "write": ".*", "read": ".*"}],
        "exchanges": [{"name": "outbox", "vhost": "/", "type": "topic", "durable": true, "auto_delete": false, "arguments": {}}],
        "queues": [{"name": "events", "vhost": "/", "durable": true, "auto_delete": false, "arguments": {"x-max-length": 100000}}],
        "bindings": [{"source": "outbox", "vhost": "/", "destination": "events", "destination_type": "queue", "routing_key": "#", "arguments": {}}]
      }
