//! A transactional-outbox relay from PostgreSQL to Kafka and RabbitMQ: at least once, in commit
//! order per key.
//!
//! - [`write()`] and [`write_all`] add [`Event`]s to a sqlx transaction.
//! - [`inbox`] lets a consumer skip duplicates.
//! - `Relay` runs the relay inside a service. It needs the default feature `relay`, which builds
//!   librdkafka; the rest works with `default-features = false`.

#![forbid(unsafe_code)]

mod client;

pub use client::inbox;
pub use client::writer::{Event, write, write_all};

#[cfg(feature = "relay")]
pub use {
    runtime::{Error, Health, Options, Reader, Relay, Sample},
    sink::{KafkaSettings, RabbitMqSettings, RoutingKey, SinkError, SinkSettings},
    source::postgres::{Address, AddressError},
};

#[cfg(feature = "relay")]
mod admin;
#[cfg(feature = "relay")]
mod config;
#[cfg(feature = "relay")]
mod runtime;

// Public only for the binary, the tests and the benchmarks. They change without notice.
#[cfg(feature = "relay")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "relay")]
#[doc(hidden)]
pub mod core;
#[cfg(feature = "relay")]
#[doc(hidden)]
pub mod sink;
#[cfg(feature = "relay")]
#[doc(hidden)]
pub mod source;
