//! The decisions of a trainer's end of the protocol, which the client and the simulations share.

pub(crate) mod borrower;
pub(crate) mod hazards;
pub(crate) mod outbox;
