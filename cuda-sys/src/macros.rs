//! The macros that the generated files are written in.

/// Declares a module's functions, and the `TABLE` in which their addresses are kept.
macro_rules! functions {
    (
        in $library:ident, $major:expr;
        $(
            #[doc = $doc:literal]
            #[since($since_major:literal, $since_minor:literal)]
            $(#[status($status:ident)])?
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

        $(
            #[doc = $doc]
            #[inline]
            pub unsafe fn $name($($parameter: $type),*) -> $returns {
                let address = $crate::call::address(&ADDRESSES, &TABLE, Index::$name as usize);
                // SAFETY: a non-null address is that of the symbol with this name and signature,
                // in a library that is never unloaded. The caller answers for the arguments.
                unsafe {
                    match core::mem::transmute::<
                        *mut c_void,
                        Option<unsafe extern "C" fn($($type),*) -> $returns>,
                    >(address) {
                        Some(function) => function($($parameter),*),
                        None => {
                            $(if let Some(status) = $status.as_mut() {
                                *status = TABLE.refuse(Index::$name as usize);
                            })?
                            TABLE.refuse(Index::$name as usize)
                        }
                    }
                }
            }
        )*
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
        impl Default for $type {
            #[inline]
            fn default() -> Self {
                // SAFETY: zero is a valid integer, raw pointer and optional function pointer, and
                // a C type is made of nothing else.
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
