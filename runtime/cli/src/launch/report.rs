//! How a pod's end is put into words, within the room that Kubernetes gives.

use shardkeep_pod::{Failure, Outcome, Progress, reason, shorten};

use crate::console::lines::plain;

/// Kubelet keeps 4096 bytes of a termination message, but only 12 KiB for a pod, split evenly among its
/// containers. This much survives in a pod of six.
const MAX_OUTCOME_BYTES: usize = 2048;

const MAX_TAIL_LINES: usize = 20;
const MAX_TAIL_BYTES: usize = 1500;

/// A failure's message is cut this far before any metric is dropped.
const MIN_MESSAGE_BYTES: usize = 600;

/// The room for each of the texts about checkpoints and sizes.
const MAX_ASIDE_BYTES: usize = 300;

pub fn trainer_failed(rank: usize, how: &str, output: &[u8]) -> Failure {
    let message = match last_lines(output) {
        lines if lines.is_empty() => format!("rank {rank} {how}, with no output"),
        lines => format!("rank {rank} {how}. Its last output:\n{lines}"),
    };
    Failure::new(reason::TRAINER_FAILED, message)
}

/// The end of `output` as a terminal would show it.
fn last_lines(output: &[u8]) -> String {
    let text = String::from_utf8_lossy(output);
    let mut lines: Vec<_> = (text.lines().rev())
        .filter_map(|line| line.rsplit('\r').map(plain).find(|drawn| !drawn.trim().is_empty()))
        .map(|line| shorten(&line, MAX_TAIL_BYTES / 2))
        .take(MAX_TAIL_LINES)
        .scan(0, |bytes, line| {
            *bytes += line.len() + 1;
            (*bytes <= MAX_TAIL_BYTES).then_some(line)
        })
        .collect();
    lines.reverse();
    lines.join("\n")
}

/// `outcome` as JSON that kubelet will not cut, with less detail if need be.
pub fn termination_message(mut outcome: Outcome) -> Vec<u8> {
    let Progress { waiting, last_restart, checkpoint, checkpoint_error, passed_over, plan, .. } =
        &mut outcome.progress;
    (*waiting, *last_restart) = (None, None);
    for text in [checkpoint, checkpoint_error, passed_over, plan].into_iter().flatten() {
        *text = shorten(&plain(text).replace(['"', '\\'], "'").replace('\t', " "), MAX_ASIDE_BYTES);
    }
    loop {
        let json = serde_json::to_vec(&outcome).unwrap_or_default();
        if json.len() <= MAX_OUTCOME_BYTES {
            return json;
        }
        let metrics = &mut outcome.progress.metrics;
        match &mut outcome.failure {
            Some(Failure { reason, message }) if message.len() > MIN_MESSAGE_BYTES || metrics.is_empty() => {
                reason.truncate(reason.floor_char_boundary(64));
                *message = shorten(message, (message.len() * 9 / 10).min(MAX_OUTCOME_BYTES));
            }
            _ => _ = metrics.pop_last(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_reads_as_it_would_on_a_terminal() {
        let output = b" 1%\r50%\r99%\r\n\n\x1b[1;31mError\x1b[0m: \xff\0bad\r\n";
        assert_eq!(last_lines(output), "99%\nError: \u{fffd}bad");
        assert_eq!(last_lines(b"\x1b]8;;file:///a.py\x1b\\a.py\x1b]8;;\x1b\\:7"), "a.py:7");
    }

    #[test]
    fn a_huge_last_line_keeps_both_ends() {
        let lines = last_lines(format!("ValueError: {} at last", "é".repeat(5000)).as_bytes());
        assert!(
            lines.starts_with("ValueError") && lines.ends_with("at last") && lines.len() < MAX_TAIL_BYTES
        );
    }

    #[test]
    fn a_small_outcome_is_kept_whole() {
        let outcome = Outcome { failure: Some(trainer_failed(3, "exited", b"oops")), ..Outcome::default() };
        assert_eq!(
            serde_json::from_slice::<Outcome>(&termination_message(outcome.clone())).unwrap(),
            outcome
        );
    }

    #[test]
    fn any_outcome_fits_and_keeps_the_ends_of_its_message() {
        for filler in ["x", "\"", "\t", "\u{1}", "🔥"] {
            let long = || Some(filler.repeat(9000));
            let metrics = (0..100).map(|index| (index.to_string(), filler.repeat(300))).collect();
            let progress = Progress {
                step: 7,
                metrics,
                waiting: long(),
                checkpoint: long(),
                passed_over: long(),
                plan: long(),
                checkpoint_error: long(),
                ..Progress::default()
            };
            let failure =
                Failure::new(&filler.repeat(9000), format!("rank 3 {} the end", filler.repeat(9000)));
            assert!(termination_message(Outcome { progress: progress.clone(), failure: None }).len() <= 2048);

            let json = termination_message(Outcome { progress, failure: Some(failure) });
            let outcome: Outcome = serde_json::from_slice(&json).unwrap();
            let message = outcome.failure.unwrap().message;
            assert!(json.len() <= 2048 && outcome.progress.step == 7);
            assert!(message.starts_with("rank 3") && message.ends_with("the end"), "{message}");
        }
    }
}
