//! The cache of compiled programs.

use std::error::Error;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, io, thread};

use cuda_rt::nvrtc::{Compiled, Program};
use cuda_sys::signatures;
use cuda_tests::{Case, Outcome, again, cases, role, with_each_nvrtc};
use tempfile::TempDir;

use super::{STORE, put, search, stored};

pub fn cases() -> Vec<Case> {
    with_each_nvrtc(cases![
        a_hit_is_the_same_as_a_compilation,
        each_part_of_a_program_is_in_the_key,
        a_header_counts_by_its_contents,
        a_header_that_appears_or_moves_is_noticed,
        a_header_that_changes_meanwhile_leaves_no_stale_entry,
        what_cannot_be_known_is_not_cached,
        a_damaged_or_foreign_entry_costs_a_compilation,
        a_folder_that_cannot_be_written_costs_a_compilation,
        the_entries_used_longest_ago_make_room,
        the_folder_is_the_users_own,
        processes_may_race,
        kernels_that_cannot_be_named_leave_the_rest_one_parse,
    ])
}

/// A new folder, which is now the current directory, and whose `cache` is the cache.
pub fn scratch() -> io::Result<TempDir> {
    let folder = tempfile::tempdir()?;
    env::set_current_dir(&folder)?;
    // SAFETY: a case has a process of its own, and has started no thread yet.
    unsafe { env::set_var("CUDA_RT_CACHE", folder.path().join("cache")) };
    Ok(folder)
}

pub fn entries() -> io::Result<Vec<PathBuf>> {
    fs::read_dir("cache")?.map(|entry| Ok(entry?.path())).collect()
}

pub fn storing(value: i64) -> Program {
    Program::new(STORE).option(format!("-DVALUE={value}"))
}

pub fn including(header: &str) -> Program {
    Program::new(&format!("#include {header}{STORE}"))
}

/// Compiles through the cache, whose account of what it did must start with `outcome`.
#[track_caller]
pub fn compile(program: &Program, target: &str, outcome: &str) -> Compiled {
    let compiled = program.clone().cached().compile(target).unwrap();
    let report = format!("{compiled:?}");
    assert!(report.contains(&format!("cache: Some(\"{outcome}")), "no {outcome:?} in {report}");
    compiled
}

#[track_caller]
pub fn expect(program: &Program, outcome: &str, value: i64) {
    assert_eq!(stored(&compile(program, "compute_80", outcome)), value);
}

/// The program is compiled anew, and is then in the cache.
#[track_caller]
pub fn expect_new(program: &Program, value: i64) {
    expect(program, "stored", value);
    expect(program, "hit", value);
}

fn a_hit_is_the_same_as_a_compilation() -> Outcome {
    let _folder = scratch()?;
    let source = "#include <stdint.h>\ntemplate <class T> __global__ void k(T*) { int idle; }";
    let program = Program::new(source).name_expression("k<int64_t>");
    let plain = program.compile("sm_90")?;
    assert!(entries().is_err(), "a program that is not cached made the folder");
    for outcome in ["stored", "hit"] {
        let cached = compile(&program, "sm_90", outcome);
        assert_eq!((cached.as_ref(), cached.log()), (plain.as_ref(), plain.log()));
        assert_eq!(cached.lowered_name("k<int64_t>")?, "_Z1kIxEvPT_");
    }
    assert!(Program::new("oops").cached().compile("sm_90").is_err());
    assert_eq!(entries()?.len(), 1);
    Ok(())
}

fn each_part_of_a_program_is_in_the_key() -> Outcome {
    let _folder = scratch()?;
    let given = |text| including("<a.h>").header("a.h", text);
    expect_new(&storing(1), 1);
    expect_new(&storing(2), 2);
    expect_new(&Program::new(&STORE.replace("VALUE", "-VALUE")).option("-DVALUE=1"), -1);
    expect_new(&given("#define VALUE 3"), 3);
    expect_new(&given("#define VALUE 4"), 4);
    expect_new(&storing(1).name_expression("k"), 1);
    compile(&storing(1), "compute_90", "stored");
    compile(&storing(1), "sm_80", "stored");

    // Line information holds the current directory.
    expect_new(&storing(1).option("-lineinfo"), 1);
    env::set_current_dir("cache")?;
    expect_new(&storing(1).option("-lineinfo"), 1);
    expect(&storing(1), "hit", 1);
    Ok(())
}

fn a_header_counts_by_its_contents() -> Outcome {
    let _folder = scratch()?;
    put("src", "main.cu", format!("#include \"near.h\"{STORE}"))?;
    put("src", "near.h", "#include <far.h>\n#define VALUE FAR + FIRST")?;
    put("lib", "far.h", "#define FAR 10")?;
    put(".", "first.h", "#define FIRST 1")?;
    let program = Program::from_file("src/main.cu")?.option("-Ilib").option("-include=first.h");
    expect_new(&program, 11);
    for (file, text, value) in
        [("lib/far.h", "#define FAR 20", 21), ("first.h", "#define FIRST 2", 22)]
    {
        let modified = fs::metadata(file)?.modified()?;
        fs::write(file, text)?;
        File::options().write(true).open(file)?.set_modified(modified)?;
        expect_new(&program, value);
        fs::remove_file(file)?;
        assert!(program.clone().cached().compile("compute_80").is_err());
        fs::write(file, text)?;
        expect(&program, "hit", value);
    }
    Ok(())
}

fn a_header_that_appears_or_moves_is_noticed() -> Outcome {
    let folder = scratch()?;
    let program = including("\"sub/a.h\"").option("-Ifirst").option(search(&folder, "second"));
    for (value, place) in (1..).zip(["second", "first", "."]) {
        put(place, "sub/a.h", format!("#define VALUE {value}"))?;
        expect_new(&program, value);
    }

    let program = including("<limits.h>\n#define VALUE CHAR_BIT").option("-Ifirst");
    expect_new(&program, 8);
    put("first", "limits.h", "#define CHAR_BIT 9")?;
    expect_new(&program, 9);

    let asking = "#if __has_include(<b.h>)\n#define VALUE 5\n#else\n#define VALUE 4\n#endif";
    let program = Program::new(&[asking, STORE].concat()).option("-Ifirst");
    expect_new(&program, 4);
    put("first", "b.h", "")?;
    expect_new(&program, 5);

    #[cfg(unix)]
    {
        // At first the two names lead to one file, whose neighbour is looked at only once.
        let program = including("\"v1/api.h\"\n#undef VALUE\n#include \"current/api.h\"");
        for version in [1, 2] {
            put(format!("v{version}"), "api.h", "#include \"impl.h\"")?;
            put(format!("v{version}"), "impl.h", format!("#define VALUE {version}"))?;
            _ = fs::remove_file("current");
            std::os::unix::fs::symlink(format!("v{version}"), "current")?;
            expect_new(&program, version);
        }
    }
    Ok(())
}

fn a_header_that_changes_meanwhile_leaves_no_stale_entry() -> Outcome {
    let _folder = scratch()?;
    let set = |value: i64| {
        fs::write("next.h", format!("#define VALUE {value}"))?;
        fs::rename("next.h", "a.h")
    };
    for value in [1, 2].repeat(5) {
        _ = fs::remove_dir_all("cache");
        set(value)?;
        thread::scope(|scope| {
            let compiling = scope.spawn(|| compile(&including("\"a.h\""), "compute_80", ""));
            [1, 2].into_iter().cycle().take_while(|_| !compiling.is_finished()).try_for_each(set)
        })?;
        set(value)?;
        expect(&including("\"a.h\""), "", value);
    }
    Ok(())
}

fn what_cannot_be_known_is_not_cached() -> Outcome {
    let _folder = scratch()?;
    let quoting = "#define QUOTE(x) #x\n#define NAME(x) QUOTE(x)\n#include NAME(__CUDA_ARCH__)";
    put(".", "by_architecture.h", quoting)?;
    put(".", "800", "#include \"a.h\"")?;
    for value in [1, 2] {
        put(".", "a.h", format!("#define VALUE {value}"))?;
        for program in [
            including("\"by_architecture.h\""),
            Program::new(&format!("#inc\\\nlude \"a.h\"{STORE}")),
            Program::new(&format!("??=include \"a.h\"{STORE}")).option("--std=c++14"),
            Program::new(&format!("#define QUOTE(x) %:x\n#include QUOTE(a.h){STORE}")),
            including("\"a.h\"\n#define HAS(name) __has_include(<lib/name>)"),
            including("\"a.h\"\n__device__ char built[] = __TIME__;"),
            including("\"a.h\"").option("-DHAS=__has_include(<b.h>)"),
            including("\"a.h\"").option("-DBUILT=__DATE__"),
            including("\"a.h\"").option("--time=phases.csv"),
        ] {
            expect(&program, "not stored", value);
        }
    }
    assert!(entries().is_err());
    Ok(())
}

fn a_damaged_or_foreign_entry_costs_a_compilation() -> Outcome {
    let _folder = scratch()?;
    let only_entry = |value| -> Result<_, Box<dyn Error>> {
        _ = fs::remove_dir_all("cache");
        expect(&storing(value), "stored", value);
        let path = entries()?.pop().ok_or("there is no entry")?;
        Ok((fs::read(&path)?, path))
    };
    let ((other, _), (whole, path)) = (only_entry(1)?, only_entry(2)?);
    let body = whole.strip_prefix(b"cuda-rt cache 2\n").ok_or("the entry has no version")?;
    let mut damaged = vec![
        other,
        Vec::new(),
        [b"cuda-rt cache 1\n", body].concat(),
        [b"cuda-rt cache 3\n", body].concat(),
        [&whole[..], &[0]].concat(),
    ];
    for at in (0..whole.len()).step_by(whole.len() / 6) {
        damaged.push(whole[..at].into());
        damaged.push([&whole[..at], &[!whole[at]], &whole[at + 1..]].concat());
    }
    for bytes in damaged {
        fs::write(&path, bytes)?;
        expect_new(&storing(2), 2);
    }
    File::create(&path)?.set_len(1 << 36)?;
    expect_new(&storing(2), 2);

    fs::remove_file(&path)?;
    put(&path, "inside", "")?;
    expect(&storing(2), "not stored", 2);
    assert_eq!(entries()?, [path]);
    Ok(())
}

fn a_folder_that_cannot_be_written_costs_a_compilation() -> Outcome {
    let _folder = scratch()?;
    // Unlike a folder's permissions, this stops root too.
    fs::write("cache", "")?;
    expect(&storing(1), "not stored: cannot write", 1);
    fs::remove_file("cache")?;

    #[cfg(unix)]
    {
        expect(&storing(2), "stored", 2);
        // Writing stops half way, as on a full disk.
        let limit = libc::rlimit { rlim_cur: 400, rlim_max: 400 };
        // SAFETY: `limit` is a local, and ignoring a signal runs no code.
        unsafe {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            assert_eq!(libc::setrlimit(libc::RLIMIT_FSIZE, &limit), 0);
        }
        expect(&storing(1), "not stored: cannot write", 1);
        expect(&storing(2), "hit", 2);
        assert_eq!(entries()?.len(), 1);
    }
    Ok(())
}

fn the_entries_used_longest_ago_make_room() -> Outcome {
    let _folder = scratch()?;
    let age = |path: &Path, days: u64, len: Option<u64>| {
        let file = File::options().append(true).create(true).open(path)?;
        len.map_or(Ok(()), |len| file.set_len(len))?;
        file.set_modified(SystemTime::now() - Duration::from_secs(days * 86_400))
    };
    expect(&storing(1), "stored", 1);
    age(&entries()?[0], 9, None)?;
    let key = |digit: &str| digit.repeat(64);
    let files = [
        (key("a") + ".kernel", 1, true),
        (key("b") + ".kernel", 2, true),
        (key("c") + ".kernel", 3, false),
        (key("d") + ".kernel.left-by-a-crash", 4, false),
        (key("e") + ".not-ours", 5, true),
    ];
    for (name, days, _) in &files {
        age(&Path::new("cache").join(name), *days, Some(400 << 20))?;
    }
    expect(&storing(1), "hit", 1);
    expect_new(&storing(2), 2);
    expect(&storing(1), "hit", 1);
    for (name, _, is_kept) in files {
        assert_eq!(Path::new("cache").join(&name).exists(), is_kept, "{name}");
    }
    Ok(())
}

fn the_folder_is_the_users_own() -> Outcome {
    if let Some(outcome) = role() {
        expect(&storing(1), &outcome, 1);
        return Ok(());
    }
    let folder = scratch()?;
    let system = if cfg!(windows) { "LOCALAPPDATA" } else { "XDG_CACHE_HOME" };
    let home = if cfg!(windows) { "USERPROFILE" } else { "HOME" };
    for (caches, expected) in
        [(folder.path().join("é x"), "é x/cuda-rt"), ("relative".into(), ".cache/cuda-rt")]
    {
        let mut child = again("stored")?;
        child.env("CUDA_RT_CACHE", "").env(system, caches).env(home, folder.path());
        assert!(child.status()?.success());
        assert_eq!(fs::read_dir(expected)?.count(), 1);
        #[cfg(unix)]
        assert_eq!(std::os::unix::fs::MetadataExt::mode(&fs::metadata(expected)?) & 0o777, 0o700);
    }
    Ok(())
}

fn processes_may_race() -> Outcome {
    // Each has another `a.h` in its directory, so they keep replacing the one entry.
    if let Some(value) = role() {
        for _ in 0..10 {
            expect(&including("\"a.h\""), "", value.parse()?);
        }
        return Ok(());
    }
    let _folder = scratch()?;
    let start = |value: &str| {
        put(value, "a.h", format!("#define VALUE {value}"))?;
        again(value)?.current_dir(value).spawn()
    };
    for child in ["1", "2", "3", "4"].map(start) {
        assert!(child?.wait()?.success());
    }
    for entry in entries()? {
        assert!(entry.extension().is_some_and(|it| it == "kernel"), "{entry:?} was left behind");
    }
    Ok(())
}

/// Each parse that succeeds leaves an entry, so the entries count them.
fn kernels_that_cannot_be_named_leave_the_rest_one_parse() -> Outcome {
    let _folder = scratch()?;
    let mut source = String::new();
    // More errors than one compilation reports.
    for number in 0..60 {
        source += &format!(
            "extern \"C\" __global__ void outer_{number}(float *) {{}}
             namespace n {{ extern \"C\" __global__ void inner_{number}() {{}} }}\n"
        );
    }
    source += "extern \"C\" __global__ void twin(int) {}\n__global__ void twin(float) {}";
    let bytes = compile(&Program::new(&source), "compute_80", "stored").to_bytes();
    assert_eq!(entries()?.len(), 2, "one for the code, and one for all its signatures");

    let (_, trailer) = signatures::split(&bytes).ok_or("there are no signatures")?;
    let answer = |kernel: &str| signatures::find(trailer, kernel).expect(kernel);
    assert!(answer("twin").unwrap_err().contains("overloaded"));
    for number in 0..60 {
        assert!(answer(&format!("outer_{number}"))?.contains("vPfE"), "{trailer}");
        let inner = format!("inner_{number}");
        assert!(answer(&inner).unwrap_err().contains(&format!("no \"{inner}\"")), "{trailer}");
    }
    Ok(())
}
