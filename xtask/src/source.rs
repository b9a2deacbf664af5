//! The C file through which bindgen and the C compiler read a library's headers.

use std::fmt::Write;
use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, TempDir};

use crate::headers::Header;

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
            for file in sh.read_dir(&header.include)? {
                let name = file.file_name().unwrap_or_default().to_string_lossy();
                if library.headers.iter().chain(library.parts).any(|it| name.starts_with(it)) {
                    let text = String::from_utf8_lossy(&fs::read(&file)?).into_owned();
                    fs::write(own.join(&*name), with_half_functions(&text))?;
                }
            }
        }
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

    /// Writes the file, followed by `more`, and gives its path.
    pub fn write(&self, more: &str) -> Result<PathBuf> {
        let path = self.scratch.path().join("source.c");
        fs::write(&path, format!("{}{more}", self.text))?;
        Ok(path)
    }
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
