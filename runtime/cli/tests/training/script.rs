//! What the trainers compute, as their environment sets it, and what plain SGD makes of it.

use std::env;

pub const STEPS: usize = 4;
pub const LR: f32 = 0.125;
pub const MOMENTUM: f32 = 0.5;

/// Several share a chunk, and one is larger than a chunk.
const SIZES: [usize; 12] = [500, 7, 900, 33, 1000, 5000, 400, 400, 1, 999, 640, 1024];

/// A Llama's layer, in the order of registration: four projections, three for the MLP, and two norms.
const LAYER: [usize; 9] = [1024, 256, 256, 1024, 2000, 2000, 2000, 32, 32];
const ORDER_IN_LAYER: [usize; 9] = [7, 0, 1, 2, 3, 8, 4, 5, 6];
const EMBEDDING: usize = 6000;

pub fn number(variable: &str) -> usize {
    env::var(variable).map_or(0, |value| value.parse().unwrap())
}

/// Where this attempt's trainers crash, and from which step on. `CRASHES` has a `POINT@STEP` for each attempt.
pub fn crash() -> Option<(String, usize)> {
    let (crashes, attempt) = (env::var("CRASHES").ok()?, number("TORCHELASTIC_RESTART_COUNT"));
    let (point, step) = crashes.split(' ').nth(attempt)?.split_once('@')?;
    (number("RANK") == (1 + attempt) % number("WORLD_SIZE")).then(|| (point.into(), step.parse().unwrap()))
}

pub fn initial(tensor: usize, at: usize) -> f32 {
    1.0 + ((tensor * 31 + at * 7) % 64) as f32 / 64.0
}

/// A rank's gradient is the weight times this.
pub fn slope(tensor: usize, rank: usize) -> f32 {
    2.0 + ((tensor + rank) % 4) as f32 / 4.0
}

/// The elements of each tensor: of a Llama, if it has `LAYERS`.
pub fn sizes() -> Vec<usize> {
    match number("LAYERS") {
        0 => SIZES.into(),
        layers => [&[EMBEDDING][..], &LAYER.repeat(layers), &[32, EMBEDDING]].concat(),
    }
}

/// The tensors that a rank uses in a step, in order. With `EXPERTS`, each rank uses one matrix of a Llama's MLP.
pub fn path(rank: usize, step: usize) -> Vec<usize> {
    let layers = number("LAYERS");
    if layers == 0 {
        return (0..SIZES.len()).filter(|tensor| step != 2 || !(tensor + rank).is_multiple_of(3)).collect();
    }
    let is_used =
        |layer, at| number("EXPERTS") == 0 || !(4..7).contains(&at) || at - 4 == (rank + layer + step) % 3;
    let in_layer = |layer| {
        ORDER_IN_LAYER.into_iter().filter(move |&at| is_used(layer, at)).map(move |at| 1 + 9 * layer + at)
    };
    [0].into_iter().chain((0..layers).flat_map(in_layer)).chain([9 * layers + 1, 9 * layers + 2]).collect()
}

/// What plain SGD has multiplied a tensor by in the end.
pub fn expected_factor(tensor: usize, ranks: usize) -> f32 {
    let (mut weight, mut velocity) = (1.0, 0.0);
    for step in 0..STEPS {
        let users = (0..ranks).filter(|&rank| path(rank, step).contains(&tensor));
        let slopes: Vec<_> = users.map(|rank| slope(tensor, rank)).collect();
        if !slopes.is_empty() {
            velocity = MOMENTUM * velocity + weight * slopes.iter().sum::<f32>() / ranks as f32;
            weight -= LR * velocity;
        }
    }
    weight
}
