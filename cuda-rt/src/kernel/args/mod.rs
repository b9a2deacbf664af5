//! Kernel arguments: what a launch takes, and ways to pass more than plain values and buffers.
//!
//! | To | Use |
//! |---|---|
//! | pass a buffer that may be absent | [`OrNull`]. A [typed](crate::TypedKernel) launch takes the `Option` itself |
//! | build the list at run time | [`ArgList`] |
//! | pass a type of your own | [`AsArgument`], or [`ArgFor`] for a typed launch |
//! | declare buffers that the kernel finds through a struct or a table | [`Reaching`] |
//! | pass a whole cache to a kernel that touches only its own pages | [`Unordered`] |

mod arg_list;
mod argument;
mod lists;
mod typed;
mod unordered;

pub use arg_list::ArgList;
pub use argument::Argument;
use bytemuck::{NoUninit, Pod};
pub use lists::{Args, Reaching};
pub(crate) use private::Private;
pub use typed::{ArgFor, ArgsFor, ByValue, Parameter, Signature};
pub(crate) use typed::{Declared, Passing, SealedParameter, TypedArgs, parameter};
pub use unordered::Unordered;

pub use self::AsArgument as Arg;
use crate::memory::{DeviceBuffer, ManagedBuffer, SharedBuffer, View, ViewMut};
use crate::signal::{HostSignal, Signal, SignalWord};

/// One argument of a kernel.
///
/// | Rust | Kernel |
/// |---|---|
/// | a number, `bool`, array or any other [`NoUninit`] value | the same type, by value |
/// | `&DeviceBuffer<T>`, `&SharedBuffer<T>`, `&ManagedBuffer<T>`, `View<T>`, `&ViewMut<T>` | `const T *` |
/// | `&mut DeviceBuffer<T>`, `&mut SharedBuffer<T>`, `&mut ManagedBuffer<T>`, `ViewMut<T>`, `&mut ViewMut<T>` | `T *` |
/// | `&` or `&mut` of a `HostBuffer<T>` (feature `host`) or a `GrowableBuffer<T>` (feature `vmm`) | `const T *`, `T *` |
/// | `&ReadOnlyBuffer<T>` (feature `host`) | `const T *` |
/// | `&Signal<W>`, `&HostSignal<W>` | `volatile W *` |
/// | `&Texture`, `&Surface`, `&mut Surface` (feature `texture`) | `cudaTextureObject_t`, `cudaSurfaceObject_t` |
/// | `&TensorMap`, `&mut TensorMap` (feature `tensor-map`) | `const __grid_constant__ CUtensorMap` |
/// | [`OrNull`] of one of those pointers | that pointer, or null |
///
/// `Arg` is its short name. Implement it to pass a type of your own:
///
/// ```no_run
/// use cuda_rt::args::{Argument, AsArgument};
///
/// struct Matrix {
///     elements: cuda_rt::DeviceBuffer<f32>,
/// }
///
/// impl AsArgument for &Matrix {
///     fn as_argument(&self) -> Argument<'_> {
///         Argument::read(&self.elements)
///     }
/// }
///
/// impl AsArgument for &mut Matrix {
///     fn as_argument(&self) -> Argument<'_> {
///         Argument::write(&self.elements)
///     }
/// }
/// # use cuda_rt::{Device, LaunchConfig, Module, Stream, nvrtc};
/// # let stream = Stream::new(&Device::new(0)?)?;
/// # let source = r#"extern "C" __global__ void negate(float *to, const float *from) {
/// #     to[threadIdx.x] = -from[threadIdx.x];
/// # }"#;
/// # let module = Module::load(stream.device(), nvrtc::Program::new(source).compile(stream.device())?)?;
/// # let negate = module.kernel("negate")?;
/// # let from = Matrix { elements: stream.upload(&[1.0, 2.0])? };
/// # let mut to = Matrix { elements: stream.zeros(2)? };
/// # unsafe { stream.launch(&negate, LaunchConfig::new(1, 2), (&mut to, &from)) }?;
/// # assert_eq!(stream.download(&to.elements)?, [-1.0, -2.0]);
/// # Ok::<(), cuda_rt::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a kernel argument",
    note = "pass a buffer as `&buffer` or `&mut buffer`, and upload host data first",
    note = "a struct that is passed by value needs `bytemuck::NoUninit`",
    note = "wrap an `Option` of a buffer in `args::OrNull`"
)]
pub trait AsArgument {
    /// What the kernel gets.
    fn as_argument(&self) -> Argument<'_>;

    /// Whether the argument's loan stays valid for as long as the type `Self` does, even once `self`
    /// is gone. [`ArgList`] trusts the answer, so only this crate can give one.
    #[doc(hidden)]
    #[inline]
    fn borrows_from_elsewhere(&self, _: Private) -> bool {
        false
    }
}

mod private {
    /// Other crates cannot name this type, and so cannot override a method that takes it.
    #[derive(Debug)]
    pub struct Private;
}

impl AsArgument for Argument<'_> {
    #[inline]
    fn as_argument(&self) -> Argument<'_> {
        *self
    }

    #[inline]
    fn borrows_from_elsewhere(&self, _: Private) -> bool {
        true
    }
}

#[diagnostic::do_not_recommend]
impl<T: NoUninit> AsArgument for T {
    #[inline]
    fn as_argument(&self) -> Argument<'_> {
        Argument::value(self)
    }
}

/// A buffer, or a null pointer for `None`: `OrNull(bias.as_ref())`.
#[derive(Clone, Copy, Debug)]
pub struct OrNull<A>(pub Option<A>);

#[diagnostic::do_not_recommend]
impl<A: AsArgument> AsArgument for OrNull<A> {
    #[inline]
    fn as_argument(&self) -> Argument<'_> {
        self.0.as_ref().map_or(Argument::NULL, A::as_argument)
    }

    #[inline]
    fn borrows_from_elsewhere(&self, _: Private) -> bool {
        self.0.as_ref().is_none_or(|arg| arg.borrows_from_elsewhere(Private))
    }
}

/// Each type is an [`AsArgument`], and an [`ArgFor`] each of the parameters after the arrow.
///
/// Each must be a reference or a view, whose loan borrows from what it refers to.
macro_rules! pointers {
    ($(<$generic:ident: $bound:ident> $type:ty, |$this:ident| $argument:expr => $($parameter:ty),+;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$generic: $bound> $crate::kernel::args::AsArgument for $type {
            #[inline]
            fn as_argument(&self) -> Argument<'_> {
                let $this = self;
                $argument
            }

            #[inline]
            fn borrows_from_elsewhere(&self, _: $crate::kernel::args::Private) -> bool {
                true
            }
        }
        $(
            #[diagnostic::do_not_recommend]
            impl<$generic: $bound> $crate::kernel::args::ArgFor<$parameter> for $type {
                #[inline]
                fn as_argument_for(&self) -> Argument<'_> {
                    $crate::kernel::args::AsArgument::as_argument(self)
                }
            }
        )+
    )*};
}
pub(crate) use pointers;

pointers! {
    <T: Pod> &DeviceBuffer<T>, |buffer| Argument::read(buffer.view()) => *const T;
    <T: Pod> &mut DeviceBuffer<T>, |buffer| Argument::write(buffer.view()) => *const T, *mut T;
    <T: Pod> &ManagedBuffer<T>, |buffer| Argument::read(buffer.view()) => *const T;
    <T: Pod> &mut ManagedBuffer<T>, |buffer| Argument::write(buffer.view()) => *const T, *mut T;
    <T: Pod> &SharedBuffer<T>, |buffer| Argument::read(buffer.view()) => *const T;
    <T: Pod> &mut SharedBuffer<T>, |buffer| Argument::write(buffer.view()) => *const T, *mut T;
    <T: Pod> View<'_, T>, |view| Argument::read(*view) => *const T;
    <T: Pod> &View<'_, T>, |view| Argument::read(**view) => *const T;
    <T: Pod> ViewMut<'_, T>, |view| Argument::write(view) => *const T, *mut T;
    <T: Pod> &ViewMut<'_, T>, |view| Argument::read(*view) => *const T;
    <T: Pod> &mut ViewMut<'_, T>, |view| Argument::write(&**view) => *const T, *mut T;
    <W: SignalWord> &Signal<W>, |signal| Argument::signal(signal) => Signal<W>;
    <W: SignalWord> &HostSignal<W>, |signal| Argument::signal(signal) => Signal<W>;
}

/// Calls `$implement!` for every length of tuple, with two type names for each of its members.
macro_rules! for_each_tuple {
    ($implement:ident) => {
        for_each_tuple!($implement:
            A0 P0 A1 P1 A2 P2 A3 P3 A4 P4 A5 P5 A6 P6 A7 P7 A8 P8 A9 P9 A10 P10 A11 P11 A12 P12
            A13 P13 A14 P14 A15 P15 A16 P16 A17 P17 A18 P18 A19 P19 A20 P20 A21 P21 A22 P22 A23 P23);
    };
    ($implement:ident:) => { $implement!(); };
    ($implement:ident: $argument:ident $parameter:ident $($rest:ident)*) => {
        $implement!($argument $parameter $($rest)*);
        for_each_tuple!($implement: $($rest)*);
    };
}
use for_each_tuple;
