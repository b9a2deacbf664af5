//! Asks a C compiler what a header declares, and what expressions over it come to.

use std::fmt::Write as _;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::headers::{freestanding_flags, stand_ins};
use crate::inventory::Inventory;
use crate::source::Source;

const CROSS_TARGETS: [&str; 3] =
    ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", "x86_64-pc-windows-msvc"];

/// Marks the start of the answers in an object file.
const MARKER: i64 = i64::from_le_bytes(*b"answers:");

/// A C compiler and the target that it compiles for.
pub struct Compiler {
    pub target: String,
    tool: cc::Tool,
    flags: Vec<String>,
}

impl Compiler {
    /// The machine's own compiler, as a build script would choose it.
    pub fn host() -> Result<Self> {
        let sh = Shell::new()?;
        let target = cmd!(sh, "rustc --print host-tuple").read()?;
        // Few machines have OpenGL's and EGL's headers. The system's come first, if it has them.
        let flags = vec!["-idirafter".to_owned(), stand_ins().display().to_string()];
        let compiler = Self { tool: tool(&target, None)?, target, flags };
        ensure!(
            compiler.runs() && !compiler.tool.is_like_msvc(),
            "the C compiler `{}` does not run, or is not like gcc or clang; install one, or name it in CC",
            compiler.name()
        );
        Ok(compiler)
    }

    /// The machine's preprocessor, made to give on any machine what it would on x86-64 Linux.
    pub fn preprocessor() -> Result<&'static Self> {
        const FLAGS: [&str; 7] = [
            "-undef",
            "-nostdinc",
            "-D__GNUC__=12",
            "-D__linux__",
            "-D__x86_64__",
            "-D__LP64__",
            "-D__INT_MAX__=2147483647",
        ];
        static PREPROCESSOR: OnceLock<Compiler> = OnceLock::new();
        if let Some(preprocessor) = PREPROCESSOR.get() {
            return Ok(preprocessor);
        }
        let mut flags = Vec::from(FLAGS.map(String::from));
        flags.push(format!("-I{}", stand_ins().display()));
        let preprocessor = Self { flags, ..Self::host()? };
        Ok(PREPROCESSOR.get_or_init(|| preprocessor))
    }

    /// clang, for each supported target other than this one's. Empty if there is no clang.
    pub fn others(&self) -> Result<Vec<Self>> {
        let clang = tool(&self.target, Some("clang"))?;
        let others = CROSS_TARGETS.iter().filter(|target| **target != self.target);
        let others = others.map(|&target| Self {
            target: target.to_owned(),
            tool: clang.clone(),
            flags: freestanding_flags(target).into(),
        });
        Ok(others.filter(Self::runs).collect())
    }

    pub fn name(&self) -> String {
        self.tool.path().display().to_string()
    }

    pub fn is_for_windows(&self) -> bool {
        self.target.contains("windows")
    }

    fn runs(&self) -> bool {
        self.tool.to_command().arg("--version").output().is_ok_and(|output| output.status.success())
    }

    fn run(
        &self,
        source: &Source,
        add: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Result<Vec<u8>> {
        // `Tool::to_command` sets the whole environment. That makes each start a `fork`, which is slow
        // in a process as large as this one becomes.
        let mut command = Command::new(self.tool.path());
        command.args(self.tool.args());
        let output = add(command.args(&self.flags).args(&source.flags).arg("-w")).output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        let complaint: Vec<_> = complaint.lines().take(30).collect();
        ensure!(output.status.success(), "{} failed:\n{}", self.name(), complaint.join("\n"));
        Ok(output.stdout)
    }

    pub fn inventory(&self, source: &Source) -> Result<Inventory> {
        let input = source.write("")?;
        let text = self.run(source, |command| command.args(["-E", "-dD"]).arg(input))?;
        Inventory::read(&String::from_utf8_lossy(&text), &source.own.to_string_lossy())
    }

    /// Whether a macro stands for a number.
    pub fn is_constant(&self, source: &Source, name: &str) -> Result<bool> {
        let input = source.write(&format!("const double answer = ({name});\n"))?;
        Ok(self.run(source, |command| command.arg("-fsyntax-only").arg(input)).is_ok())
    }

    /// The value of each constant expression. They are read from the object file, so nothing has
    /// to be linked or run, and any target will do.
    pub fn evaluate<'a>(
        &self,
        source: &Source,
        expressions: impl ExactSizeIterator<Item = &'a str>,
    ) -> Result<Vec<i64>> {
        let count = expressions.len();
        let mut more =
            "#define QUOTED(name) #name\n#define EXPANDED(name) QUOTED(name)\n".to_owned();
        writeln!(more, "const long long answers[] = {{\n{MARKER},")?;
        for expression in expressions {
            writeln!(more, "(long long)({expression}),")?;
        }
        more.push_str("};\n");

        let input = source.write(&more)?;
        let output = input.with_extension("o");
        self.run(source, |command| {
            command.args(["-fno-lto", "-c"]).arg(&input).arg("-o").arg(&output)
        })?;
        let object = std::fs::read(&output)?;
        let start = object.windows(8).position(|bytes| bytes == MARKER.to_le_bytes());
        let answers = start.and_then(|start| object.get(start + 8..start + 8 + count * 8));
        let (answers, _) = answers.context("the object file holds no answers")?.as_chunks();
        Ok(answers.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect())
    }
}

fn tool(host: &str, program: Option<&str>) -> Result<cc::Tool> {
    let mut build = cc::Build::new();
    build.host(host).target(host).opt_level(0).debug(false).no_default_flags(true);
    build.cargo_metadata(false).cargo_warnings(false);
    if let Some(program) = program {
        build.compiler(Path::new(program));
    }
    Ok(build.try_get_compiler()?)
}
