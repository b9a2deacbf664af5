//! The C file through which bindgen and the C compiler read a library's headers.

use std::fmt::Write;
use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use xshell::{Shell, TempDir};

use crate::headers::Header;
use crate::support::files_under;

/// `cuda_fp16.h` and `cuda_bf16.h` declare these types only for C++. Every function takes them by
/// pointer, so incomplete types will do, and those headers are kept out by their guards, with
/// `cuda_fp8.h`, which needs them.
const HALF_TYPES: &str = "#define __CUDA_FP16_H__\n#define __CUDA_BF16_H__\n#define __CUDA_FP8_H__\n\
    typedef struct __half __half;\ntypedef struct __nv_bfloat16 __nv_bfloat16;\n";

pub struct Source {
    /// The file's text.
    pub text: String,
    /// The compiler flags that it needs on any target.
    pub flags: Vec<String>,
    /// The folder of the headers whose declarations are the library's own.
    pub own: PathBuf,
    scratch: TempDir,
}

impl Source {
    pub fn new(header: &Header) -> Result<Self> {
        let (library, sh) = (header.library, Shell::new()?);
        let scratch = sh.create_temp_dir()?;
        let (mut text, mut own) = (String::new(), header.include.clone());
        if library.is_separate() {
            text.push_str(HALF_TYPES);
            // A toolkit keeps all libraries' headers in one folder.
            own = sh.create_dir(scratch.path().join("own"))?;
            for file in own_files(header)? {
                let text = String::from_utf8_lossy(&fs::read(&file)?).into_owned();
                let copy = own.join(file.strip_prefix(&header.include)?);
                sh.write_file(copy, with_half_functions(&text))?;
            }
        }
        ensure!(header.path().is_file(), "{} does not exist", header.path().display());
        writeln!(text, "#include <{}>", library.headers[0])?;
        for name in library.headers[1..].iter().filter(|name| own.join(name).is_file()) {
            writeln!(text, "#include <{name}>")?;
        }

        // C99 would silently drop the alignment of CUtensorMap.
        let mut flags = vec!["-std=gnu11".to_owned()];
        let folders = [&own, &header.include].into_iter().chain(&header.siblings);
        flags.extend(folders.map(|folder| format!("-I{}", folder.display())));
        flags.extend(library.flags.iter().map(|&flag| flag.to_owned()));
        Ok(Self { text, flags, own, scratch })
    }

    /// Each way to read a header. A flag that hides its inline functions is tried both on and off.
    pub fn every_form(header: &Header) -> Result<Vec<Self>> {
        let mut forms = vec![Self::new(header)?];
        if let Some(hiding) = header.library.flags.iter().find(|flag| flag.ends_with("_NO_INLINE"))
        {
            let mut with_inlines = Self::new(header)?;
            with_inlines.flags.retain(|flag| flag != hiding);
            forms.push(with_inlines);
        }
        Ok(forms)
    }

    /// Writes the file, followed by `more`, and gives its path.
    pub fn write(&self, more: &str) -> Result<PathBuf> {
        let path = self.scratch.path().join("source.c");
        fs::write(&path, format!("{}{more}", self.text))?;
        Ok(path)
    }
}

/// The files among a header's neighbours that the library's row names.
pub fn own_files(header: &Header) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for start in header.library.headers.iter().chain(header.library.parts) {
        let (folder, start) = start.rsplit_once('/').unwrap_or(("", start));
        let Ok(entries) = fs::read_dir(header.include.join(folder)) else { continue };
        for entry in entries {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with(start) {
                files.extend(files_under(&entry.path())?);
            }
        }
    }
    files.sort();
    files.dedup();
    Ok(files)
}

/// Lets C see the functions of half-precision data, such as `cublasHgemm`. They have C linkage, but
/// are declared only for C++, because of [`HALF_TYPES`].
fn with_half_functions(header: &str) -> String {
    const CONDITION: &str = "#if defined(__cplusplus)";
    let mut blocks = header.split(CONDITION);
    let mut text = blocks.next().unwrap_or_default().to_owned();
    for block in blocks {
        let inside = block.split("\n#").next().unwrap_or_default();
        let only_declares = inside.contains("__half") && !inside.contains(['{', '}']);
        text.push_str(if only_declares { "#if 1" } else { CONDITION });
        text.push_str(block);
    }
    text
}
