//! The init container's work. It is a subcommand because the image has no `cp`.

use std::path::Path;
use std::{fs, io};

use crate::names::RUNTIME_DIR;

/// Copies the image's launcher and Python package into `dir`.
pub fn inject(dir: &Path) -> Result<(), String> {
    copy(Path::new(RUNTIME_DIR), dir)
        .map_err(|error| format!("cannot copy {RUNTIME_DIR} to {}: {error}", dir.display()))
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    if !from.is_dir() {
        return fs::copy(from, to).map(drop);
    }
    fs::create_dir_all(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let name = entry?.file_name();
        copy(&from.join(&name), &to.join(&name))
    })
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    #[test]
    fn a_copy_keeps_folders_and_modes_and_may_be_repeated() {
        let (from, to) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        fs::create_dir(from.path().join("bin")).unwrap();
        fs::write(from.path().join("bin/tool"), "x").unwrap();
        fs::set_permissions(from.path().join("bin/tool"), PermissionsExt::from_mode(0o755)).unwrap();
        for _ in 0..2 {
            super::copy(from.path(), to.path()).unwrap();
        }
        assert_eq!(fs::metadata(to.path().join("bin/tool")).unwrap().permissions().mode() & 0o777, 0o755);
    }
}
