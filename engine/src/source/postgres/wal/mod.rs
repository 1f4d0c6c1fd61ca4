//! The WAL stream. The table is the source of truth; the stream only delivers its events sooner.

pub mod connection;
pub mod pgoutput;
mod stream;

pub use stream::{StreamError, WalStream};
