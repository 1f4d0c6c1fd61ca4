//! Compares the messages on a broker with the events that were written.

mod auditor;
mod ledger;
mod result;

pub use auditor::Auditor;
pub(crate) use ledger::create_histogram;
pub use ledger::{ContentHash, Ledger, Outcome};
pub use result::AuditResult;
