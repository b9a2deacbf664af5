//! DLPack's C structures.

use std::ffi::c_void;
use std::mem::offset_of;

use super::DataType;

/// Any minor version has the same layout.
pub(super) const MAJOR_VERSION: u32 = 1;

pub(super) const CPU: i32 = 1;
pub(super) const CUDA: i32 = 2;
pub(super) const CUDA_MANAGED: i32 = 13;

pub(super) const READ_ONLY: u64 = 1;

/// `DLTensor`: where a tensor's elements are, and how they are laid out.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Description {
    pub data: *mut c_void,
    pub device_type: i32,
    pub device_id: i32,
    pub ndim: i32,
    pub data_type: DataType,
    pub shape: *const i64,
    /// In elements. Null means row-major.
    pub strides: *const i64,
    pub byte_offset: u64,
}

/// `DLManagedTensorVersioned`. Only the fields up to `deleter` are the same in every major version.
#[repr(C)]
pub(super) struct Versioned {
    pub major: u32,
    pub minor: u32,
    pub manager: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub flags: u64,
    pub description: Description,
}

/// `DLManagedTensor`.
#[repr(C)]
pub(super) struct Legacy {
    pub description: Description,
    pub manager: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

const _: () = {
    assert!(
        size_of::<Description>() == 48 && size_of::<Versioned>() == 80 && size_of::<Legacy>() == 64
    );
    assert!(offset_of!(Description, ndim) == 16 && offset_of!(Description, data_type) == 20);
    assert!(offset_of!(Description, shape) == 24 && offset_of!(Description, byte_offset) == 40);
    assert!(offset_of!(Versioned, deleter) == 16 && offset_of!(Versioned, description) == 32);
    assert!(offset_of!(Legacy, deleter) == 56);
};
