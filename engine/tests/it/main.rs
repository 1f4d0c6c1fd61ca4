//! Integration tests of the binary against real servers. They form one executable, so that they
//! are linked once and share their servers.

mod attach;
mod browser;
mod commit_order;
mod compatibility;
mod configuration;
mod console;
mod contention;
mod debezium;
mod doctor;
mod examples;
mod failover;
mod fixture;
mod inbox;
mod kafka;
mod leases;
mod library;
mod monitoring;
mod orm;
mod parking;
mod pipelines;
mod rabbitmq;
mod reading;
mod repartition;
mod restore;
mod retention;
mod schema;
mod search_path;
mod security;
mod shards;
mod sinks;
mod upgrade;
mod wal;
mod writing;
