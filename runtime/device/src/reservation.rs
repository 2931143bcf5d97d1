//! Addresses that stay reserved while the memory behind them comes and goes. With none there, using them faults.

use std::io;

/// One range of addresses, on the host or on a GPU.
pub trait Reservation: Send {
    /// The first of them. It is aligned to a page.
    fn address(&self) -> usize;

    /// Puts memory behind them, which may hold anything. There must be none.
    fn commit(&mut self) -> io::Result<()>;

    /// Frees that memory. No work may be using it.
    fn decommit(&mut self) -> io::Result<()>;
}
