//! Running nvcc, without showing it any of the user's text.
//!
//! nvcc splits its arguments at commas, and pastes them unescaped into shell commands. So it runs in
//! a scratch folder and sees only names that are made up here. The source is reached through an
//! `#include`. Header folders and macros go in a response file, which only the host compiler reads.
//!
//! Limit: nvcc also pastes its own path and the host compiler's, so those are refused if a shell
//! would change them.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{self, Path, PathBuf};
use std::process::{self, Command};
use std::{env, fs};

use super::{Nvcc, NvccError, Result, Target, cannot, headers, out_dir, text};
use crate::Toolkit;

const RESPONSE_FILE: &str = "host.rsp";

/// nvcc, ready to run in a scratch folder that lasts as long as this value.
pub(super) struct Session {
    pub(super) toolkit: Toolkit,
    pub(super) folder: PathBuf,
    nvcc: PathBuf,
    host: cc::Tool,
    options: Vec<String>,
}

/// How a run of nvcc ended.
pub(super) struct Run {
    pub(super) has_succeeded: bool,
    pub(super) log: String,
}

impl Session {
    pub(super) fn new(settings: &Nvcc) -> Result<Self> {
        let toolkit =
            Toolkit::find().map_err(|why| NvccError(format!("no nvcc was found: {why}")))?;
        let nvcc = toolkit.nvcc.clone().ok_or_else(|| lacks_nvcc(&toolkit))?;
        let host = cc::Build::new().cpp(true).extra_warnings(false).try_get_compiler();
        let host = host.map_err(|why| NvccError(format!("nvcc needs a C++ compiler: {why}")))?;
        for program in [&nvcc, host.path()] {
            if !text::survives_double_quotes(program) {
                return Err(NvccError(format!(
                    "nvcc would pass the path {} to a shell; install that program in a folder \
                     with no $, `, \" or \\ in its name",
                    program.display()
                )));
            }
        }
        headers::watch(&nvcc);
        println!("cargo::rerun-if-env-changed=NVCC_PREPEND_FLAGS");
        println!("cargo::rerun-if-env-changed=NVCC_APPEND_FLAGS");

        let response = response_file(settings, &host)?;
        let options = settings.options.clone();
        let session = Self { toolkit, folder: scratch_folder()?, nvcc, host, options };
        session.write(RESPONSE_FILE, &response)?;
        Ok(session)
    }

    /// Compiles `source` in nvcc's `mode` to `<unit>.<extension>` in the scratch folder, and tells
    /// Cargo which files were read. The intermediate files stay, and their names start with `<unit>.`.
    pub(super) fn compile(
        &self,
        unit: &str,
        source: &Path,
        targets: &[Target],
        mode: &str,
        extension: &str,
    ) -> Result<PathBuf> {
        let output = format!("{unit}.{extension}");
        let mut arguments = vec![mode.to_owned(), "--keep".into(), "-o".into(), output.clone()];
        for Target { code, ptx } in targets {
            arguments.push(format!("-gencode=arch={ptx},code={code}"));
        }
        let Run { has_succeeded, log } = self.run(unit, &include_line(source)?, &arguments)?;
        if !has_succeeded {
            return Err(NvccError(format!("nvcc cannot compile {}:\n{log}", source.display())));
        }
        for line in log.lines().filter(|line| !line.trim().is_empty()) {
            println!("cargo::warning={line}");
        }
        headers::watch_included(&self.folder, unit)?;
        Ok(self.folder.join(output))
    }

    /// Runs nvcc on a file `<unit>.cu` that holds `code`.
    pub(super) fn run(&self, unit: &str, code: &str, arguments: &[String]) -> Result<Run> {
        let file = format!("{unit}.cu");
        self.write(&file, code)?;
        let mut command = Command::new(&self.nvcc);
        // MSVC finds its own headers through these.
        for (name, value) in self.host.to_command().get_envs() {
            if let Some(value) = value {
                command.env(name, value);
            }
        }
        command.current_dir(&self.folder).env("TMPDIR", &self.folder);
        command.arg("-ccbin").arg(self.host_compiler());
        command.arg(format!("-Xcompiler=@{RESPONSE_FILE}"));
        command.args(&self.options).args(arguments).arg(file);
        let output = command.output().map_err(cannot("run", &self.nvcc))?;
        let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        Ok(Run { has_succeeded: output.status.success(), log })
    }

    /// The host compiler, as it is named from the scratch folder.
    fn host_compiler(&self) -> PathBuf {
        let path = self.host.path();
        let is_sought_on_path = path.components().count() == 1;
        match path::absolute(path) {
            Ok(absolute) if !is_sought_on_path => absolute,
            _ => path.to_owned(),
        }
    }

    fn write(&self, file: &str, contents: &str) -> Result<()> {
        let path = self.folder.join(file);
        fs::write(&path, contents).map_err(cannot("write", &path))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

fn lacks_nvcc(toolkit: &Toolkit) -> NvccError {
    NvccError(format!(
        "no nvcc was found: the toolkit at {} has none. Set CUDA_HOME to a whole toolkit, or to \
         the folder nvidia/cu13 that this makes: \
         pip install nvidia-cuda-nvcc nvidia-cuda-runtime nvidia-cuda-cccl",
        toolkit.root.display()
    ))
}

/// The host compiler's arguments, one a line.
fn response_file(settings: &Nvcc, host: &cc::Tool) -> Result<String> {
    let mut arguments = host.args().to_vec();
    for folder in &settings.includes {
        let folder = absolute(folder)?;
        if !Path::new(&folder).is_dir() {
            return Err(NvccError(format!("there is no folder of headers at {folder}")));
        }
        arguments.push(format!("-I{folder}").into());
    }
    arguments.extend(settings.definitions.iter().map(|text| OsString::from(format!("-D{text}"))));

    let is_msvc = host.is_like_msvc();
    // MSVC reads UTF-8 only after a byte-order mark.
    let mut contents = String::from(if is_msvc { "\u{feff}" } else { "" });
    let quoted = if is_msvc { text::quoted_for_msvc } else { text::quoted_for_gcc };
    for argument in arguments {
        contents += &quoted(&argument.to_string_lossy());
        contents.push('\n');
    }
    Ok(contents)
}

/// The line that includes `source`. A header's name has no escapes, but has two kinds of quotes.
pub(super) fn include_line(source: &Path) -> Result<String> {
    let path = absolute(source)?;
    if !source.is_file() {
        Err(NvccError(format!("there is no source file at {path}")))
    } else if !path.contains('"') {
        Ok(format!("#include \"{path}\"\n"))
    } else if !path.contains('>') {
        Ok(format!("#include <{path}>\n"))
    } else {
        Err(NvccError(format!("C++ cannot include {path}, which has both \" and >; rename it")))
    }
}

/// The absolute form of `path`, if Cargo can be told to watch it.
pub(super) fn absolute(path: &Path) -> Result<String> {
    let absolute = path::absolute(path).map_err(cannot("find", path))?;
    match absolute.to_str() {
        Some(text) if !text.contains(['\n', '\r']) => Ok(text.to_owned()),
        _ => Err(NvccError(format!("the path {absolute:?} must be one line of UTF-8; rename it"))),
    }
}

/// A new folder. nvcc pastes the real path of its working folder too, so where that of `OUT_DIR` will
/// not do, the folder is among the temporary files.
fn scratch_folder() -> Result<PathBuf> {
    let is_usable = |folder: &PathBuf| {
        let real = if cfg!(windows) { Ok(folder.clone()) } else { folder.canonicalize() };
        real.is_ok_and(|real| text::survives_nvcc(&real) && text::survives_nvcc(folder))
    };
    let out_dir = out_dir()?;
    let (parent, stem) = if is_usable(&out_dir) {
        // The same path in each build, since nvcc derives some symbols from it.
        (out_dir, "nvcc".to_owned())
    } else if is_usable(&env::temp_dir()) {
        (env::temp_dir(), format!("cuda-sys-nvcc-{}", process::id()))
    } else {
        let why = "nvcc can work in neither OUT_DIR nor TMPDIR; \
                   set TMPDIR to a folder with no quotes, commas, $ or \\ in its path";
        return Err(NvccError(why.into()));
    };
    // Other threads of the build script may be compiling too.
    let mut number = 0;
    loop {
        let folder = parent.join(format!("{stem}-{number}"));
        match fs::create_dir(&folder) {
            Ok(()) => return Ok(folder),
            Err(why) if why.kind() == ErrorKind::AlreadyExists => number += 1,
            Err(why) => return Err(cannot("create", &folder)(why)),
        }
    }
}
