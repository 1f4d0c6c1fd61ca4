//! Runs the Django, SQLAlchemy and Alembic scripts in `tests/fixtures/orm`.

use std::process::Command;

use anyhow::Result;

use crate::examples::{get_django_python_path, prepare_python_fixture};

/// Installs the scripts' dependencies on first use, and returns a command that runs `script`.
pub async fn build_script_command(script: &str, database_url: &str) -> Result<Command> {
    let directory = prepare_python_fixture("orm")?;
    let mut command = Command::new(directory.join(".venv/bin/python"));
    command.arg(directory.join(script)).env("DATABASE_URL", database_url);
    command.env("PYTHONPATH", get_django_python_path(database_url).await?);
    Ok(command)
}
