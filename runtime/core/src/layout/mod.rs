//! How tensors and History tables are divided into chunks and among ranks.

pub(crate) mod packing;
pub(crate) mod table;
