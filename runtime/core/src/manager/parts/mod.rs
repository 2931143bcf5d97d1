//! The manager's state, in parts that know nothing of the manager.

pub mod allocator;
pub mod commits;
pub mod custom;
pub mod gradients;
pub mod guard;
pub mod models;
pub mod progress;
pub mod queue;
pub mod shards;
pub mod tables;
pub mod trainer;
pub mod weights;
