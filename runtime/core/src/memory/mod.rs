//! Where chunks lie in a rank's memory, how much they take, and which of them stay.

pub(crate) mod budget;
pub(crate) mod buffer;
pub(crate) mod cache;
pub(crate) mod forecast;
pub(crate) mod pins;
pub(crate) mod pools;
pub(crate) mod store;
