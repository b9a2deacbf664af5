//! A declared signature against the compiler's own. The stand-in and GPU suites both run these.
//!
//! The kernels have the names and parameter sizes of those that the stand-in has built in.

use cuda_rt::args::{ByValue, Signature};
use cuda_rt::nvrtc::{Compiled, Program};
use cuda_rt::{Device, ErrorKind, Module, Result};

use cuda_tests::{Case, Outcome, cases};

const SOURCE: &str = r#"
    #define DEFINE(name, T) \
        extern "C" __global__ void name(T *__restrict__ out, const T *a, T *b, float k, unsigned n) {}
    DEFINE(mix, double)
    struct Body { float x, y, z; };
    enum Mode { FAST };
    extern "C" __global__ void stir(Body *bodies, Mode mode, int n) {}
    extern "C" __global__ void crash() {}
    namespace inner { extern "C" __global__ void dawdle(float cycles) {} }
    // The source ends in a comment."#;

pub type Mix = fn(*mut f64, *const f64, *mut f64, f32, u32);

pub fn cases() -> Vec<Case> {
    cases![
        a_wrong_declaration_is_shown_beside_the_right_one,
        what_cannot_be_compared_is_said,
        a_changed_header_or_name_is_not_taken_for_the_kernel,
        a_copy_of_live_bytes_is_fully_checked,
        programs_with_the_same_code_keep_their_own_signatures,
        saved_bytes_are_fully_checked_with_no_program,
        an_image_with_no_program_and_no_signatures_has_only_its_sizes_checked,
        a_second_lookup_takes_the_signatures_from_the_cache.env("CUDA_RT_CACHE", "cache"),
    ]
}

fn compile(device: &Device, program: &Program) -> Result<Compiled> {
    if cuda_tests::is_on_stand_in() {
        program.compile("compute_80")
    } else {
        program.compile(device)
    }
}

fn load() -> Result<Module> {
    let device = Device::new(0)?;
    Module::load(&device, compile(&device, &Program::new(SOURCE))?)
}

#[track_caller]
pub fn assert_refused<S: Signature>(module: &Module, name: &str, words: &[&str]) {
    let error = module.typed_kernel::<S>(name).expect_err("the signatures differ");
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    for words in words.iter().chain([&std::any::type_name::<S>()]) {
        assert!(error.to_string().contains(words), "{error}");
    }
}

fn a_wrong_declaration_is_shown_beside_the_right_one() -> Outcome {
    let module = load()?;
    assert!(module.typed_kernel::<Mix>("mix")?.unchecked().is_empty());
    assert!(module.typed_kernel::<fn()>("crash")?.unchecked().is_empty());
    let real = "(double*, double const*, double*, float, unsigned int)";
    let at = |why| [real, why];
    assert_refused::<fn(*mut f64, *const f64, *mut f64, i32, u32)>(
        &module,
        "mix",
        &at("parameter 3"),
    );
    assert_refused::<fn(*mut f32, *const f64, *mut f64, f32, u32)>(
        &module,
        "mix",
        &at("parameter 0"),
    );
    assert_refused::<fn(*mut f64, *const f64, *const f64, f32, u32)>(
        &module,
        "mix",
        &at("may write"),
    );
    assert_refused::<fn(*mut f64)>(&module, "mix", &at("5 parameters"));
    assert_refused::<fn(*mut f64, u32, i32)>(&module, "stir", &["Body*", "sizes differ"]);
    assert_refused::<fn(*mut f32, ByValue<[u32; 2]>, i32)>(&module, "stir", &["parameter 1"]);
    Ok(())
}

fn what_cannot_be_compared_is_said() -> Outcome {
    let module = load()?;
    let stir = module.typed_kernel::<fn(*mut [f32; 3], u32, i32)>("stir")?;
    let [body, mode] = stir.unchecked() else { panic!("{stir:?}") };
    assert!(body.contains("`Body*`") && mode.contains("`Mode`"), "{stir:?}");
    let dawdle = module.typed_kernel::<fn(f32)>("dawdle")?;
    assert!(dawdle.unchecked().concat().contains("could not name `::dawdle`"), "{dawdle:?}");
    Ok(())
}

fn a_changed_header_or_name_is_not_taken_for_the_kernel() -> Outcome {
    let (device, folder) = (Device::new(0)?, tempfile::tempdir()?);
    let header = folder.path().join("real.h");
    std::fs::write(&header, "typedef float real;")?;
    let source = "#include <real.h>\nextern \"C\" __global__ void dawdle(real) {}\n";
    let load = |source: &str| {
        let program = Program::new(source).option(format!("-I{}", folder.path().display()));
        Module::load(&device, compile(&device, &program)?)
    };
    let why =
        |module: Module| module.typed_kernel::<fn(i32)>("dawdle").map(|it| it.unchecked().concat());
    let renamed = [source, "__global__ void other(int) {}\n#define dawdle other"].concat();
    assert!(why(load(&renamed)?)?.contains("means something else"));
    let module = load(source)?;
    std::fs::write(&header, "typedef int real;")?;
    assert!(why(module)?.contains("real.h has changed"));
    Ok(())
}

fn a_copy_of_live_bytes_is_fully_checked() -> Outcome {
    let device = Device::new(0)?;
    let compiled = compile(&device, &Program::new(SOURCE))?;
    let module = Module::load(&device, Vec::from(compiled.as_ref()))?;
    drop(compiled);
    assert!(module.typed_kernel::<Mix>("mix")?.unchecked().is_empty());
    Ok(())
}

fn programs_with_the_same_code_keep_their_own_signatures() -> Outcome {
    let device = Device::new(0)?;
    let ptx = |element: &str| {
        let source = format!("extern \"C\" __global__ void stir({element} *, int, int) {{}}");
        Program::new(&source).compile("compute_80")
    };
    let floats = ptx("float")?;
    let integers = ptx("int")?;
    assert_eq!(floats.as_ref(), integers.as_ref());
    type Floats = fn(*mut f32, i32, i32);
    let stir = Module::load(&device, &floats)?.typed_kernel::<Floats>("stir")?;
    assert!(stir.unchecked().is_empty(), "{stir:?}");
    assert_refused::<Floats>(&Module::load(&device, &integers)?, "stir", &["int*"]);
    let stir = Module::load(&device, Vec::from(floats.as_ref()))?.typed_kernel::<Floats>("stir")?;
    assert!(stir.unchecked().concat().contains("disagree"), "{stir:?}");
    Ok(())
}

fn saved_bytes_are_fully_checked_with_no_program() -> Outcome {
    let device = Device::new(0)?;
    let bytes = compile(&device, &Program::new(SOURCE))?.to_bytes();
    let module = Module::load(&device, bytes)?;
    let mix = module.typed_kernel::<Mix>("mix")?;
    assert!(mix.unchecked().is_empty(), "{mix:?}");
    assert_eq!(mix.untyped().parameter_sizes(), Some(&[8, 8, 8, 4, 4][..]));
    assert_eq!(module.kernel("crash")?.parameter_sizes(), Some(&[][..]));
    assert_refused::<fn(*mut f64, u32, i32)>(&module, "stir", &["Body*", "sizes differ"]);
    Ok(())
}

fn an_image_with_no_program_and_no_signatures_has_only_its_sizes_checked() -> Outcome {
    let device = Device::new(0)?;
    let bytes = Vec::from(compile(&device, &Program::new(SOURCE))?.as_ref());
    let module = Module::load(&device, bytes)?;
    let mix = module.typed_kernel::<Mix>("mix")?;
    assert!(mix.unchecked().concat().contains("only the sizes were checked"), "{mix:?}");
    assert_refused::<fn(f64)>(&module, "dawdle", &["[4] bytes", "sizes differ"]);
    Ok(())
}

fn a_second_lookup_takes_the_signatures_from_the_cache() -> Outcome {
    let (device, folder) = (Device::new(0)?, tempfile::tempdir()?);
    std::env::set_current_dir(&folder)?;
    let program = Program::new(SOURCE.split("namespace").next().unwrap_or_default()).cached();
    for _run in 0..2 {
        let module = Module::load(&device, compile(&device, &program)?)?;
        assert!(module.typed_kernel::<Mix>("mix")?.unchecked().is_empty());
        assert_refused::<fn(u32)>(&module, "crash", &["0 parameters"]);
        let entries = std::fs::read_dir("cache")?.count();
        assert_eq!(entries, 2, "one for the code, and one for all its signatures");
    }
    Ok(())
}
