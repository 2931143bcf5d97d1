//! Sizes in bytes, written as Kubernetes quantities.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The quantities that make sense as bytes: no sign, and no `m`, which means thousandths.
pub(crate) const PATTERN: &str = "^[0-9]+([.][0-9]+)?([kMGTP]|[KMGTP]i|[eE][+]?[0-9]{1,2})?$";

/// The API server needs a bound to price the rules.
const MAX_LEN: usize = 20;

/// `auto`, a number of bytes, or a quantity such as `32Mi`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Size {
    /// A plain number of bytes.
    Bytes(u64),
    /// `auto` or a quantity.
    Text(String),
}

impl Default for Size {
    fn default() -> Self {
        Self::Text("auto".to_owned())
    }
}

impl Size {
    /// The size in bytes, or `None` for `auto`. Fractions round up, as everywhere in Kubernetes.
    pub fn bytes(&self) -> Result<Option<u64>, String> {
        match self {
            Self::Bytes(bytes) => Ok(Some(*bytes)),
            Self::Text(text) if text == "auto" => Ok(None),
            Self::Text(text) => {
                parse(text).map(Some).ok_or_else(|| format!("{text:?} is not a size like 32Mi"))
            }
        }
    }
}

fn parse(text: &str) -> Option<u64> {
    quantity(&text.into()).filter(|_| !text.ends_with('m')).map(|bytes| bytes.ceil() as u64)
}

/// The amount of a Kubernetes quantity in any spelling, such as `2Gi`, `500m`, `2e9` or a plain number.
pub fn quantity(value: &Value) -> Option<f64> {
    let Some(text) = value.as_str() else { return value.as_f64().filter(|amount| *amount >= 0.0) };
    let mut binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].into_iter().zip(1..);
    let mut decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].into_iter().zip((-9..).step_by(3));
    let amount = binary
        .find_map(|(unit, power)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * 1024f64.powi(power)))
        // As text, since 1.1 * 1e9 is not a whole number.
        .or_else(|| {
            decimal.find_map(|(unit, power)| format!("{}e{power}", text.strip_suffix(unit)?).parse().ok())
        });
    amount.or(text.parse().ok()).filter(|amount| amount.is_finite() && *amount >= 0.0)
}

impl JsonSchema for Size {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Size".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        // Unless told, kube makes this nullable, and a null would be stored in place of the default.
        json_schema!({"x-kubernetes-int-or-string": true, "nullable": false, "maxLength": MAX_LEN})
    }
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn quantities_become_bytes() {
        let cases = [("0", 0), ("32Mi", 32 << 20), ("32M", 32_000_000), ("1.5Gi", 3 << 29), ("0.1Ki", 103)];
        for (text, bytes) in cases {
            assert_eq!(parse(text), Some(bytes), "{text}");
        }
        assert_eq!(parse("999999999999999999Pi"), Some(u64::MAX));
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", "Mi", "32MB", "32m", "-1", "1.2.3", "3é", "inf", "e9"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
