//! Finds programs on the machine, or fetches them into a cache directory.

use crate::process::run_command;
use anyhow::{Context, Result, ensure};
use nix::unistd::Uid;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn get_cache_directory() -> Result<PathBuf> {
    // Root's home is not readable by the user that runs its servers.
    if Uid::effective().is_root() {
        return Ok("/var/cache/outbox-bench".into());
    }
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(base.context("set HOME or XDG_CACHE_HOME, so that downloads can be kept")?.join("outbox-bench"))
}

/// Runs `fetch` on a cache directory once, also among concurrent processes.
fn fetch_cached(name: &str, fetch: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache = get_cache_directory()?;
    fs::create_dir_all(&cache).with_context(|| format!("creating {}", cache.display()))?;
    let lock = fs::File::create(cache.join(format!("{name}.lock")))?;
    lock.lock()?;
    let directory = cache.join(name);
    if !directory.join(".complete").exists() {
        eprintln!("Fetching {name} into {}", directory.display());
        let _ = fs::remove_dir_all(&directory);
        fetch(&directory).with_context(|| format!("fetching {name}"))?;
        fs::write(directory.join(".complete"), "")?;
    }
    Ok(directory)
}

pub fn list_directory(directory: impl AsRef<Path>) -> Vec<PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// A conda-forge environment, or `None` on a machine without micromamba.
pub fn install_conda_packages(name: &str, packages: &[&str]) -> Result<Option<PathBuf>> {
    let Ok(micromamba) = which::which("micromamba") else {
        return Ok(None);
    };
    let create = ["create", "-qy", "--override-channels", "-c", "conda-forge", "-p"];
    fetch_cached(name, |prefix| run_command(Command::new(micromamba).args(create).arg(prefix).args(packages)).map(drop))
        .map(Some)
}

/// Unpacks Debian packages under the cache directory, so no service starts and root is not needed.
/// From the machine's own sources, missing dependencies are included; from `source`, only `packages`.
pub fn unpack_debian_packages(name: &str, source: Option<&str>, packages: &[&str]) -> Result<PathBuf> {
    ensure!(which::which("apt-get").is_ok(), "{name} is missing, and there is no apt-get to fetch it with");
    fetch_cached(&format!("{name}-debian"), |root| {
        let state = root.join("apt");
        let archives = state.join("archives");
        fs::create_dir_all(state.join("lists/partial"))?;
        fs::create_dir_all(archives.join("partial"))?;
        let state_path = state.display();
        let mut options = vec![
            format!("-oDir::State::Lists={state_path}/lists"),
            format!("-oDir::Cache={state_path}"),
            "-oDebug::NoLocking=1".into(),
        ];
        let mut download = vec!["install", "-y", "--download-only", "--no-install-recommends"];
        if let Some(source) = source {
            fs::write(state.join("sources.list"), source)?;
            options.extend([
                format!("-oDir::Etc::SourceList={state_path}/sources.list"),
                "-oDir::Etc::SourceParts=-".into(),
            ]);
            download = vec!["download"];
        }
        // One unreachable source fails the update, though the download may not need it.
        let updated = run_command(Command::new("apt-get").args(&options).arg("update"));
        run_command(Command::new("apt-get").args(&options).args(download).args(packages).current_dir(&archives))
            .map_err(|error| updated.err().unwrap_or(error))?;
        for package in list_directory(&archives).iter().filter(|path| path.is_file()) {
            if package.extension().is_some_and(|extension| extension == "deb") {
                run_command(Command::new("dpkg-deb").arg("-x").arg(package).arg(root))?;
            }
        }
        Ok(fs::remove_dir_all(state)?)
    })
}

/// Where the shared libraries of unpacked Debian packages are.
pub fn get_library_directory(root: &Path) -> PathBuf {
    root.join(format!("usr/lib/{}-linux-gnu", env::consts::ARCH))
}

fn find_java_tool(program: &str) -> Result<Command> {
    if let Ok(path) = which::which(program) {
        return Ok(Command::new(path));
    }
    if let Some(prefix) = install_conda_packages("java-25", &["openjdk=25", "maven"])? {
        let mut command = Command::new(prefix.join("bin").join(program));
        command.env("JAVA_HOME", prefix.join("lib/jvm"));
        return Ok(command);
    }
    ensure!(
        Uid::effective().is_root() && which::which("apt-get").is_ok(),
        "Kafka needs `{program}`: install Java 25 or later and Maven, or put micromamba on the PATH"
    );
    run_command(Command::new("sh").args(["-c", "apt-get update; apt-get install -y --no-install-recommends maven"]))?;
    Ok(Command::new(program))
}

/// A `java` command with the dependencies of `pom` on its class path.
pub fn build_java_command(name: &str, pom: &str) -> Result<Command> {
    let mut hasher = DefaultHasher::new();
    pom.hash(&mut hasher);
    let directory = fetch_cached(&format!("{name}-{:08x}", hasher.finish() as u32), |directory| {
        fs::create_dir_all(directory)?;
        fs::write(directory.join("pom.xml"), pom)?;
        let goal = ["-q", "-B", "dependency:copy-dependencies", "-DincludeScope=runtime", "-DoutputDirectory=lib"];
        run_command(find_java_tool("mvn")?.args(goal).current_dir(directory)).map(drop)
    })?;
    let mut java = find_java_tool("java")?;
    java.args(["-XX:-UsePerfData", "-cp"]).arg(directory.join("lib/*"));
    Ok(java)
}
