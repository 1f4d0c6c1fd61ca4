//! Every SQL statement of the relay. The tables and functions are in `migrations`.

mod address;
pub mod attach;
mod connection;
pub mod decode;
pub mod diagnostics;
mod error;
mod leases;
pub mod maintenance;
pub mod migrate;
mod multirange;
pub mod parked;
mod parking;
mod poll;
mod progress;
mod script;
pub mod status;
pub mod wal;

pub use address::{Address, AddressError};
pub use connection::Connection;
pub use error::{Error, Result};
pub use leases::PostgresLeaseStore;
pub use poll::PostgresReader;
pub use script::quote_literal;

/// The schema version that this relay works with.
pub const SCHEMA_VERSION: i32 = 2;

/// The subscription that relays and commands serve.
const SUBSCRIPTION: &str = "default";

/// The publication that the WAL reader streams.
const PUBLICATION: &str = "outbox_relay";
