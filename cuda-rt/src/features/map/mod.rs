//! Element-wise kernels from one line of CUDA C++.
//!
//! This needs libnvrtc, and no toolkit headers. It uses only this crate's public API.

mod element;
mod parameters;
mod source;

use std::fmt;
use std::marker::PhantomData;

pub use element::Element;
use parameters::{Array, Gathered};
pub use parameters::{Operand, Operands, Parameter, Signature};

use crate::nvrtc::Program;
use crate::{Device, Error, Kernel, LaunchConfig, Module, Result, Stream};

const NEW: &str = "Map::new";
const RUN: &str = "Map::run";

/// The threads of a block.
const BLOCK: usize = 256;

/// A line of CUDA C++ that runs once for each element of some views.
///
/// `S` lists the line's parameters, each of an [`Element`] type `T`:
///
/// | In `S` | [`Map::run`] takes | The line sees |
/// |---|---|---|
/// | `*const T` | `&` of a buffer, or a `View<T>` | one element |
/// | `*mut T` | `&mut` of a buffer, or a `ViewMut<T>` | one element, which it may read and assign |
/// | `T` | a `T` | that value |
///
/// The line also sees `i`, the element's index in the views, as a `long long`.
///
/// ```no_run
/// # use cuda_rt::{map::Map, *};
/// # let stream = Stream::new(&Device::new(0)?)?;
/// // SAFETY: the line only computes with its parameters.
/// let decay: Map<fn(*mut f32, *const f32, f32)> =
///     unsafe { Map::new(stream.device(), &["y", "x", "rate"], "y += expf(-rate * x)") }?;
/// let x = stream.upload(&[0.0f32, 1000.0])?;
/// let mut y = stream.upload(&[1.0f32, 1.0])?;
/// decay.run(&stream, (&mut y, &x, 0.5))?;
/// assert_eq!(stream.download(&y)?, [2.0, 1.0]);
/// # Ok::<(), cuda_rt::Error>(())
/// ```
#[doc(alias = "ElementwiseKernel", alias = "transform")]
pub struct Map<S> {
    kernel: Kernel,
    names: Box<[String]>,
    elements_per_block: usize,
    _signature: PhantomData<S>,
}

impl<S> Clone for Map<S> {
    fn clone(&self) -> Self {
        Self { kernel: self.kernel.clone(), names: self.names.clone(), ..*self }
    }
}

impl<S: Signature> Map<S> {
    /// Compiles `line`, or takes it from the [kernel cache](Program::cached), and loads it as
    /// [`Module::load`] does. `names` are what the line calls the parameters of `S`.
    ///
    /// The line may have several statements, and call CUDA's math functions.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `S` has no `*mut`, or unless each parameter
    ///   has a name of its own, which is an identifier other than `i`.
    /// - [`Compile`](crate::ErrorKind::Compile) if the line is wrong. The error quotes it, and marks the place.
    /// - Those of [`Program::compile`] and [`Module::load`].
    ///
    /// # Safety
    /// Whatever values its parameters have, the line reaches no memory but those parameters and its own
    /// variables, and does not wait for other threads. So guard an index, an integer division or a shift
    /// that depends on the data.
    #[track_caller]
    pub unsafe fn new(device: &Device, names: &[&str], line: &str) -> Result<Self> {
        let parameters = S::PARAMETERS;
        source::check(parameters, names).map_err(|why| Error::invalid(NEW, why))?;
        let compiled =
            Program::new(&source::of(parameters, names, line)).cached().compile(device)?;
        Ok(Self {
            kernel: Module::load(device, &compiled)?.kernel(source::KERNEL)?,
            names: names.iter().map(ToString::to_string).collect(),
            elements_per_block: BLOCK * source::elements_per_thread(parameters),
            _signature: PhantomData,
        })
    }

    /// Queues the line for each element, as one launch. `operands` is a tuple.
    ///
    /// It is fastest if each view starts at a multiple of 16 bytes.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the views differ in length, or an output
    ///   shares a byte with another view. An input may be exactly the bytes of an output.
    /// - Those of [`Stream::launch`].
    #[track_caller]
    pub fn run<'a>(&self, stream: &Stream, operands: impl Operands<'a, S>) -> Result<()> {
        let mut gathered = Gathered::default();
        operands.add_to(&mut gathered);
        let len = check_arrays(&gathered.arrays, &self.names)?;
        gathered.arguments.push(len as u64);
        let config = LaunchConfig::new(len.div_ceil(self.elements_per_block), BLOCK);
        // SAFETY: the kernel was generated for these types, stays below `len`, and writes only the
        // outputs. The caller of `new` has vouched for the line.
        unsafe { stream.launch(&self.kernel, config, &gathered.arguments) }
    }
}

/// The length that all `arrays` have. It fails if they differ in length, or overlap in a way that races.
fn check_arrays(arrays: &[Array], names: &[String]) -> Result<usize> {
    let mut len = 0;
    for output in arrays.iter().filter(|array| array.is_output) {
        len = output.len;
        for other in arrays.iter().filter(|other| other.position != output.position) {
            let [name, other_name] = [output, other].map(|array| &names[array.position]);
            if other.len != len {
                let why =
                    format!("`{name}` has {len} elements, and `{other_name}` has {}", other.len);
                return Err(Error::invalid(RUN, why));
            }
            // A thread reads all its elements before it writes any.
            let is_in_place = !other.is_output && other.footprint == output.footprint;
            if output.footprint.overlaps(other.footprint) && !is_in_place {
                let why = format!(
                    "`{name}` and `{other_name}` overlap; write to another buffer, or copy first"
                );
                return Err(Error::invalid(RUN, why));
            }
        }
    }
    Ok(len)
}

impl<S> fmt::Debug for Map<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Map")
            .field("signature", &std::any::type_name::<S>())
            .field("names", &self.names)
            .finish_non_exhaustive()
    }
}

static_assertions::assert_impl_all!(Map<fn(*mut f32)>: Send, Sync);
