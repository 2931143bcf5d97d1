//! Checks a job against the CRD's schema as the API server does: the shape first, then the CEL rules.

use kube::CustomResourceExt;
use kube::core::cel::{ErrorKind, Validator};
use serde_json::{Map, Value, json};

use crate::error::MAX_PROBLEMS;
use crate::{Problem, TrainingJob};

/// Everything that is wrong with `job` as a local run, which needs no template.
pub(crate) fn problems(job: &Value) -> Vec<Problem> {
    let mut schema = json!(TrainingJob::crd())["spec"]["versions"][0]["schema"]["openAPIV3Schema"].take();
    let fields = &mut schema["properties"];
    fields["spec"]["required"] = json!([]);
    fields["apiVersion"] = json!({"type": "string", "enum": [TrainingJob::api_resource().api_version]});
    fields["kind"] = json!({"type": "string"});
    fields["metadata"] = json!({
        "type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": {"name": {"type": "string"}},
    });
    schema["required"] = json!(["apiVersion"]);

    let mut found = Vec::new();
    check_shape(&schema, job, "", &mut found);
    if found.is_empty() {
        for error in Validator::new().validate(&schema, job, None).err().into_iter().flatten() {
            // Only the product of absurd axis sizes can fail to evaluate, and `settings` refuses those.
            if error.kind != ErrorKind::EvaluationError {
                found.push(Problem { field: error.field_path, message: error.message });
            }
        }
    }
    found
}

fn check_shape(schema: &Value, value: &Value, path: &str, found: &mut Vec<Problem>) {
    if let Some(message) = wrong_type(schema, value).or_else(|| out_of_range(schema, value)) {
        found.push(Problem { field: path.to_owned(), message });
    } else if let Value::Object(fields) = value {
        check_fields(schema, fields, path, found);
    } else if let Value::Array(items) = value {
        for (index, item) in items.iter().enumerate() {
            check_shape(&schema["items"], item, &format!("{path}[{index}]"), found);
        }
    }
}

fn check_fields(schema: &Value, fields: &Map<String, Value>, path: &str, found: &mut Vec<Problem>) {
    let at = |name: &str| if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") };
    for (name, value) in fields {
        if found.len() > MAX_PROBLEMS {
            return;
        }
        match schema["properties"].get(name).or(schema.get("additionalProperties")) {
            Some(schema) => check_shape(schema, value, &at(name), found),
            None if schema["x-kubernetes-preserve-unknown-fields"] == true => {}
            None => found.push(Problem { field: at(name), message: unknown_field(schema, name) }),
        }
    }
    for name in schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
        if !fields.contains_key(name) {
            found.push(Problem { field: at(name), message: "Required value".to_owned() });
        }
    }
}

fn unknown_field(schema: &Value, name: &str) -> String {
    let known: Vec<_> = schema["properties"].as_object().into_iter().flat_map(Map::keys).cloned().collect();
    let likeness = |field: &String| strsim::jaro_winkler(&field.to_lowercase(), &name.to_lowercase());
    match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) if likeness(nearest) > 0.85 => format!("unknown field: did you mean {nearest}?"),
        _ => format!("unknown field: the fields here are {}", known.join(", ")),
    }
}

fn wrong_type(schema: &Value, value: &Value) -> Option<String> {
    let (fits, wanted) = match schema["type"].as_str() {
        Some("object") => (value.is_object(), "a mapping of fields"),
        Some("array") => (value.is_array(), "a list"),
        Some("string") => (value.is_string(), "a string (put it in quotes)"),
        Some("integer") => (value.is_i64(), "a whole number"),
        Some("boolean") => (value.is_boolean(), "true or false"),
        _ => (value.is_i64() || value.is_string(), "a whole number or a string"),
    };
    (!fits).then(|| format!("Invalid value: {value}: must be {wanted}"))
}

fn out_of_range(schema: &Value, value: &Value) -> Option<String> {
    if let Some(allowed) = schema["enum"].as_array().filter(|allowed| !allowed.contains(value)) {
        let allowed: Vec<_> = allowed.iter().map(Value::to_string).collect();
        return Some(format!("Unsupported value: {value}: supported values: {}", allowed.join(", ")));
    }
    let (amount, min, max, unit) = match value {
        Value::Number(number) => (number.as_f64()?, "minimum", "maximum", ""),
        Value::String(text) => (text.chars().count() as f64, "minLength", "maxLength", " characters"),
        Value::Array(items) => (items.len() as f64, "minItems", "maxItems", " items"),
        _ => return None,
    };
    let low = schema[min].as_f64().filter(|min| amount < *min).map(|min| format!("at least {min}"));
    let high = schema[max].as_f64().filter(|max| amount > *max).map(|max| format!("at most {max}"));
    low.or(high).map(|bound| format!("must be {bound}{unit}, not {amount}"))
}
