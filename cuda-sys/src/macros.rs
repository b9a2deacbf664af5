//! The macros that the generated files are written in.

use std::fmt;

/// Declares a module's functions, and the `TABLE` in which their addresses are kept.
macro_rules! functions {
    (
        in $library:ident, $major:expr;
        $(
            #[doc = $doc:literal]
            #[since($since_major:literal, $since_minor:literal)]
            $(#[until($until_major:literal, $until_minor:literal)])?
            $(#[status($status:ident)])?
            $(#[deprecated = $note:literal])?
            fn $name:ident($($parameter:ident: $type:ty),*) -> $returns:ty;
        )*
    ) => {
        enum Index { $($name),* }
        const SYMBOLS: &[(&str, u8, u8)] = &[
            $((concat!(stringify!($name), "\0"), $since_major, $since_minor)),*
        ];
        static ADDRESSES: [$crate::call::Address; SYMBOLS.len()] =
            [const { $crate::call::Address::new(core::ptr::null_mut()) }; SYMBOLS.len()];
        pub(crate) static TABLE: $crate::call::Table = $crate::call::Table {
            library: $crate::Library::$library,
            major: $major,
            symbols: SYMBOLS,
            addresses: &ADDRESSES,
        };

        // Each function's body is kept small, as there are hundreds to compile.
        #[inline(always)]
        fn address(index: usize) -> *mut c_void {
            $crate::call::address(&ADDRESSES, &TABLE, index)
        }

        fn refuse<R: $crate::call::Refusal>(index: usize) -> R {
            TABLE.refuse(index)
        }

        $(
            #[doc = $doc]
            $(#[deprecated = $note])?
            #[inline]
            pub unsafe fn $name($($parameter: $type),*) -> $returns {
                let index = Index::$name as usize;
                // SAFETY: a non-null address is that of the symbol with this name and signature,
                // in a library that is never unloaded. The caller answers for the arguments.
                unsafe {
                    match core::mem::transmute::<
                        *mut c_void,
                        Option<unsafe extern "C" fn($($type),*) -> $returns>,
                    >(address(index)) {
                        Some(function) => function($($parameter),*),
                        None => {
                            $(if let Some(status) = $status.as_mut() {
                                *status = refuse(index);
                            })?
                            refuse(index)
                        }
                    }
                }
            }
        )*
    };
}

/// Declares a C enum as an integer with constants, since a library may return any value.
macro_rules! c_enum {
    (
        $(#[$attribute:meta])* $name:ident($integer:ident) {
            $($(#[deprecated = $note:literal])? $constant:ident = $value:literal,)*
        }
    ) => {
        $(#[$attribute])*
        #[repr(transparent)]
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        pub struct $name(pub $integer);

        impl $name {
            $($(#[deprecated = $note])? pub const $constant: Self = Self($value);)*
        }

        impl core::fmt::Debug for $name {
            #[inline]
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                $crate::macros::write_enum(f, self.0 as i64, &[$($value),*], stringify!($($constant)*))
            }
        }
    };
}

/// Writes the first of `names` whose place in `values` holds `value`, or else the number.
pub(crate) fn write_enum(
    f: &mut fmt::Formatter<'_>,
    value: i64,
    values: &[i64],
    names: &str,
) -> fmt::Result {
    match values.iter().zip(names.split_whitespace()).find(|(known, _)| **known == value) {
        Some((_, name)) => f.pad(name),
        None => fmt::Display::fmt(&value, f),
    }
}

/// Declares the enum that a library's functions return.
macro_rules! status {
    (
        $name:ident($integer:ident) {
            $($(#[deprecated = $note:literal])? $constant:ident = $value:literal,)*
        }
        library: $library:ident,
        success: $success:ident,
        no_library: $no_library:ident,
        no_symbol: $no_symbol:ident,
    ) => {
        c_enum!(
            #[must_use = "the call may have failed; `result()` makes this a `Result`"]
            $name($integer) { $($(#[deprecated = $note])? $constant = $value,)* }
        );

        impl $name {
            /// The code's C name, if these bindings know it. This needs no library.
            #[allow(unreachable_patterns, reason = "a code may have several names")]
            pub const fn name(self) -> Option<&'static str> {
                Some(match self.0 {
                    $($value => stringify!($constant),)*
                    _ => return None,
                })
            }

            #[doc = concat!("`Ok` for `", stringify!($success), "`.")]
            ///
            /// # Errors
            /// Every other status, even one that only says that work has not finished.
            #[inline]
            #[track_caller]
            pub fn result(self) -> Result<(), $crate::StatusError> {
                if self == Self::$success {
                    return Ok(());
                }
                Err($crate::StatusError {
                    library: $crate::Library::$library,
                    value: self.0.into(),
                    name: self.name(),
                    may_be_missing: self == Self::$no_library,
                    location: ::std::panic::Location::caller(),
                })
            }
        }

        impl $crate::call::Refusal for $name {
            #[inline]
            fn because(why: Option<$crate::Unavailable>) -> Self {
                match why {
                    Some($crate::Unavailable::Library(_)) => Self::$no_library,
                    _ => Self::$no_symbol,
                }
            }
        }
    };
}

/// Makes a struct a status, when its field `$field` is one.
#[allow(unused_macros, reason = "only some features have such a struct")]
macro_rules! status_struct {
    ($type:ident, $field:ident) => {
        impl $type {
            #[doc = concat!("`Ok` if `", stringify!($field), "` says that the call succeeded.")]
            ///
            /// # Errors
            /// Every other status. The error does not keep the struct's other fields.
            #[inline]
            #[track_caller]
            pub fn result(self) -> Result<(), $crate::StatusError> {
                self.$field.result()
            }
        }

        impl $crate::call::Refusal for $type {
            #[inline]
            fn because(why: Option<$crate::Unavailable>) -> Self {
                Self { $field: $crate::call::Refusal::because(why), ..Self::ZEROED }
            }
        }
    };
}

/// Lets the constants of an enum of bits be combined, tested, and passed as an integer.
macro_rules! flags {
    ($name:ident($integer:ident)) => {
        impl From<$name> for $integer {
            #[inline]
            fn from(flags: $name) -> Self {
                flags.0
            }
        }

        /// Some functions take their flags in 64 bits.
        impl From<$name> for u64 {
            #[inline]
            fn from(flags: $name) -> Self {
                flags.0 as u32 as u64
            }
        }

        impl core::ops::BitOr for $name {
            type Output = Self;
            #[inline]
            fn bitor(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }
        }

        impl core::ops::BitOrAssign for $name {
            #[inline]
            fn bitor_assign(&mut self, other: Self) {
                self.0 |= other.0;
            }
        }

        impl core::ops::BitAnd for $name {
            type Output = Self;
            #[inline]
            fn bitand(self, other: Self) -> Self {
                Self(self.0 & other.0)
            }
        }
    };
}

/// Makes a function of this return type give zero when it is not there.
macro_rules! refuse_with_default {
    ($type:ty) => {
        impl $crate::call::Refusal for $type {
            #[inline]
            fn because(_: Option<$crate::Unavailable>) -> Self {
                Default::default()
            }
        }
    };
}

/// Fails the build unless rustc lays a type out as the C compiler does.
macro_rules! layout {
    ($type:ident, size $size:literal, align $align:literal { $($field:ident: $offset:literal,)* }) => {
        const _: () = assert!(
            size_of::<$type>() == $size
                && align_of::<$type>() == $align
                $(&& core::mem::offset_of!($type, $field) == $offset)*
        );
    };
}

macro_rules! zeroed_default {
    ($type:ident) => {
        impl $type {
            /// Every byte zero, as [`Default`] gives it, but usable in a `const`.
            // SAFETY: zero is a valid number, `bool`, raw pointer and optional function pointer, and
            // a C type is made of nothing else.
            pub const ZEROED: Self = unsafe { core::mem::zeroed() };
        }

        impl Default for $type {
            #[inline]
            fn default() -> Self {
                // SAFETY: as for `ZEROED`.
                unsafe { core::mem::zeroed() }
            }
        }
    };
}

/// A union does not know which of its members is in use, so it prints none.
macro_rules! opaque_debug {
    ($type:ident) => {
        impl core::fmt::Debug for $type {
            #[inline]
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.write_str(concat!(stringify!($type), " { .. }"))
            }
        }
    };
}

/// Makes the members of a struct's anonymous member fields of the struct, as they are in C.
macro_rules! anonymous {
    ($type:ident, $field:ident, $field_type:ty) => {
        impl core::ops::Deref for $type {
            type Target = $field_type;
            #[inline]
            fn deref(&self) -> &Self::Target {
                &self.$field
            }
        }

        impl core::ops::DerefMut for $type {
            #[inline]
            fn deref_mut(&mut self) -> &mut Self::Target {
                &mut self.$field
            }
        }
    };
}

/// Reaches a member of an anonymous member that `anonymous!` cannot serve.
#[allow(unused_macros, reason = "only some features have such a member")]
macro_rules! member {
    ($type:ident, $offset:literal, $member:ident, $member_mut:ident, $member_type:ty) => {
        impl $type {
            /// The address of this member of an anonymous member. A packed struct may leave it unaligned.
            #[inline]
            pub const fn $member(&self) -> *const $member_type {
                core::ptr::from_ref(self).wrapping_byte_add($offset).cast()
            }

            #[doc = concat!("As [`", stringify!($member), "`](Self::", stringify!($member), "), for writing.")]
            #[inline]
            pub const fn $member_mut(&mut self) -> *mut $member_type {
                core::ptr::from_mut(self).wrapping_byte_add($offset).cast()
            }
        }
    };
}

/// Reaches a member that a later header put in an anonymous union with an older, plain field.
macro_rules! overlay {
    ($type:ident, $field:ident, $member:ident, $member_mut:ident, $member_type:ty) => {
        impl $type {
            #[doc = concat!("The union member that shares its bytes with `", stringify!($field), "`.")]
            #[inline]
            pub const fn $member(&self) -> *const $member_type {
                (&raw const self.$field).cast()
            }

            #[doc = concat!("As [`", stringify!($member), "`](Self::", stringify!($member), "), for writing.")]
            #[inline]
            pub const fn $member_mut(&mut self) -> *mut $member_type {
                (&raw mut self.$field).cast()
            }
        }
    };
}
