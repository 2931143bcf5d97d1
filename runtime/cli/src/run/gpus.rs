//! Divides this machine's GPUs among the pods of a local run.

use crate::{Error, Result};

pub const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

/// The variables of each pod's processes. `visible` is the user's value of [`VISIBLE`].
pub fn variables(
    visible: Option<&str>,
    pods: usize,
    ranks_per_pod: usize,
) -> Result<Vec<Vec<(&'static str, String)>>> {
    let ranks = pods * ranks_per_pod;
    let gpus: Vec<_> = match visible {
        Some(list) => {
            list.split(',').map(|gpu| gpu.trim().to_owned()).filter(|gpu| !gpu.is_empty()).collect()
        }
        None => (0..ranks).map(|gpu| gpu.to_string()).collect(),
    };
    let Some(gpus) = gpus.get(..ranks) else {
        return Err(Error::Input(format!(
            "device: cuda needs a GPU for each of {ranks} ranks, but {VISIBLE} names {}",
            gpus.len()
        )));
    };
    let repeated = |gpus: &[String]| (1..gpus.len()).find(|&at| gpus[..at].contains(&gpus[at]));
    // The driver would show such a pod no GPU at all.
    if let Some(gpu) = gpus.chunks(ranks_per_pod).find_map(|own| repeated(own).map(|at| &own[at])) {
        return Err(Error::Input(format!(
            "{VISIBLE} gives GPU {gpu} to two ranks of one pod; only pods can share a GPU, so set ranksPerPod: 1"
        )));
    }
    let is_shared = repeated(gpus).is_some();
    let of_pod = |(pod, own): (usize, &[String])| {
        let mut variables = vec![(VISIBLE, own.join(","))];
        // NCCL refuses two ranks on one GPU, unless it takes them for two machines.
        if is_shared {
            variables.extend([
                ("NCCL_HOSTID", format!("shardkeep-{pod}")),
                ("NCCL_SOCKET_IFNAME", "lo".to_owned()),
            ]);
        }
        variables
    };
    Ok(gpus.chunks(ranks_per_pod).enumerate().map(of_pod).collect())
}

#[cfg(test)]
mod tests {
    use super::variables;

    #[test]
    fn pods_take_the_visible_gpus_in_order_and_may_share_one() {
        let visible = |list: &str| vec![("CUDA_VISIBLE_DEVICES", list.to_owned())];
        assert_eq!(variables(None, 2, 2).unwrap(), [visible("0,1"), visible("2,3")]);
        assert_eq!(variables(Some("7, GPU-a,3"), 2, 1).unwrap(), [visible("7"), visible("GPU-a")]);
        assert_eq!(variables(Some("0,0"), 2, 1).unwrap()[1][1], ("NCCL_HOSTID", "shardkeep-1".to_owned()));
        assert!(variables(Some("0,1,2,2"), 2, 2).unwrap_err().to_string().contains("GPU 2 to two ranks"));
        assert!(variables(Some(""), 1, 1).unwrap_err().to_string().contains("names 0"));
    }
}
