//! A module's kernels by name, and why a lookup failed.

use std::cmp::Reverse;
use std::ffi::CStr;
use std::ptr::null_mut;

use super::Module;
use super::mangled::{self, Demangled};
use crate::base::error::{Error, ErrorKind, Result, driver};
use crate::image::Symbols;
use crate::track::blocker::DeviceWait;

/// The most names that an error shows.
const SHOWN: usize = 8;
const MAY_BE_UNLINKED: &str = "the driver loads no kernel from code that lacks a symbol, so a fatbin \
    that was compiled with `-rdc=true` must be linked first, with `nvrtc::Linker` or `nvcc -dlink`";
const CALL: &str = "Module::kernel_names";

impl Module {
    /// The symbols of the module's kernels, sorted, as [`Module::kernel`] takes them.
    ///
    /// # Errors
    /// The kernels of a fatbin or of Tile IR are listed by the driver. That gives
    /// [`Unsupported`](ErrorKind::Unsupported) before CUDA 12.4, and
    /// [`WouldDeadlock`](ErrorKind::WouldDeadlock) behind a gate of this thread.
    #[doc(alias = "cuModuleEnumerateFunctions", alias = "cuModuleGetFunctionCount")]
    pub fn kernel_names(&self) -> Result<Vec<String>> {
        let mut names = match &self.symbols.kernels {
            Some(names) => names.iter().map(String::from).collect(),
            None => self
                .device()
                .with_device_wait(CALL, DeviceWait::Load, || self.names_from_driver())?,
        };
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    fn names_from_driver(&self) -> Result<Vec<String>> {
        let _current = self.device().context().enter(CALL)?;
        let mut count = 0;
        // SAFETY: the module is alive, and `count` is a local.
        unsafe { driver!(cuModuleGetFunctionCount(&mut count, self.as_raw())) }?;
        let mut functions = vec![null_mut(); count as usize];
        if count > 0 {
            // SAFETY: the module is alive, and there is room for `count` handles.
            unsafe {
                driver!(cuModuleEnumerateFunctions(functions.as_mut_ptr(), count, self.as_raw()))
            }?;
        }
        let mut names = Vec::new();
        for function in functions {
            let mut name = c"".as_ptr();
            // SAFETY: the function lives as long as the module, and `name` is a local.
            unsafe { driver!(cuFuncGetName(&mut name, function)) }?;
            // SAFETY: the name is a C string that lives as long as the module.
            names.push(unsafe { CStr::from_ptr(name) }.to_string_lossy().into());
        }
        Ok(names)
    }

    /// The symbol of the one kernel whose C++ name is `name`. `missing` is the error of loading
    /// `name` as a symbol, and is returned with what the module has instead.
    #[cold]
    pub(super) fn symbol_meant_by(&self, name: &str, missing: Error) -> Result<String> {
        let Ok(kernels) = self.kernel_names() else { return Err(looking_for(missing, name)) };
        let is_listed = kernels.iter().any(|symbol| symbol == name);
        if !is_listed && let [symbol] = matches(name, &kernels)[..] {
            return Ok(symbol.into());
        }
        // A fatbin's cubins are usually compressed, so we cannot see what they lack.
        let is_opaque = self.symbols.kernels.is_none();
        if is_opaque && (is_listed || kernels.is_empty()) {
            return Err(looking_for(missing, name).with_detail(MAY_BE_UNLINKED));
        }
        if is_listed {
            return Err(self.explain_lookup(missing, name));
        }
        Err(looking_for(missing, name).with_detail(alternatives(name, &kernels)))
    }

    /// Adds to the error of loading a kernel its name, and any symbols that the module lacks.
    #[cold]
    pub(super) fn explain_lookup(&self, error: Error, name: &str) -> Error {
        explain_unlinked(looking_for(error, name), &self.symbols)
    }
}

fn looking_for(error: Error, name: &str) -> Error {
    error.with_detail(format_args!("looking for the kernel `{name}`"))
}

/// The mangled symbols among `kernels` that `name` is a C++ name of.
fn matches<'a>(name: &str, kernels: &'a [String]) -> Vec<&'a str> {
    let name = name.replace(' ', "");
    kernels.iter().map(String::as_str).filter(|symbol| is_name_of(&name, symbol)).collect()
}

/// `name` has no spaces. It may leave out the leading namespaces, the template arguments or the
/// parameters.
fn is_name_of(name: &str, symbol: &str) -> bool {
    if name.is_empty() || !mangled::identifier(symbol).is_some_and(|own| name.contains(own)) {
        return false;
    }
    let Some(demangled) = Demangled::new(symbol) else { return false };
    let full_name = demangled.name.as_deref().unwrap_or_default();
    let bare_name = full_name.split('<').next().unwrap_or_default();
    [&demangled.identifier, bare_name, full_name, &demangled.signature()].iter().any(|form| {
        let form = form.replace(' ', "");
        let Some(left_out) = form.strip_suffix(name) else { return false };
        left_out.is_empty() || (left_out.ends_with("::") && !left_out.contains('<'))
    })
}

/// Adds to a refusal by the driver the symbols that the image lacks, if there are any.
pub(super) fn explain_unlinked(error: Error, symbols: &Symbols) -> Error {
    let undefined: Vec<_> = symbols.undefined.iter().collect();
    if undefined.is_empty()
        || !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidImage)
    {
        return error;
    }
    let launches_kernels = undefined.iter().any(|name| name.starts_with("__cudaCDP"));
    let runtime = if launches_kernels {
        "; a kernel that launches kernels is linked with libcudadevrt"
    } else {
        ""
    };
    let undefined = list(&undefined);
    error.with_detail(format_args!(
        "the code must be linked first, as it lacks {undefined}{runtime}"
    ))
}

/// Says which of `kernels` may be meant by `name`, which is not among them.
fn alternatives(name: &str, kernels: &[String]) -> String {
    let wanted = mangled::identifier(name).unwrap_or_else(|| identifier(name));
    let mut symbols = Vec::from_iter(kernels.iter().map(String::as_str));
    symbols.sort_by_cached_key(|&symbol| {
        let own = mangled::identifier(symbol).unwrap_or(symbol);
        (own != wanted, Reverse(likeness(own, wanted)), symbol)
    });
    let namesakes = matches(name, kernels);

    if symbols.is_empty() {
        "the module has no kernels; a template needs `Program::name_expression` to make one".into()
    } else if namesakes.is_empty() {
        format!("the module has {}", list(&symbols))
    } else {
        format!("several kernels have that name: {}; look one up by its symbol", list(&namesakes))
    }
}

/// The `scale` of `math::scale<float>` or of `scale(float*)`.
fn identifier(name: &str) -> &str {
    let name = name.split(['<', '(']).next().unwrap_or(name);
    name.rsplit("::").next().unwrap_or(name).trim()
}

/// How many letters two names share at their starts and ends, which is nearly all after one slip.
fn likeness(a: &str, b: &str) -> usize {
    let same = |(a, b): &(u8, u8)| a.eq_ignore_ascii_case(b);
    let start = a.bytes().zip(b.bytes()).take_while(same).count();
    let end = a.bytes().rev().zip(b.bytes().rev()).take_while(same).count();
    (start + end).min(a.len()).min(b.len())
}

/// The first few symbols, each mangled one with its C++ signature.
fn list(symbols: &[&str]) -> String {
    let show = |symbol: &&str| match Demangled::new(symbol) {
        Some(name) => format!("`{symbol}` ({})", name.signature()),
        None => format!("`{symbol}`"),
    };
    let shown = symbols.iter().take(SHOWN).map(show).collect::<Vec<_>>().join(", ");
    match symbols.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn asking(name: &str, kernels: &[&str]) -> String {
        alternatives(name, &kernels.iter().map(|&symbol| symbol.into()).collect::<Vec<_>>())
    }

    #[test]
    fn of_many_kernels_the_nearest_are_shown_first() {
        let mut kernels: Vec<_> = (0..20).map(|n| format!("copy_{n}")).collect();
        kernels.extend(["scale_i8", "scale_f32"].map(String::from));
        let text = alternatives("Scale_f16", &kernels);
        assert!(text.starts_with("the module has `scale_f32`, `scale_i8`, `copy_"), "{text}");
        assert!(text.ends_with(" and 14 more"), "{text}");
    }

    #[test]
    fn a_cpp_name_matches_the_kernels_that_have_it() {
        let kernels = ["_Z3addPf", "_Z3addPi", "_Z5scaleIN1n1AEEvPT_", "_ZN4math3subEv", "plain"];
        let symbols = kernels.map(String::from);
        for (name, expected) in [
            ("add", &kernels[..2]),
            ("add(float *)", &kernels[..1]),
            ("scale", &kernels[2..3]),
            ("scale<n::A>", &kernels[2..3]),
            ("sub", &kernels[3..4]),
            ("math::sub", &kernels[3..4]),
        ] {
            assert_eq!(matches(name, &symbols), expected, "{name}");
        }
        for name in
            ["", "ub", "th::sub", "other::sub", "scale<int>", "A>", "add(char*)", "n::plain"]
        {
            assert_eq!(matches(name, &symbols), [""; 0], "{name}");
        }
        let both = "that name: `_Z3addPf` (add(float*)), `_Z3addPi` (add(int*));";
        assert!(asking("add", &kernels).contains(both));
        assert!(asking("scale", &[]).contains("no kernels"));
    }

    #[test]
    fn unlinked_code_is_told_what_it_lacks() {
        let mut symbols = Symbols::default();
        let explained =
            |symbols: &_| explain_unlinked(Error::new(ErrorKind::NotFound, "f", "no"), symbols);
        assert_eq!(explained(&symbols).to_string(), "f: no");
        symbols.undefined.push(b"_Z1gi").unwrap();
        assert!(
            explained(&symbols).to_string().ends_with("linked first, as it lacks `_Z1gi` (g(int))")
        );
        symbols.undefined.push(b"__cudaCDP2LaunchDeviceV2").unwrap();
        assert!(explained(&symbols).to_string().contains("libcudadevrt"));
    }
}
