//! A library with all that is awkward in C goes through `regen`, `verify` and rustc.

use anyhow::Result;
use xshell::{Shell, cmd};

use super::super::history::{History, Release};
use super::super::{read, use_pinned_libclang, write};
use crate::api::Api;
use crate::bindings::Bindings;
use crate::headers::{Header, Role, Version};
use crate::libraries::LIBRARIES;
use crate::module::Module;
use crate::support::{not_run, root};
use crate::{fetch, verify};

/// It takes the row of cuDNN, whose other headers start with `cudnn_`.
const HEADER: &str = r#"
#include <stdbool.h>
#include <sys/types.h>
#include <cudnn_more/packed.h>

#define STATUSES X(CUDNN_STATUS_SUCCESS, 0) X(CUDNN_STATUS_NOT_INITIALIZED, 1) X(CUDNN_STATUS_NOT_SUPPORTED, 2)
#define X(name, value) name = value,
typedef enum { STATUSES } cudnnStatus_t;
#undef X
#define EXPORTED extern
#define POINTER void *
#define LIMIT ((1 << 4) + 1)
#define SQUARE(x) ((x) * (x))

typedef struct { cudnnStatus_t own; int other; } Outcome;
EXPORTED Outcome seek(off_t to, bool is_relative);
__attribute__((deprecated("use seek"))) ssize_t jump(void);
int print(const char *format, ...);
static inline int twice(int x) { return 2 * x; }
"#;

const NESTED_HEADER: &str = "
#include <stdint.h>
typedef struct __attribute__((packed, aligned(8))) { uint8_t kind; uint64_t bytes; uint16_t a; uint8_t b; uint32_t c; } Activity;
typedef struct __attribute__((packed)) { uint8_t kind; union { uint32_t word; float real; }; } Tight;
typedef struct { uint8_t low : 4; uint8_t high : 4; uint32_t count; uint16_t items[]; } Bits;
typedef struct { union { int first; float other; }; union { int second; struct { short low, high; }; }; } Two;
";

/// Uses the records. Their layout asserts hold the numbers that clang gave.
const PROGRAM: &str = "
    let mut activity = Activity::ZEROED;
    activity.bytes.0 = 7;
    activity.c = 1;
    assert_eq!((size_of::<Activity>(), align_of::<Activity>()), (16, 8));
    assert_eq!(unsafe { std::mem::transmute::<_, [u8; 16]>(activity) }[1], 7);

    let mut tight = Tight::ZEROED;
    unsafe { tight.word_mut().write_unaligned(9) };
    assert_eq!(unsafe { std::mem::transmute::<_, [u8; 5]>(tight) }, [0, 9, 0, 0, 0]);

    let mut two = Two::ZEROED;
    two.first = 3;
    unsafe { *two.high_mut() = 1 };
    assert_eq!(unsafe { std::mem::transmute::<_, [i32; 2]>(two) }, [3, 1 << 16]);
";

#[test]
fn nested_folders_packed_structs_x_macros_and_a_struct_as_the_status_are_bound() -> Result<()> {
    if !fetch::libclang_folder().exists() {
        not_run("libclang, from `cargo xtask fetch`");
        return Ok(());
    }
    use_pinned_libclang()?;
    let sh = Shell::new()?;
    let folder = sh.create_temp_dir()?;
    sh.change_dir(folder.path());
    sh.write_file("include/cudnn.h", HEADER)?;
    sh.write_file("include/cudnn_more/packed.h", NESTED_HEADER)?;
    let library = LIBRARIES.iter().find(|library| library.module == "cudnn").unwrap();
    let header = Header {
        library,
        version: Version::new(9, 0),
        include: folder.path().join("include"),
        siblings: Vec::new(),
        role: Role::Source,
    };

    let module = Module::whole(library);
    let api = read::read(&header, false)?;
    let releases = [Release::read(&header)?];
    let history = History::of(module, &releases);
    let files = write::files(module, &api, &Api::default(), &history)?;
    assert_eq!(verify::problems_with(&Bindings::parse(&files)?, &header)?, [""; 0]);

    let functions = &files["cudnn/functions.rs"];
    assert!(functions.contains("status_struct!(Outcome, own);"), "{functions}");
    assert!(
        functions.contains("#[deprecated = \"use `seek`\"]\n    fn jump() -> isize;"),
        "{functions}"
    );
    assert!(files["cudnn/constants.rs"].contains("pub const LIMIT: c_int = 17;"));
    let not_bound = history.not_bound(&api);
    let names = not_bound.lines().filter_map(|line| line.strip_prefix('`')?.split('`').next());
    assert_eq!(
        Vec::from_iter(names),
        ["Bits.high", "Bits.low", "print", "twice", "SQUARE", "EXPORTED", "POINTER", "STATUSES"]
    );

    let source = root().join("cuda-sys/src");
    let parts = [
        "#![allow(warnings)]\nuse core::ffi::*;\ntype cudnnStatus_t = u32;",
        &format!("#[macro_use] #[path = {:?}] mod macros;", source.join("macros.rs")),
        &format!("#[path = {:?}] mod unaligned; use unaligned::*;", source.join("unaligned.rs")),
        &format!("mod records {{ {} }} use records::*;", files["cudnn/records.rs"]),
        &format!("mod layouts {{ {} }}", files["cudnn/layouts.rs"]),
        &format!("fn main() {{ {PROGRAM} }}"),
    ];
    sh.write_file("main.rs", parts.join("\n"))?;
    cmd!(sh, "rustc --edition 2024 main.rs").run()?;
    let program = folder.path().join("main");
    Ok(cmd!(sh, "{program}").run()?)
}
