//! What a job consists of: its settings, its ranks and its models.

pub(crate) mod config;
pub(crate) mod dtype;
pub(crate) mod grid;
pub(crate) mod model;
pub(crate) mod room;
