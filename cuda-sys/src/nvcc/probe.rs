//! Asks nvcc for the signatures of a source's `extern "C"` kernels. See [`crate::signatures`].
//!
//! Each architecture is asked apart, since `__CUDA_ARCH__` may decide which kernels there are, and
//! even their types.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use super::session::{Run, Session, include_line};
use super::{Result, Target, cannot};
use crate::signatures::{Answer, PROBE};

/// The start of a probe's symbol, up to its number.
const PROBE_SYMBOL: &str = "cuda_rt_probeILi";

/// An `extern "C"` kernel.
struct Kernel {
    symbol: String,
    /// With its namespaces.
    cpp_name: String,
}

/// The answer for each kernel of `source`, which `session` has just compiled as `unit`.
pub(super) fn signatures(
    session: &Session,
    unit: &str,
    source: &Path,
    targets: &[Target],
) -> Result<BTreeMap<String, Answer>> {
    let architectures = BTreeSet::from_iter(targets.iter().map(|target| target.ptx.as_str()));
    let mut answers = BTreeMap::new();
    for architecture in architectures {
        let kernels = unmangled_kernels(&session.folder, unit, architecture)?;
        for (kernel, answer) in ask(session, unit, source, architecture, kernels)? {
            let earlier = answers.entry(kernel).or_insert_with(|| answer.clone());
            if earlier.is_ok() && *earlier != answer {
                *earlier = answer.and(Err("its signature differs between architectures".into()));
            }
        }
    }
    for (kernel, answer) in &answers {
        if let Err(why) = answer {
            println!("cargo::warning=the types of the kernel `{kernel}` cannot be checked: {why}");
        }
    }
    Ok(answers)
}

/// Reads the kernels from the files that nvcc kept.
fn unmangled_kernels(folder: &Path, unit: &str, architecture: &str) -> Result<Vec<Kernel>> {
    // The files' names have the architecture only if there are several.
    let mut stem = format!("{unit}.{architecture}");
    if !folder.join(format!("{stem}.ptx")).exists() {
        stem = unit.to_owned();
    }
    let ptx = read(&folder.join(format!("{stem}.ptx")))?;
    let stub = read(&folder.join(format!("{stem}.cudafe1.stub.c"))).unwrap_or_default();
    let names = registered_names(&stub);
    let mut kernels = Vec::new();
    for symbol in entries(&ptx).filter(|symbol| !symbol.starts_with("_Z")) {
        let cpp_name = names.get(symbol).unwrap_or(&symbol);
        // The stub has a name for an anonymous namespace, whose members need none.
        let cpp_name = cpp_name.replace("_NV_ANON_NAMESPACE::", "");
        kernels.push(Kernel { symbol: symbol.to_owned(), cpp_name });
    }
    Ok(kernels)
}

/// The symbols of the kernels in nvcc's PTX.
fn entries(ptx: &str) -> impl Iterator<Item = &str> {
    let directives = ptx.lines().filter(|line| line.starts_with('.'));
    directives.filter_map(|line| line.split_once(".entry ")?.1.split('(').next())
}

/// The C++ names in the host's stub, by symbol. Only that file tells which namespace an `extern "C"`
/// kernel is in: `__cudaRegisterEntry(handle, ((void ( *)(float *))math::add), add, (-1));`.
fn registered_names(stub: &str) -> BTreeMap<&str, &str> {
    let is_in_name = |letter: char| letter.is_ascii_alphanumeric() || "_:".contains(letter);
    let mut names = BTreeMap::new();
    for call in stub.split(';').filter(|statement| statement.contains("__cudaRegisterEntry(")) {
        if let Some((function, rest)) = call.rsplit_once("), ")
            && let Some((symbol, _)) = rest.split_once(", ")
            && function.ends_with(symbol)
        {
            let start = function.trim_end_matches(is_in_name).len();
            names.insert(symbol, function[start..].trim_start_matches("::"));
        }
    }
    names
}

/// The symbols of the probes in `ptx`, by their numbers.
fn probes(ptx: &str) -> BTreeMap<usize, &str> {
    let number_of =
        |symbol: &str| symbol.split_once(PROBE_SYMBOL)?.1.split('E').next()?.parse().ok();
    entries(ptx).filter_map(|symbol| Some((number_of(symbol)?, symbol))).collect()
}

/// Compiles a probe for each of `kernels`. One that cannot be named, such as one that shares its name
/// with a C++ function, fails the whole compilation. So that is repeated without those to blame.
fn ask(
    session: &Session,
    unit: &str,
    source: &Path,
    architecture: &str,
    mut kernels: Vec<Kernel>,
) -> Result<BTreeMap<String, Answer>> {
    let mut answers = BTreeMap::new();
    let output = format!("{unit}.probes.ptx");
    let arguments = ["-ptx".into(), format!("-arch={architecture}"), "-o".into(), output.clone()];
    while !kernels.is_empty() {
        let code = include_line(source)? + PROBE + &instantiations(&kernels);
        let Run { has_succeeded, log } = session.run(unit, &code, &arguments)?;
        if has_succeeded {
            let ptx = read(&session.folder.join(&output))?;
            let probes = probes(&ptx);
            for (number, kernel) in kernels.into_iter().enumerate() {
                let probe = probes.get(&number).copied();
                let answer = probe.map(String::from).ok_or("nvcc left out its probe".into());
                answers.insert(kernel.symbol, answer);
            }
            break;
        }
        let is_blamed = |kernel: &Kernel| log.contains(&place_of(kernel));
        let blames_none = !kernels.iter().any(is_blamed);
        for kernel in kernels.extract_if(.., |kernel| blames_none || is_blamed(kernel)) {
            let mut errors = log.lines().filter(|line| line.contains("error"));
            let own = errors.clone().find(|line| line.contains(&place_of(&kernel)));
            let reason = own.or(errors.next()).unwrap_or_default();
            let why = format!("the compiler could not name `::{}` ({reason})", kernel.cpp_name);
            answers.insert(kernel.symbol, Err(why));
        }
    }
    Ok(answers)
}

fn instantiations(kernels: &[Kernel]) -> String {
    let mut code = String::new();
    for (number, Kernel { symbol, cpp_name }) in kernels.iter().enumerate() {
        code += &format!(
            "#undef {symbol}\n#line 1 \"probe of {symbol}\"\n\
             template __global__ void cuda_rt_probe<{number}, decltype(::{cpp_name})>();\n"
        );
    }
    code
}

/// How a diagnostic of nvcc starts that is about a kernel's line in [`instantiations`].
fn place_of(kernel: &Kernel) -> String {
    format!("probe of {}(1): error", kernel.symbol)
}

fn read(path: &Path) -> Result<String> {
    let bytes = fs::read(path).map_err(cannot("read", path))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stub_gives_each_kernels_namespaces() {
        let stub = "{__cudaRegisterEntry(h, ((void ( *)(void (*)(int), int))a::b::add), add, (-1));\
                    __cudaRegisterEntry(h, ((void ( *)(int))::dd), dd, 128); \
                    __cudaRegisterEntry(h, ((void ( *)(int))t<int> ), _Z1tIiEvT_, (-1));}";
        assert_eq!(registered_names(stub), BTreeMap::from([("add", "a::b::add"), ("dd", "dd")]));
    }
}
