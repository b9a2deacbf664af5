//! A kernel's signature in Rust types, and the arguments that fit it.

use std::ffi::c_void;
use std::marker::PhantomData;

use bytemuck::{NoUninit, Pod};

use super::lists::sealed::Args;
use super::lists::with_loans;
use super::{Argument, Reaching, for_each_tuple};
use crate::signal::{Signal, SignalWord};

/// A kernel's parameters, as a function type of up to 24 [`Parameter`]s: `fn(*mut f32, usize)`.
pub trait Signature: sealed::Signature {}

/// One parameter in a [`Signature`].
///
/// | Rust | Kernel | Takes |
/// |---|---|---|
/// | a number or `bool` | the same type | that type |
/// | [`ByValue<T>`] | a struct, an enum, `__half` or the like | `T` |
/// | `*const T` | `const T *` | a buffer or view of `T`, or an `Option` of one |
/// | `*mut T` | `T *` | a mutable one, or an `Option` of one |
/// | [`Signal<W>`] | `volatile W *` | `&Signal<W>`, `&HostSignal<W>` |
/// | `Texture` | `cudaTextureObject_t` | `&Texture` |
/// | `Surface` | `cudaSurfaceObject_t` | `&Surface` to read, `&mut Surface` to write |
/// | `TensorMap` | `const __grid_constant__ CUtensorMap` | `&TensorMap` to load, `&mut TensorMap` to store |
///
/// A literal `None` needs a type, as in `None::<&DeviceBuffer<f32>>`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a kernel's parameter",
    note = "write a buffer as `*const T` or `*mut T`, and a struct as `args::ByValue<T>`"
)]
pub trait Parameter: sealed::Parameter {}

/// A [`Parameter`] that is passed by value, and is no number or `bool`.
///
/// It stands only in a [`Signature`]. The launch takes the plain `T`.
#[derive(Debug)]
pub struct ByValue<T>(PhantomData<T>);

/// An argument for the [`Parameter`] `P`. Implement it as you would [`AsArgument`](super::AsArgument), to pass a
/// type of your own to a typed kernel.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed for a kernel's parameter of type `{P}`",
    note = "`*const T` takes `&buffer`, `*mut T` takes `&mut buffer`, and a number its exact type"
)]
pub trait ArgFor<P> {
    /// What the kernel gets.
    fn as_argument_for(&self) -> Argument<'_>;
}

/// The arguments for the [`Signature`] `S`: a tuple with an [`ArgFor`] each parameter, or
/// [`Reaching`] of one.
#[diagnostic::on_unimplemented(message = "`{Self}` are not the arguments of a kernel `{S}`")]
pub trait ArgsFor<S>: sealed::ArgsFor<S> {}

mod sealed {
    use super::*;

    /// Whether a parameter is a value, a `const T *` or a `T *`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Passing {
        Value,
        Const,
        Mut,
    }

    /// A [`super::Parameter`], for comparing with the kernel's own.
    #[derive(Clone, Copy, Debug)]
    pub struct Declared {
        pub(crate) passing: Passing,
        /// The name and size of the value, or of the element that is pointed to.
        pub(crate) name: &'static str,
        pub(crate) size: usize,
    }

    pub trait Parameter {
        fn declared() -> Declared;
    }

    pub trait Signature {
        fn parameters() -> Vec<Declared>;
    }

    pub trait ArgsFor<S> {
        /// As [`Args::with`].
        fn with_typed<R>(&self, f: impl FnOnce(&[Argument<'_>], &mut [*mut c_void]) -> R) -> R;
    }
}
pub(crate) use sealed::{Declared, Parameter as SealedParameter, Passing};

/// Makes `$type` a [`Parameter`], for which the kernel declares `$element`.
macro_rules! parameter {
    ([$($generics:tt)*] $type:ty, $passing:ident $element:ty) => {
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> $crate::kernel::args::Parameter for $type {}

        impl<$($generics)*> $crate::kernel::args::SealedParameter for $type {
            fn declared() -> $crate::kernel::args::Declared {
                $crate::kernel::args::Declared {
                    passing: $crate::kernel::args::Passing::$passing,
                    name: std::any::type_name::<$element>(),
                    size: size_of::<$element>(),
                }
            }
        }
    };
}
pub(crate) use parameter;

parameter!([T: NoUninit] ByValue<T>, Value T);
parameter!([T: Pod] *const T, Const T);
parameter!([T: Pod] *mut T, Mut T);
parameter!([W: SignalWord] Signal<W>, Mut W);

macro_rules! scalars {
    ($($type:ty)*) => {$(
        parameter!([] $type, Value $type);

        #[diagnostic::do_not_recommend]
        impl ArgFor<$type> for $type {
            #[inline]
            fn as_argument_for(&self) -> Argument<'_> {
                Argument::value(self)
            }
        }
    )*};
}

scalars!(bool i8 u8 i16 u16 i32 u32 i64 u64 i128 u128 isize usize f32 f64);

#[diagnostic::do_not_recommend]
impl<T: NoUninit> ArgFor<ByValue<T>> for T {
    #[inline]
    fn as_argument_for(&self) -> Argument<'_> {
        Argument::value(self)
    }
}

macro_rules! nullable {
    ($($pointer:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T, A: ArgFor<$pointer>> ArgFor<$pointer> for Option<A> {
            #[inline]
            fn as_argument_for(&self) -> Argument<'_> {
                self.as_ref().map_or(Argument::NULL, A::as_argument_for)
            }
        }
    )*};
}

nullable!(*const T, *mut T, Signal<T>);

macro_rules! tuple {
    ($($argument:ident $parameter:ident)*) => {
        impl<$($parameter: Parameter),*> Signature for fn($($parameter),*) {}

        impl<$($parameter: Parameter),*> sealed::Signature for fn($($parameter),*) {
            fn parameters() -> Vec<Declared> {
                vec![$($parameter::declared()),*]
            }
        }

        impl<$($parameter, $argument: ArgFor<$parameter>),*> ArgsFor<fn($($parameter),*)>
            for ($($argument,)*)
        {
        }

        impl<$($parameter, $argument: ArgFor<$parameter>),*> sealed::ArgsFor<fn($($parameter),*)>
            for ($($argument,)*)
        {
            #[inline]
            #[allow(non_snake_case)]
            fn with_typed<R>(&self, f: impl FnOnce(&[Argument<'_>], &mut [*mut c_void]) -> R) -> R {
                let ($($argument,)*) = self;
                let arguments = [$($argument.as_argument_for()),*];
                f(&arguments, &mut arguments.map(|_| std::ptr::null_mut()))
            }
        }
    };
}

for_each_tuple!(tuple);

impl<S, A: ArgsFor<S>> ArgsFor<S> for Reaching<'_, A> {}

impl<S, A: ArgsFor<S>> sealed::ArgsFor<S> for Reaching<'_, A> {
    fn with_typed<R>(&self, f: impl FnOnce(&[Argument<'_>], &mut [*mut c_void]) -> R) -> R {
        let Self(args, loans) = self;
        args.with_typed(|arguments, pointers| with_loans(arguments, loans, |all| f(all, pointers)))
    }
}

/// The arguments for a signature, as an untyped launch takes them.
pub(crate) struct TypedArgs<S, A> {
    pub(crate) args: A,
    pub(crate) signature: PhantomData<S>,
}

impl<S, A: ArgsFor<S>> Args for TypedArgs<S, A> {
    #[inline]
    fn with<R>(&self, f: impl FnOnce(&[Argument<'_>], &mut [*mut c_void]) -> R) -> R {
        self.args.with_typed(f)
    }
}
