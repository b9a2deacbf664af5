//! Rust values as kernel arguments.

use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};

use bytemuck::{NoUninit, Pod};

use crate::memory::{DeviceBuffer, ManagedBuffer, Region, View, ViewMut};
use crate::signal::{HostSignal, Signal, SignalWord};
use crate::track::Use;

/// A list that is built at run time needs no heap up to this length.
const ON_STACK: usize = 32;

/// One argument of a kernel.
///
/// | Rust | Kernel |
/// |---|---|
/// | a number, `bool`, array or any other [`NoUninit`] value | the same type, by value |
/// | `&DeviceBuffer<T>`, `&ManagedBuffer<T>`, `View<T>`, `&ViewMut<T>` | `const T *` |
/// | `&mut DeviceBuffer<T>`, `&mut ManagedBuffer<T>`, `ViewMut<T>`, `&mut ViewMut<T>` | `T *` |
/// | `&Signal<W>`, `&HostSignal<W>` | `volatile W *` |
///
/// For a null pointer pass `0u64`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a kernel argument",
    note = "pass a buffer as `&buffer` or `&mut buffer`, and upload host data first",
    note = "a struct that is passed by value needs `bytemuck::NoUninit`"
)]
pub trait Arg: sealed::Arg {}

/// The arguments of a launch: a tuple of up to 24 [`Arg`]s, or a reference to a slice, array or
/// `Vec` of `&dyn Arg`.
pub trait Args: sealed::Args {}

#[diagnostic::do_not_recommend]
impl<T: sealed::Arg> Arg for T {}
impl<T: sealed::Args> Args for T {}

mod sealed {
    use super::*;

    #[derive(Clone, Copy, Debug)]
    pub struct Param<'a> {
        /// The value, or null where it is `address`.
        pub(super) value: *const c_void,
        pub(super) address: u64,
        pub(crate) size: usize,
        pub(crate) uses: Option<Use<'a>>,
        /// The kernel may wait for the host through it.
        pub(crate) is_signal: bool,
    }

    pub trait Arg {
        fn param(&self) -> Param<'_>;
    }

    pub trait Args {
        /// Calls `f` with the parameters, and room for a pointer to each.
        fn with<R>(&self, f: impl FnOnce(&[Param<'_>], &mut [*mut c_void]) -> R) -> R;
    }
}
pub(crate) use sealed::Param;

impl<'a> Param<'a> {
    const NONE: Self =
        Self { value: std::ptr::null(), address: 0, size: 0, uses: None, is_signal: false };

    #[inline]
    fn pointer(address: u64, uses: Use<'a>) -> Self {
        Self { address, size: size_of::<u64>(), uses: Some(uses), ..Self::NONE }
    }

    #[inline]
    fn reading(region: Region<'a>) -> Self {
        Self::pointer(region.address, region.read())
    }

    #[inline]
    fn writing(region: Region<'a>) -> Self {
        Self::pointer(region.address, region.write())
    }

    #[inline]
    fn signal<W: SignalWord>(signal: &'a Signal<W>) -> Self {
        Self { is_signal: true, ..Self::pointer(signal.address, signal.used()) }
    }

    /// Where the driver reads the value, for as long as `self` stays put.
    #[inline]
    pub(super) fn location(&self) -> *mut c_void {
        if self.value.is_null() {
            from_ref(&self.address).cast_mut().cast()
        } else {
            self.value.cast_mut()
        }
    }
}

impl<T: NoUninit> sealed::Arg for T {
    #[inline]
    fn param(&self) -> Param<'_> {
        Param { value: from_ref(self).cast(), size: size_of::<T>(), ..Param::NONE }
    }
}

macro_rules! pointers {
    ($($generic:ident: $bound:ident for $type:ty => |$this:ident| $param:expr;)*) => {$(
        impl<$generic: $bound> sealed::Arg for $type {
            #[inline]
            fn param(&self) -> Param<'_> {
                let $this = self;
                $param
            }
        }
    )*};
}

pointers! {
    T: Pod for &DeviceBuffer<T> => |buffer| Param::reading(buffer.view().region());
    T: Pod for &mut DeviceBuffer<T> => |buffer| Param::writing(buffer.view().region());
    T: Pod for &ManagedBuffer<T> => |buffer| Param::reading(buffer.view().region());
    T: Pod for &mut ManagedBuffer<T> => |buffer| Param::writing(buffer.view().region());
    T: Pod for View<'_, T> => |view| Param::reading(view.region());
    T: Pod for &View<'_, T> => |view| Param::reading(view.region());
    T: Pod for ViewMut<'_, T> => |view| Param::writing(view.region());
    T: Pod for &ViewMut<'_, T> => |view| Param::reading(view.region());
    T: Pod for &mut ViewMut<'_, T> => |view| Param::writing(view.region());
    W: SignalWord for &Signal<W> => |signal| Param::signal(signal);
    W: SignalWord for &HostSignal<W> => |signal| Param::signal(signal);
}

macro_rules! tuples {
    () => { tuples!(@one); };
    ($first:ident $($rest:ident)*) => {
        tuples!(@one $first $($rest)*);
        tuples!($($rest)*);
    };
    (@one $($name:ident)*) => {
        impl<$($name: Arg),*> sealed::Args for ($($name,)*) {
            #[inline]
            #[allow(non_snake_case)]
            fn with<R>(&self, f: impl FnOnce(&[Param<'_>], &mut [*mut c_void]) -> R) -> R {
                let ($($name,)*) = self;
                let params = [$($name.param()),*];
                f(&params, &mut params.map(|_| null_mut()))
            }
        }
    };
}

tuples!(A B C D E F G H I J K L M N O P Q S T U V W X Y);

impl sealed::Args for &[&dyn Arg] {
    fn with<R>(&self, f: impl FnOnce(&[Param<'_>], &mut [*mut c_void]) -> R) -> R {
        let params = self.iter().map(|arg| arg.param());
        if self.len() > ON_STACK {
            return f(&params.collect::<Vec<_>>(), &mut vec![null_mut(); self.len()]);
        }
        let mut room = [Param::NONE; ON_STACK];
        room.iter_mut().zip(params).for_each(|(place, param)| *place = param);
        f(&room[..self.len()], &mut [null_mut(); ON_STACK][..self.len()])
    }
}

impl<const N: usize> sealed::Args for &[&dyn Arg; N] {
    fn with<R>(&self, f: impl FnOnce(&[Param<'_>], &mut [*mut c_void]) -> R) -> R {
        self.as_slice().with(f)
    }
}

impl sealed::Args for &Vec<&dyn Arg> {
    fn with<R>(&self, f: impl FnOnce(&[Param<'_>], &mut [*mut c_void]) -> R) -> R {
        self.as_slice().with(f)
    }
}
