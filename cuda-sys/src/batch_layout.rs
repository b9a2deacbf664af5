//! The layout of `CUstreamBatchMemOpParams`, spelled out. It is the same in every version of CUDA
//! and on every target.

use std::mem::offset_of;

use static_assertions::{assert_eq_align, assert_eq_size, const_assert_eq};

use crate::driver::CUstreamBatchMemOpParams as Params;

// 48 bytes, aligned to 8. `pad` covers them all, so the union cannot shrink.
const_assert_eq!(size_of::<Params>(), 48);
const_assert_eq!(align_of::<Params>(), 8);
assert_eq_size!(Params, [u64; 6]);
assert_eq_align!(Params, u64);
const_assert_eq!(offset_of!(Params, pad), 0);

// Every member starts with the tag that tells the driver which member it is.
const_assert_eq!(offset_of!(Params, operation), 0);

const_assert_eq!(offset_of!(Params, waitValue.operation), 0);
const_assert_eq!(offset_of!(Params, waitValue.address), 8);
// `offset_of!` does not dereference, so it needs the hidden name of the anonymous union.
const_assert_eq!(offset_of!(Params, waitValue.__bindgen_anon_1.value), 16);
const_assert_eq!(offset_of!(Params, waitValue.__bindgen_anon_1.value64), 16);
const_assert_eq!(offset_of!(Params, waitValue.flags), 24);
const_assert_eq!(offset_of!(Params, waitValue.alias), 32);

const_assert_eq!(offset_of!(Params, writeValue.operation), 0);
const_assert_eq!(offset_of!(Params, writeValue.address), 8);
const_assert_eq!(offset_of!(Params, writeValue.__bindgen_anon_1.value), 16);
const_assert_eq!(offset_of!(Params, writeValue.__bindgen_anon_1.value64), 16);
const_assert_eq!(offset_of!(Params, writeValue.flags), 24);
const_assert_eq!(offset_of!(Params, writeValue.alias), 32);

const_assert_eq!(offset_of!(Params, flushRemoteWrites.operation), 0);
const_assert_eq!(offset_of!(Params, flushRemoteWrites.flags), 4);

const_assert_eq!(offset_of!(Params, memoryBarrier.operation), 0);
const_assert_eq!(offset_of!(Params, memoryBarrier.flags), 4);

// Since CUDA 13.1.
const_assert_eq!(offset_of!(Params, atomicReduction.operation), 0);
const_assert_eq!(offset_of!(Params, atomicReduction.flags), 4);
const_assert_eq!(offset_of!(Params, atomicReduction.reductionOp), 8);
const_assert_eq!(offset_of!(Params, atomicReduction.dataType), 12);
const_assert_eq!(offset_of!(Params, atomicReduction.address), 16);
const_assert_eq!(offset_of!(Params, atomicReduction.value), 24);
const_assert_eq!(offset_of!(Params, atomicReduction.alias), 32);
