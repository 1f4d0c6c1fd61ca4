# Each target fetches the servers that it needs and runs them on free loopback ports, without Docker.

CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)
BENCH := $(TARGET)/release/outbox-bench
REPORTS := $(TARGET)/reports
SCENARIOS := loadtest/scenarios
HEADLINE := $(SCENARIOS)/drain.toml $(SCENARIOS)/lag-1000.toml $(SCENARIOS)/lag-20000.toml

.PHONY: help demo test stack bench bench-all chaos smoke debug release

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-10s %s\n", $$1, $$2 }' Makefile

demo: release ## Relay live orders from PostgreSQL to Kafka, and audit them
	$(BENCH) demo

test: ## Run every test
	$(CARGO) test --workspace --locked

stack: debug ## Run PostgreSQL, Kafka and RabbitMQ until Ctrl-C, and print their URLs
	@$(TARGET)/debug/outbox-bench stack

bench: release ## Measure the headline figures beside Debezium and a poller
	$(BENCH) compare $(HEADLINE) --contenders relay,relay-wal,debezium,poller-delete --out $(REPORTS)/headline

bench-all: release ## Measure every scenario, the partition sweep, operations and the cost to writers (BASELINE=PATH compares it with a release)
	$(BENCH) compare $(filter-out %/smoke.toml,$(wildcard $(SCENARIOS)/*.toml)) --out $(REPORTS)/scenarios
	$(BENCH) sweep $(SCENARIOS)/drain.toml --out $(REPORTS)/sweep
	$(BENCH) operations --out $(REPORTS)/operations
	$(BENCH) inspection --out $(REPORTS)/inspection
	$(BENCH) writer-cost $(if $(BASELINE),--baseline $(BASELINE)) --out $(REPORTS)/writer-cost

chaos: release ## Audit 5,000,000 events through 200 faults
	$(BENCH) chaos --out $(REPORTS)/chaos

smoke: debug ## Run a short audited scenario and one fault of each kind, as CI does
	$(TARGET)/debug/outbox-bench compare $(SCENARIOS)/smoke.toml
	$(TARGET)/debug/outbox-bench chaos --faults 13 --events 20000 --interval 2s

debug:
	$(CARGO) build --workspace --locked

release:
	$(CARGO) build --workspace --locked --release
