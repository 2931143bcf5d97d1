//! How transactions are numbered.

/// A transaction's number. An odd one is a step, and the even one after it is the end of its iteration.
pub type Serial = u64;

pub(crate) fn is_step(serial: Serial) -> bool {
    serial % 2 == 1
}

/// The step that `serial` is, or ends.
pub(super) fn step_of(serial: Serial) -> Serial {
    if is_step(serial) { serial } else { serial.saturating_sub(1) }
}
