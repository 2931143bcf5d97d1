//! Finds the plain cases of a job that will save into its working folder, before it has trained for hours.

use std::sync::LazyLock;

use regex::Regex;

const FLAGS: &str = r"(?:^|\s)--(?:out|(?:out|output|save)[-_](?:dir|path|folder))[= ][\w.][^\s:]*(?:\s|$)";

/// A call of `save` whose last argument is a relative path, written out.
const CALLS: &str =
    r#"^[^#]*\bsave(?:_pretrained|_model|_file)?\((?:.*,)?\s*f?["'][\w.][^"':]*["']\s*\)\s*(?:#.*)?$"#;

#[allow(clippy::unwrap_used, reason = "the tests compile both")]
static PATTERNS: LazyLock<[Regex; 2]> =
    LazyLock::new(|| [FLAGS, CALLS].map(|text| Regex::new(text).unwrap()));

/// Such as `--output_dir out`.
pub fn flag(command: &str) -> Option<&str> {
    Some(PATTERNS[0].find(command)?.as_str().trim())
}

/// The first such line of a script, with its number.
pub fn call(script: &str) -> Option<(usize, &str)> {
    (1..).zip(script.lines().map(str::trim)).find(|(_, line)| PATTERNS[1].is_match(line))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_path_that_is_surely_relative_is_found() {
        assert_eq!(flag("python t.py --lr 1 --output_dir=./out --x"), Some("--output_dir=./out"));
        assert_eq!(flag("python t.py --out /data/a --out-dir s3://b --save 1 --out $(DIR) --out --x"), None);
        for line in [r#"shardkeep.save(model, "out")  # done"#, "torch.save(m.state_dict(), f'm{step}.pt')"] {
            assert_eq!(call(&format!("import a\r\n  {line}\r\n")), Some((2, line)));
        }
        let others = r#"
            save(model, "/data/out")
            save(model, "s3://bucket/out")
            save(model, f"{folder}/out")
            save(model, folder / "out")
            save(model, join(folder, "out"))
            torch.save({"model": model}, path)
            # save(model, "out")"#;
        assert_eq!(call(others), None);
    }
}
