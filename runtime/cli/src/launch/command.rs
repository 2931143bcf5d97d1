//! Takes `torchrun` or `accelerate launch` out of a command, since the launcher starts the ranks itself.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::{env, fs};

use shardkeep_core::{Config, Dtype};
use shardkeep_crds::{Settings, TrainingJobSpec};

use crate::Error;
use crate::config::config;

/// They say how processes find and watch each other, which the job settles. Each takes a value.
const SETTLED: &str = "local-addr machine-rank main-process-ip main-process-port master-addr master-port \
    monitor-interval node-rank rdzv-backend rdzv-conf rdzv-endpoint rdzv-id role start-method t tee";

/// The same, with no value.
const SETTLED_SWITCHES: &str = "q quiet run-path same-network standalone";

/// What flags may contradict.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub pods: usize,
    pub ranks_per_pod: usize,
    pub max_restarts: u32,
    pub precision: Dtype,
    pub has_gpu: bool,
}

/// What each rank runs.
#[derive(Debug, Default, PartialEq)]
pub struct Script {
    pub words: Vec<OsString>,
    pub is_for_accelerate: bool,
    /// How the flags differ from the job, if they do.
    pub contradiction: Option<String>,
}

/// Refuses, before anything has started, a command that the launchers would.
pub fn check(command: &[OsString], spec: &TrainingJobSpec, settings: &Settings) -> crate::Result<()> {
    let Config { precision, has_gpu, .. } = config(settings, 0).map_err(Error::Input)?;
    let (pods, ranks_per_pod) = (settings.replicas as usize, settings.ranks_per_pod as usize);
    let job = Job { pods, ranks_per_pod, max_restarts: spec.recovery.max_restarts, precision, has_gpu };
    script(command, job).and_then(|script| script.contradiction.map_or(Ok(()), Err)).map_err(Error::Input)
}

pub fn script(command: &[OsString], job: Job) -> Result<Script, String> {
    let name = |word: &OsString| Some(Path::new(word).file_name()?.to_str()?.to_owned());
    let start: Vec<_> = command.iter().take(3).map_while(name).collect();
    let (tool, skipped) = match start.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["torchrun", ..] => ("torchrun", 1),
        [_, "-m", "torch.distributed.run"] => ("torchrun", 3),
        ["accelerate-launch", ..] => ("accelerate", 1),
        ["accelerate", "launch", ..] => ("accelerate", 2),
        [_, "-m", "accelerate.commands.launch"] => ("accelerate", 3),
        _ => return Ok(Script { words: command.to_vec(), ..Script::default() }),
    };
    let python = if skipped == 3 { command[0].clone() } else { interpreter(&command[0]).into() };
    let mut script =
        Script { words: vec![python], is_for_accelerate: tool == "accelerate", contradiction: None };
    let mut rest = command[skipped..].iter().peekable();
    let is_flag = |word: &&OsString| word.as_encoded_bytes().starts_with(b"-");
    while let Some(word) =
        rest.next_if(is_flag).map(|word| word.to_string_lossy()).filter(|word| word != "--")
    {
        let (flag, value) = word.split_once('=').map_or((&*word, None), |(flag, value)| (flag, Some(value)));
        let name = flag.trim_start_matches('-').replace('_', "-");
        let is_in = |list: &str| list.split(' ').any(|known| known == name);
        match name.as_str() {
            "m" | "module" => script.words.push("-m".into()),
            "no-python" => script.words.clear(),
            _ if is_in(SETTLED_SWITCHES) => {}
            _ => {
                let is_switch = is_in("cpu multi-gpu");
                let next = || rest.next_if(|_| !is_switch).and_then(|value| value.to_str());
                let value = value.or_else(next).unwrap_or_default();
                match job.check(&name, value) {
                    Some((false, field)) => {
                        let given = format!("{flag} {value}");
                        let fix = "change the job, or remove the flag";
                        let why = format!("{tool}'s {} contradicts the job's {field}: {fix}", given.trim());
                        script.contradiction.get_or_insert(why);
                    }
                    None if !is_in(SETTLED) => {
                        return Err(format!(
                            "{tool} does not run here, so its {flag} would do nothing: remove it"
                        ));
                    }
                    _ => {}
                }
            }
        }
    }
    if rest.peek().is_none() {
        return Err(format!("{tool} is given no script"));
    }
    script.words.extend(rest.cloned());
    Ok(script)
}

impl Job {
    /// Whether a flag agrees with the job, and the field that it stands for.
    fn check(self, flag: &str, value: &str) -> Option<(bool, String)> {
        let Self { pods, ranks_per_pod, max_restarts, precision, has_gpu } = self;
        let (is, ranks) = (|wanted: usize| value.parse() == Ok(wanted), pods * ranks_per_pod);
        let (least, most) = value.split_once(':').unwrap_or((value, value));
        let is_within =
            least.parse().is_ok_and(|least| pods >= least) && most.parse().is_ok_and(|most| pods <= most);
        let precision = format!("{precision:?}").to_lowercase();
        Some(match flag {
            "nnodes" | "num-machines" => (is_within, format!("replicas: {pods}")),
            // A command for one machine may count all the ranks, whichever pods they are in.
            "nproc" | "nproc-per-node" => (
                is(ranks_per_pod)
                    || is(ranks)
                    || ["auto", if has_gpu { "gpu" } else { "cpu" }].contains(&value),
                format!("ranksPerPod: {ranks_per_pod}"),
            ),
            "num-processes" => (is(ranks), format!("replicas: {pods} and ranksPerPod: {ranks_per_pod}")),
            "max-restarts" => (is(max_restarts as usize), format!("recovery.maxRestarts: {max_restarts}")),
            "mixed-precision" => {
                (value.replace("no", "fp32") == precision, format!("precision: {precision}"))
            }
            "cpu" => (!has_gpu, "device: cuda".into()),
            "multi-gpu" => (has_gpu, "device: cpu".into()),
            "dynamo-backend" if value == "no" => (true, String::new()),
            _ => return None,
        })
    }
}

/// The Python that a tool was installed for, which its first line names unless that path is very long.
fn interpreter(tool: &OsStr) -> PathBuf {
    let is_path = tool.as_encoded_bytes().contains(&b'/');
    let folders = if is_path { OsString::new() } else { env::var_os("PATH").unwrap_or_default() };
    let path = env::split_paths(&folders).map(|folder| folder.join(tool)).find(|path| path.is_file());
    let (path, mut head) = (path.unwrap_or(tool.into()), Vec::new());
    _ = fs::File::open(&path).and_then(|file| file.take(512).read_to_end(&mut head));
    let head = String::from_utf8_lossy(&head);
    let line = head.lines().next().and_then(|line| line.strip_prefix("#!")).unwrap_or_default();
    let named = line.split_whitespace().find(|word| word.contains("python"));
    named.map_or_else(|| path.with_file_name("python"), PathBuf::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<String, String> {
        let job = Job { pods: 2, ranks_per_pod: 4, max_restarts: 3, precision: Dtype::Bf16, has_gpu: true };
        let script = script(&Vec::from_iter(line.split(' ').map(OsString::from)), job)?;
        script.contradiction.map_or(Ok(script.words.join(OsStr::new(" ")).into_string().unwrap()), Err)
    }

    #[test]
    fn the_script_and_its_own_flags_are_left() {
        for (line, wanted) in [
            ("python torchrun --nnodes 9", "python torchrun --nnodes 9"),
            ("/a/torchrun --standalone --nproc_per_node=8 t.py --nnodes 9", "/a/python t.py --nnodes 9"),
            ("/a/torchrun --nnodes 1:4 --nproc-per-node gpu --rdzv_id x -m pkg -m", "/a/python -m pkg -m"),
            ("py -m torch.distributed.run --no-python -- ./t.sh", "./t.sh"),
            (
                "/a/accelerate launch --multi_gpu --num_processes 8 --mixed_precision bf16 t.py",
                "/a/python t.py",
            ),
        ] {
            assert_eq!(parse(line).as_deref(), Ok(wanted));
        }
    }

    #[test]
    fn a_flag_that_contradicts_the_job_or_would_do_nothing_is_named() {
        for (line, wanted) in [
            ("torchrun --nproc_per_node 2 t.py", "--nproc_per_node 2 contradicts the job's ranksPerPod: 4"),
            ("torchrun --nnodes=3:4 t.py", "replicas: 2"),
            ("torchrun --max-restarts=0 t.py", "recovery.maxRestarts: 3"),
            ("torchrun --nnodes", "no script"),
            ("accelerate launch --mixed_precision no t.py", "precision: bf16"),
            ("accelerate launch --cpu t.py", "--cpu contradicts the job's device: cuda"),
            ("accelerate launch --use_fsdp t.py", "--use_fsdp would do nothing"),
            ("accelerate launch --config_file a.yaml t.py", "--config_file would do nothing"),
        ] {
            assert!(parse(line).unwrap_err().contains(wanted), "{:?}", parse(line));
        }
    }
}
