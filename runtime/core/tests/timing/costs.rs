//! What things take on pods of eight H100s, in seconds and bytes. docs/benchmarks.md states them as assumptions.

use shardkeep_core::{CollectiveOp, Launch, Pattern, Rank, Region, Use};

pub const RANKS_PER_POD: usize = 8;
pub const GPU_BYTES: usize = 80_000_000_000;

pub const FLOPS: f64 = 400e12;
pub const MEMORY_RATE: f64 = 2.7e12;
const NVLINK_RATE: f64 = 350e9;
/// Each GPU has a network card of its own.
const NETWORK_RATE: f64 = 40e9;
const NVLINK_HOP: f64 = 2e-6;
const NETWORK_HOP: f64 = 8e-6;

/// The share of a GPU's multiprocessors that an NCCL kernel takes.
const NCCL_SHARE: f64 = 24.0 / 132.0;

/// A message from one thread or process to another, in a pod and between pods.
pub const MESSAGE_IN_POD: f64 = 25e-6;
const MESSAGE_BETWEEN_PODS: f64 = 100e-6;
/// The host's time for an operator that uses a weight, with those before it that use none; and for other calls.
pub const OPERATOR: f64 = 30e-6;
pub const KERNEL_LAUNCH: f64 = 5e-6;
pub const NCCL_LAUNCH: f64 = 100e-6;
pub const ALLOCATION: f64 = 300e-6;
/// How late a wait for the GPU may notice its end.
pub const POLL: f64 = 200e-6;

/// What a sidecar's kernel waits for the GPU, if its trainer is using it and if not.
pub const TIME_SLICE: f64 = 2e-3;
pub const CONTEXT_SWITCH: f64 = 100e-6;

/// What a run varies.
#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    /// Multiplies the rates of NVLink and the network.
    pub bandwidth: f64,
    /// Whether our kernels slow the script's: NCCL's by their share of the GPU, and the others by all their time.
    pub contends: bool,
}

impl Hardware {
    /// How long the GPU takes over `launch`, and how much of that the script's kernels lose.
    pub fn seconds(self, launch: &Launch) -> (f64, f64) {
        let (seconds, share) = match launch {
            Launch::Collective(op) => (self.ring(op), NCCL_SHARE),
            Launch::SendReceive(_, exchange) => {
                let bytes: usize = exchange.sends.iter().map(|send| send.source.bytes().len()).sum();
                (bytes as f64 / (NETWORK_RATE * self.bandwidth) + NETWORK_HOP, NCCL_SHARE)
            }
            Launch::Join(..) | Launch::Drain(_) => (0.0, 0.0),
            _ => (pass_over(launch.operands()), 1.0),
        };
        (seconds, if self.contends { share * seconds } else { 0.0 })
    }

    /// NCCL runs a ring through each network card of a pod's members.
    fn ring(self, op: &CollectiveOp) -> f64 {
        let members = op.ranks.len() as f64;
        let pods = op.ranks.chunk_by(|a, b| a / RANKS_PER_POD == b / RANKS_PER_POD).count() as f64;
        let rate = if pods > 1.0 { NVLINK_RATE.min(NETWORK_RATE * members / pods) } else { NVLINK_RATE };
        let bytes = op.array.bytes().len() as f64 * (members - 1.0) / members;
        let once =
            bytes / (rate * self.bandwidth) + (members - pods) * NVLINK_HOP + (pods - 1.0) * NETWORK_HOP;
        if op.pattern == Pattern::AllReduce { 2.0 * once } else { once }
    }
}

/// The time of a kernel that is bound by the GPU's memory.
pub fn pass_over<'a>(operands: impl IntoIterator<Item = (&'a Region, Use)>) -> f64 {
    let bytes =
        operands.into_iter().map(|(region, how)| region.bytes().len() << u8::from(how == Use::Change));
    bytes.sum::<usize>() as f64 / MEMORY_RATE
}

pub fn message(from: Rank, to: Rank) -> f64 {
    if from / RANKS_PER_POD == to / RANKS_PER_POD { MESSAGE_IN_POD } else { MESSAGE_BETWEEN_PODS }
}
