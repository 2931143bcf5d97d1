//! Why a manifest was refused.

use shardkeep_pod::shorten;

/// The most problems that are shown. A manifest may be megabytes of mistakes, or one mistake of megabytes.
pub(crate) const MAX_PROBLEMS: usize = 20;
const MAX_NAME_BYTES: usize = 200;
const MAX_TEXT_BYTES: usize = 600;

/// Why a manifest was refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The bytes do not hold exactly one `TrainingJob`.
    #[error("{}", shorten(.0, 2 * MAX_TEXT_BYTES))]
    Manifest(String),
    /// A `--set` argument cannot be applied.
    #[error("--set {}: {}", shorten(.argument, MAX_NAME_BYTES), shorten(.reason, MAX_TEXT_BYTES))]
    Override {
        /// The argument as it was given.
        argument: String,
        /// What is wrong with it.
        reason: String,
    },
    /// The job breaks these rules.
    #[error("the TrainingJob is invalid:{}", list(.0))]
    Invalid(Vec<Problem>),
}

/// One broken rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// Where, such as `spec.chunks.size`. Empty if the message names the field itself.
    pub field: String,
    /// What is wrong, and the fix.
    pub message: String,
}

impl std::fmt::Display for Problem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let separator = if self.field.is_empty() { "" } else { ": " };
        write!(
            f,
            "{}{separator}{}",
            shorten(&self.field, MAX_NAME_BYTES),
            shorten(&self.message, MAX_TEXT_BYTES)
        )
    }
}

fn list(problems: &[Problem]) -> String {
    let shown: String = problems.iter().take(MAX_PROBLEMS).map(|problem| format!("\n  {problem}")).collect();
    if problems.len() > MAX_PROBLEMS { shown + "\n  and more" } else { shown }
}
