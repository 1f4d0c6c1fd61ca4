//! What a read saw of the server's state.

/// A 64-bit PostgreSQL transaction id.
pub type Xid = u64;

/// Identifies a server between two crashes or promotions, after which positions may be allocated again.
pub type ServerEpoch = i64;

/// Which transactions had ended.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    pub xmin: Xid,
    /// No transaction from this one on has ended.
    pub xmax: Xid,
    pub running_xids: Vec<Xid>,
}

impl Snapshot {
    /// Reads PostgreSQL's `xmin:xmax:running,…`.
    pub fn parse(text: &str) -> Option<Self> {
        let (xmin, rest) = text.split_once(':')?;
        let (xmax, running) = rest.split_once(':')?;
        let running_xids = running.split_terminator(',').map(|xid| xid.parse().ok()).collect::<Option<_>>()?;
        Some(Self { xmin: xmin.parse().ok()?, xmax: xmax.parse().ok()?, running_xids })
    }

    pub fn has_ended(&self, xid: Xid) -> bool {
        xid < self.xmax && !self.running_xids.contains(&xid)
    }
}

impl std::fmt::Display for Snapshot {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let running: Vec<_> = self.running_xids.iter().map(Xid::to_string).collect();
        write!(formatter, "{}:{}:{}", self.xmin, self.xmax, running.join(","))
    }
}
