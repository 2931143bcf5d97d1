//! The memory and disk that a sidecar has, or needs.

/// What one sidecar may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    /// The memory of this rank's GPU.
    pub gpu_bytes: usize,
    /// Its memory.
    pub ram_bytes: usize,
    /// Its share of the disk that state is offloaded to.
    pub disk_bytes: usize,
    /// The ranks that it serves.
    pub ranks: usize,
    /// Whether it runs in the trainer's container.
    pub is_shared_with_trainer: bool,
}

impl Room {
    /// No limit.
    pub const ANY: Self = Self {
        gpu_bytes: usize::MAX,
        ram_bytes: usize::MAX,
        disk_bytes: usize::MAX,
        ranks: 1,
        is_shared_with_trainer: false,
    };

    pub(crate) fn has_memory_for(self, needs: Self) -> bool {
        needs.gpu_bytes <= self.gpu_bytes && needs.ram_bytes <= self.ram_bytes
    }

    pub(crate) fn holds(self, needs: Self) -> bool {
        self.has_memory_for(needs) && needs.disk_bytes <= self.disk_bytes
    }
}
