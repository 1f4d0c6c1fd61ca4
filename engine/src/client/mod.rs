//! What applications link: it builds without the feature `relay`.

pub mod inbox;
pub mod writer;
