//! Linking several pieces of device code into one cubin.

mod archive;
mod raw;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use cuda_sys::nvjitlink::nvJitLinkInputType as InputType;
use raw::Input;
use rustc_hash::FxHashMap;

use super::job::Output;
use super::origin::{Origins, Part};
use super::{Compiled, Program, Target, options};
use crate::base::error::{Error, ErrorKind, Result};
use crate::image::{Format, Image, LIBRARY_MAGIC, LTO_IR_MAGIC};

const CALL: &str = "Linker::link";
/// Where a cubin's header has its type.
const TYPE_OFFSET: usize = 16;
/// The type of a relocatable cubin.
const ET_REL: u8 = 1;
const DEVICE_RUNTIME: &str = if cfg!(windows) { "cudadevrt.lib" } else { "libcudadevrt.a" };

/// Programs, cubins, PTX and LTO-IR that call each other, or kernels that launch kernels.
///
/// It needs libnvJitLink, no older than the compilers of its inputs, and no GPU.
///
/// ```no_run
/// use cuda_rt::nvrtc::{Linker, Program};
///
/// let kernel = r#"
///     __device__ float activate(float);
///     extern "C" __global__ void apply(float *x) { x[threadIdx.x] = activate(x[threadIdx.x]); }"#;
/// let linked = Linker::new()
///     .program(Program::new(kernel))
///     .program(Program::new("__device__ float activate(float x) { return fmaxf(x, 0); }"))
///     .link("sm_90")?;
/// # Ok::<(), cuda_rt::Error>(())
/// ```
#[derive(Clone, Default)]
#[doc(alias = "nvJitLinkCreate", alias = "cuLinkCreate")]
#[must_use]
pub struct Linker {
    programs: Vec<Program>,
    images: Vec<AddedImage>,
    options: Vec<String>,
}

#[derive(Clone)]
struct AddedImage {
    bytes: Vec<u8>,
    /// Whether the bytes are known to be a compiler's output, unchanged.
    is_trusted: bool,
}

impl Linker {
    /// A linker with no inputs.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a program, to be compiled as relocatable code. Those that have the option `-dlto` are
    /// optimised together, so that calls between them can be inlined.
    pub fn program(mut self, program: Program) -> Self {
        self.programs.push(program);
        self
    }

    /// Adds PTX, or the bytes of a live [`Compiled`] whose program had the option `-rdc=true`.
    ///
    /// Any other code goes to [`trusted_image`](Self::trusted_image).
    pub fn image(mut self, image: impl AsRef<[u8]>) -> Self {
        let bytes = image.as_ref();
        self.images
            .push(AddedImage { bytes: bytes.into(), is_trusted: !Origins::of(bytes).is_empty() });
        self
    }

    /// Adds a cubin or fatbin that was compiled with `-rdc=true`, LTO-IR, or a static library.
    ///
    /// # Safety
    ///
    /// The bytes are what one of NVIDIA's tools wrote, unchanged. nvJitLink believes what they say,
    /// and one wrong byte can make it crash or write out of bounds. The checks of
    /// [`Module::load`](crate::Module::load) are made here too, but they do not find all such damage.
    #[doc(alias = "nvJitLinkAddData", alias = "cuLinkAddData")]
    pub unsafe fn trusted_image(mut self, image: impl AsRef<[u8]>) -> Self {
        self.images.push(AddedImage { bytes: image.as_ref().into(), is_trusted: true });
        self
    }

    /// Adds one of nvJitLink's options, such as `-lineinfo`.
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.options.push(option.into());
        self
    }

    /// Makes a cubin for a `&Device`, or for an architecture such as `"sm_90a"`.
    ///
    /// The toolkit's `libcudadevrt` is added if the code needs it, as a kernel that launches
    /// kernels does. The result has the lowered names of all the programs.
    ///
    /// # Errors
    ///
    /// Those of [`Program::compile`]. If the code does not link the kind is [`ErrorKind::Compile`],
    /// and the error names the symbol that is undefined or repeated. A repeat goes unnoticed in
    /// a fatbin or a library. [`ErrorKind::InvalidInput`] if
    /// [`image`](Self::image) was given what only [`trusted_image`](Self::trusted_image) takes.
    #[doc(alias = "nvJitLinkComplete", alias = "cuLinkComplete")]
    pub fn link(&self, target: impl Into<Target>) -> Result<Compiled> {
        self.link_for(&target.into())
    }

    fn link_for(&self, target: &Target) -> Result<Compiled> {
        let architecture = self.check(target)?;
        let mut inputs = Vec::new();
        for (at, image) in self.images.iter().enumerate() {
            let input = input(format!("image {at}"), &image.bytes)?;
            if !image.is_trusted && input.kind != InputType::NVJITLINK_INPUT_PTX {
                let why = format!(
                    "image {at} is neither PTX nor a `Compiled`. nvJitLink can crash on damage in \
                     such code that no check finds, so add it with the unsafe `Linker::trusted_image`"
                );
                return Err(Error::invalid(CALL, why));
            }
            inputs.push(input);
        }
        let mut parts = Vec::new();
        let mut names = BTreeMap::new();
        let mut log = String::new();
        for (at, program) in self.programs.iter().enumerate() {
            let mut job = program.job(target)?;
            job.output = Output::Object;
            if !options::asks_for_relocatable(&job.options) {
                job.options.push("-rdc=true".into());
            }
            let mut compiled = job.compile()?;
            inputs.push(input(format!("program {at}"), &compiled.image)?);
            log += &compiled.log;
            parts.push(Part::new(job, &mut compiled));
            names.extend(compiled.names);
        }
        refuse_repeats(&inputs)?;

        let mut options = self.options.clone();
        options.push(format!("-arch={architecture}"));
        if inputs.iter().any(|input| input.needs_lto) {
            options.push("-lto".into());
        }
        let cubin = match raw::link(&options, &inputs) {
            Err(error) if error.log().is_some_and(needs_device_runtime) => {
                inputs.push(device_runtime(error)?);
                raw::link(&options, &inputs)?
            }
            outcome => outcome?,
        };
        Ok(Compiled::new(cubin.into(), architecture, log, names).made_from(parts))
    }

    /// Refuses what is wrong before anything is compiled. Returns the architecture's name.
    fn check(&self, target: &Target) -> Result<String> {
        let name = target.name();
        let changes_output =
            |option: &&String| matches!(options::name(option), "arch" | "ptx" | "r");
        let why = if self.programs.is_empty() && self.images.is_empty() {
            "there is nothing to link".into()
        } else if !is_architecture(&name) {
            format!("a link makes a cubin, so write a target such as \"sm_90\", and not {name:?}")
        } else if let Some(option) = self.options.iter().find(changes_output) {
            format!(
                "the option {option:?} would change the output, which is a cubin for the target"
            )
        } else {
            return Ok(name);
        };
        Err(Error::invalid(CALL, why))
    }
}

/// nvJitLink ends the process or hangs on some names that are no architecture.
fn is_architecture(name: &str) -> bool {
    let number = name.strip_suffix(['a', 'f']).unwrap_or(name).strip_prefix("sm_");
    number.and_then(|number| number.parse::<u8>().ok()).is_some_and(|number| number >= 50)
}

/// `name` is for errors.
fn input(name: String, bytes: &[u8]) -> Result<Input> {
    let refused =
        |why| Error::new(ErrorKind::InvalidImage, CALL, format!("{name} is refused: {why}"));
    let unchecked = |kind| {
        let needs_lto = kind == InputType::NVJITLINK_INPUT_LTOIR;
        Ok(Input {
            name: name.clone(),
            kind,
            bytes: bytes.into(),
            symbols: Arc::default(),
            needs_lto,
        })
    };
    if bytes.starts_with(LTO_IR_MAGIC) {
        return unchecked(InputType::NVJITLINK_INPUT_LTOIR);
    }
    if bytes.starts_with(LIBRARY_MAGIC) {
        archive::check(bytes).map_err(refused)?;
        return unchecked(InputType::NVJITLINK_INPUT_LIBRARY);
    }
    let kind = match Format::of(bytes) {
        Format::Ptx => InputType::NVJITLINK_INPUT_PTX,
        Format::Cubin => InputType::NVJITLINK_INPUT_CUBIN,
        Format::Fatbin => InputType::NVJITLINK_INPUT_FATBIN,
        Format::TileIr => return Err(refused("Tile IR cannot be linked".into())),
    };
    let image = Image::check(bytes).map_err(refused)?;
    // nvJitLink would leave such a cubin out without a word.
    if kind == InputType::NVJITLINK_INPUT_CUBIN && image.contents()[TYPE_OFFSET] != ET_REL {
        return Err(refused("it is not relocatable; compile it with `-rdc=true`".into()));
    }
    Ok(Input {
        name,
        kind,
        bytes: image.contents().into(),
        symbols: image.symbols(),
        needs_lto: image.is_lto_only(),
    })
}

/// Of two definitions in cubins or PTX, nvJitLink keeps one, and only prints a complaint.
fn refuse_repeats(inputs: &[Input]) -> Result<()> {
    let mut definers = FxHashMap::default();
    for Input { name, symbols, .. } in inputs {
        for symbol in symbols.exported.iter() {
            let first = *definers.entry(symbol).or_insert(name);
            if first != name {
                let why = format!("`{symbol}` is defined in both {first} and {name}");
                return Err(Error::new(ErrorKind::Compile, CALL, why));
            }
        }
    }
    Ok(())
}

/// Whether a failed link lacks a function of the CUDA runtime.
fn needs_device_runtime(log: &str) -> bool {
    let is_undefined = |line: &str| line.contains("Undefined ref") || line.contains("Unresolved");
    let is_runtime = |line: &str| line.contains("'cuda") || line.contains("'__cuda");
    log.lines().any(|line| is_undefined(line) && is_runtime(line))
}

/// The library that lies beside the first of the toolkit's header folders that has one.
fn device_runtime(unlinked: Error) -> Result<Input> {
    let roots = Vec::from_iter(
        cuda_sys::include_dirs()
            .into_iter()
            .filter_map(|headers| headers.parent().map(PathBuf::from)),
    );
    let debian = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    let folders = ["lib", "lib64", "lib/x64", &debian];
    let mut files =
        roots.iter().flat_map(|root| folders.map(|folder| root.join(folder).join(DEVICE_RUNTIME)));
    let Some(file) = files.find(|file| file.is_file()) else {
        return Err(unlinked.with_kind(ErrorKind::LibraryNotFound).with_detail(format_args!(
            "this needs {DEVICE_RUNTIME}, which none of {roots:?} has; \
             `pip install nvidia-cuda-runtime`, set CUDA_HOME, or add it with `Linker::trusted_image`"
        )));
    };
    let name = file.display().to_string();
    match std::fs::read(&file) {
        Ok(bytes) => input(name, &bytes),
        Err(why) => Err(Error::new(ErrorKind::Io, CALL, format!("cannot read {name}: {why}"))),
    }
}

impl fmt::Debug for Linker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Linker")
            .field("programs", &self.programs)
            .field("images", &self.images.len())
            .field("options", &self.options)
            .finish()
    }
}

static_assertions::assert_impl_all!(Linker: Send, Sync);
