//! Runs one case in a child process, and judges how that ended.

use std::io::{self, Read, Seek};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use crate::Case;

/// The argument that makes a suite run one case in its own process.
pub(crate) const FLAG: &str = "--in-process";

const SANITIZER_ARGUMENTS: [&str; 5] = [
    "--tool=memcheck",
    "--leak-check=full",
    "--report-api-errors=no",
    "--require-cuda-init=no",
    "--error-exitcode=99",
];

/// Tells a case [`Tool::slowdown`].
const SLOWDOWN: &str = "CUDA_TESTS_SLOWDOWN";
const CHECK: &str = "CUDA_RT_CHECK";
pub(crate) const RETAINED_LIMIT: &str = "CUDA_RT_RETAINED_LIMIT";

/// What looks for bugs in a case, beside the case itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tool {
    None,
    Sanitizer,
    CheckedMode,
}

impl Tool {
    /// How many times as long a case may take with this tool.
    pub(crate) fn slowdown(self) -> u32 {
        if self == Self::None { 1 } else { 4 }
    }
}

/// Stretches a timeout within a case by as much as the suite has stretched the case's time limit.
pub fn stretched(timeout: Duration) -> Duration {
    let slowdown = std::env::var(SLOWDOWN).map_or(Ok(1), |text| text.parse());
    timeout * slowdown.expect("the suite sets it to a number")
}

/// Returns what a passing case printed, or why it failed followed by what it printed.
pub(crate) fn run(case: &Case, limit: Duration, tool: Tool) -> Result<String, String> {
    let sanitize = tool == Tool::Sanitizer;
    let (status, output) =
        execute(case, limit, tool).map_err(|error| format!("could not run: {error}"))?;
    match status {
        None => Err(format!("still running after {limit:?}\n{output}")),
        Some(status) if !status.success() => Err(format!("{status}\n{output}")),
        // The checked mode prints what it finds after the launch has returned.
        Some(_) if !case.sets(CHECK) && output.lines().any(is_finding) => {
            Err(format!("a false alarm\n{output}"))
        }
        Some(_) if case.silent && !sanitize && !output.is_empty() => {
            Err(format!("should have printed nothing\n{output}"))
        }
        Some(_) => Ok(output),
    }
}

fn is_finding(line: &str) -> bool {
    line.starts_with(CHECK) && line.contains("was allocated at")
}

fn execute(case: &Case, limit: Duration, tool: Tool) -> io::Result<(Option<ExitStatus>, String)> {
    let sanitize = tool == Tool::Sanitizer;
    let suite = std::env::current_exe()?;
    let mut command = if sanitize { sanitizer(suite) } else { Command::new(suite) };
    command.args([FLAG, &case.name]);
    command.env(SLOWDOWN, tool.slowdown().to_string());
    if sanitize || case.sets("CUDA_TESTS_STAND_IN") {
        command.env(RETAINED_LIMIT, "0");
    }
    if tool == Tool::CheckedMode {
        command.env(CHECK, "1");
    }
    for (name, value) in &case.env {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }

    // A file, unlike a pipe, never fills up and cannot be held open by a grandchild.
    let mut log = tempfile::tempfile()?;
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
    let status = wait(command.spawn()?, limit)?;

    let mut output = Vec::new();
    log.rewind()?;
    log.read_to_end(&mut output)?;
    Ok((status, String::from_utf8_lossy(&output).into_owned()))
}

fn sanitizer(suite: std::path::PathBuf) -> Command {
    let mut command = Command::new("compute-sanitizer");
    command.args(SANITIZER_ARGUMENTS).arg(suite);
    // The case is now a grandchild, which only its process group can reach.
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    command
}

fn wait(mut child: Child, limit: Duration) -> io::Result<Option<ExitStatus>> {
    let start = Instant::now();
    while start.elapsed() < limit {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        std::thread::sleep(Duration::from_millis(3));
    }
    // SAFETY: takes no pointer. The child is not yet reaped, so a group with its id is its own.
    #[cfg(unix)]
    unsafe {
        libc::killpg(child.id() as libc::pid_t, libc::SIGKILL);
    }
    child.kill()?;
    child.wait()?;
    Ok(None)
}

const ROLE: &str = "CUDA_TESTS_ROLE";

/// A command that runs the current case in another process, where [`role`] gives `role`.
pub fn again(role: &str) -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).env(ROLE, role);
    Ok(command)
}

/// What this process is for, if [`again`] started it.
pub fn role() -> Option<String> {
    std::env::var(ROLE).ok()
}
