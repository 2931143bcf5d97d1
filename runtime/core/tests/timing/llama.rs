//! A Llama's tensors, and the operators of one of its steps.

use shardkeep_core::{Dtype, Manifest, TensorId, TensorSpec};

use crate::costs::{FLOPS, MEMORY_RATE};

const VOCABULARY: usize = 128_256;

/// A layer's tensors are registered as q, k, v, o, gate, up, down and its two norms, and used in this order.
const ORDER_IN_LAYER: [usize; 9] = [7, 0, 1, 2, 3, 8, 4, 5, 6];

/// Of each parameter, a norm reads 4 bytes and AdamW moves 30.
const UPDATE_BYTES: f64 = 34.0;

#[derive(Clone, Copy, Debug)]
pub struct Llama {
    pub layers: usize,
    width: usize,
    key_width: usize,
    mlp_width: usize,
    is_tied: bool,
    /// For each rank.
    tokens: usize,
    pub activation_bytes: usize,
}

pub const LLAMA_8B: Llama = Llama {
    layers: 32,
    width: 4096,
    key_width: 1024,
    mlp_width: 14336,
    is_tied: false,
    tokens: 8192,
    activation_bytes: 30_000_000_000,
};

pub const LLAMA_1B: Llama = Llama {
    layers: 16,
    width: 2048,
    key_width: 512,
    mlp_width: 8192,
    is_tied: true,
    tokens: 2048,
    activation_bytes: 10_000_000_000,
};

/// One thing that the script does.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    /// Queues a kernel of so many seconds, which may read a weight.
    Kernel(Option<TensorId>, f64),
    /// Copies a gradient into its buffer, which takes so long.
    Gradient(TensorId, f64),
    EndBackward,
    Clip,
    Step,
}

impl Llama {
    fn sizes(&self) -> Vec<usize> {
        let Self { width, key_width, mlp_width, .. } = *self;
        let layer = [width, key_width, key_width, width, mlp_width, mlp_width, mlp_width, 1, 1];
        let rows = [&[VOCABULARY][..], &layer.repeat(self.layers), &[1]].concat();
        rows.into_iter().chain((!self.is_tied).then_some(VOCABULARY)).map(|rows| rows * width).collect()
    }

    pub fn manifest(&self) -> Manifest {
        let spec = |(index, size)| TensorSpec {
            name: format!("w{index}"),
            shape: vec![size],
            strides: vec![1],
            dtype: Dtype::Bf16,
            trainable: true,
        };
        Manifest {
            tensors: self.sizes().into_iter().enumerate().map(spec).collect(),
            moments: 2,
            ..Manifest::default()
        }
    }

    /// Forward, backward, a clip and a step.
    pub fn step(&self) -> Vec<Op> {
        let (sizes, tokens) = (self.sizes(), self.tokens as f64);
        let product = |tensor: TensorId| (Some(tensor), 2.0 * tokens * sizes[tensor] as f64 / FLOPS);
        let mut forward = Vec::new();
        for layer in 0..self.layers {
            forward.extend(ORDER_IN_LAYER.map(|at| product(1 + 9 * layer + at)));
            forward.insert(forward.len() - 5, (None, 4.0 * tokens * tokens * self.width as f64 / FLOPS));
        }
        forward
            .extend([product(9 * self.layers + 1), product(if self.is_tied { 0 } else { sizes.len() - 1 })]);

        let gradient = |tensor: TensorId| Op::Gradient(tensor, 4.0 * sizes[tensor] as f64 / MEMORY_RATE);
        let mut ops = vec![Op::Kernel(Some(0), 0.0)];
        ops.extend(forward.iter().map(|&(tensor, seconds)| Op::Kernel(tensor, seconds)));
        for &(tensor, seconds) in forward.iter().rev() {
            ops.extend([Op::Kernel(tensor, seconds), Op::Kernel(None, seconds)]);
            ops.extend(tensor.filter(|&tensor| tensor > 0).map(gradient));
        }
        ops.extend([gradient(0), Op::EndBackward, Op::Clip, Op::Step]);
        ops
    }

    /// What no way of sharding could save: the kernels, and a rank's share of the norm and the update.
    pub fn pure_seconds(&self, shards: usize) -> f64 {
        let kernels =
            self.step().into_iter().map(|op| if let Op::Kernel(_, seconds) = op { seconds } else { 0.0 });
        kernels.sum::<f64>()
            + UPDATE_BYTES * self.sizes().iter().sum::<usize>() as f64 / shards as f64 / MEMORY_RATE
    }
}
