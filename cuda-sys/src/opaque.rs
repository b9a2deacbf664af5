//! Types that several libraries take by pointer, and that none of them defines for C.
#![allow(non_camel_case_types, clippy::upper_case_acronyms)]
#![allow(dead_code, reason = "each feature re-exports those that it needs")]

/// C's `FILE`.
#[repr(C)]
#[derive(Debug)]
pub struct FILE([u8; 0]);

/// A 16-bit IEEE float. Cast a pointer to your own type, such as `half::f16`.
#[repr(C)]
#[derive(Debug)]
pub struct __half([u8; 0]);

/// A 16-bit brain float. Cast a pointer to your own type, such as `half::bf16`.
#[repr(C)]
#[derive(Debug)]
pub struct __nv_bfloat16([u8; 0]);

/// One end of an EGL stream, for both the driver and the runtime.
#[repr(C)]
#[derive(Debug)]
pub struct CUeglStreamConnection_st([u8; 0]);

/// C's wide character, which each target defines in its own way.
#[cfg(windows)]
pub type wchar_t = u16;
/// C's wide character, which each target defines in its own way.
#[cfg(all(not(windows), target_arch = "aarch64"))]
pub type wchar_t = u32;
/// C's wide character, which each target defines in its own way.
#[cfg(all(not(windows), not(target_arch = "aarch64")))]
pub type wchar_t = i32;
