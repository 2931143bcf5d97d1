//! What looks like credentials, by a file's name or by what it holds.

use std::path::Path;
use std::sync::LazyLock;

use regex::bytes::Regex;

const NAMES: &str = r"(?xi) ^(
    \.env(rc)? (\..*)? | .*\.(env|pem|key|p12|pfx|jks|keytab|tfvars|tfstate|kubeconfig)
    | id_(rsa|dsa|ecdsa|ed25519) | \.(netrc|git-credentials|pypirc|npmrc|pgpass|boto|s3cfg)
    | \.(aws|azure|docker|gnupg|kube|ssh) | kubeconfig(\.ya?ml)?
    | \.?(.*[-_])?(credentials?|secrets?|service[-_]?account)\.(json|ya?ml|toml|txt|ini|csv)
    | \.?(credentials|secrets|token|hf_token|wandb[-_]key|(.*[-_])?api[-_]?key)(\.txt)?
    | \.?(.*[-_])?(key|token|password)\.txt | kaggle\.json
)$";

const CONTENTS: &str = r#"(?x-u)
    -----BEGIN[A-Z\x20]*PRIVATE\x20KEY-----(\s|\\n)+[\w+/]
    | \b( hf_[A-Za-z]{34} | (AKIA|ASIA)[A-Z2-7]{16} | gh[pousr]_[A-Za-z0-9]{36} | github_pat_\w{60,} | glpat-[\w-]{20,}
        | sk-(proj-|ant-)[\w-]{40,} | sk-[A-Za-z0-9]{48} | AIza[\w-]{35} | xox[bpa]-\d[\w-]{20,} )\b
    | (?i: aws_secret_access_key | wandb_api_key | client-key-data | AccountKey ) ["'\]\x20]* [:=] ["'\x20]* [A-Za-z0-9+/]{40}
    | wandb\.login\(\s*key\s*=\s*["']\w{40}
    | \w:// [\w.%+-]* : [\w!^~.+=-] [\w!$%^*~.+=\x26-]* @\w
"#;

#[allow(clippy::unwrap_used, reason = "the tests compile both")]
static PATTERNS: LazyLock<[Regex; 2]> =
    LazyLock::new(|| [NAMES, CONTENTS].map(|text| Regex::new(text).unwrap()));

/// Whether a file or folder of this name is there to hold them.
pub fn is_named_for_them(path: &Path) -> bool {
    path.file_name().is_some_and(|name| PATTERNS[0].is_match(name.as_encoded_bytes()))
}

/// The number of the first line that has a key, a token or a URL with a password.
pub fn line_with_them(contents: &[u8]) -> Option<usize> {
    let at = PATTERNS[1].find(contents)?.start();
    Some(contents[..at].iter().filter(|&&byte| byte == b'\n').count() + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_found_and_a_tokenizer_is_none() {
        for name in
            [".env", "a/.env.local", "tls.key", ".aws", "gcp-credentials.json", "secrets.yaml", "token"]
        {
            assert!(is_named_for_them(name.as_ref()), "{name}");
        }
        for name in
            ["tokenizer.json", "env.py", "secrets.py", "environment.yml", "keys.py", "tokens.txt", "env"]
        {
            assert!(!is_named_for_them(name.as_ref()), "{name}");
        }
        let (letters, pem) = ("a".repeat(34), ["-----BEGIN RSA", "PRIVATE KEY-----\nMII"].join(" "));
        for text in
            [format!("login('hf_{letters}')"), format!("environ['WANDB_API_KEY'] = '{letters}123456'"), pem]
        {
            assert_eq!(line_with_them(&[b"\xff\n", text.as_bytes()].concat()), Some(2), "{text}");
        }
        assert_eq!(line_with_them(b"hf_hub_download(token=environ['HF_TOKEN'])\nWANDB_API_KEY = key"), None);
    }
}
