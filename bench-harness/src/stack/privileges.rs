//! PostgreSQL and PgBouncer refuse to run as root, so a root process runs them as `nobody`.

use anyhow::{Context, Result};
use nix::unistd::{Uid, User};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

fn get_unprivileged_user() -> Result<Option<User>> {
    if !Uid::effective().is_root() {
        return Ok(None);
    }
    Ok(Some(User::from_name("nobody")?.context("running as root needs the user `nobody`")?))
}

pub fn drop_privileges(command: &mut Command, directory: &Path) -> Result<()> {
    if let Some(user) = get_unprivileged_user()? {
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    }
    command.current_dir(directory);
    Ok(())
}

pub fn chown_to_unprivileged_user(path: &Path) -> Result<()> {
    if let Some(user) = get_unprivileged_user()? {
        std::os::unix::fs::chown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw()))?;
    }
    Ok(())
}
