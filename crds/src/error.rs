//! Why a manifest was refused.

/// Why a manifest was refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The bytes do not hold exactly one `TrainingJob`.
    #[error("{0}")]
    Manifest(String),
    /// A `--set` argument cannot be applied.
    #[error("--set {argument}: {reason}")]
    Override {
        /// The argument as it was given.
        argument: String,
        /// What is wrong with it.
        reason: String,
    },
    /// The job breaks these rules.
    #[error("the TrainingJob is invalid:{}", .0.iter().map(|p| format!("\n  {p}")).collect::<String>())]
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
        write!(f, "{}{separator}{}", self.field, self.message)
    }
}
