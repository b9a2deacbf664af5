//! The green contexts of a device, which live as long as its primary context.
//!
//! Streams, graphs and libraries' state all point into a green context, and the driver crashes on
//! some of them once it has been destroyed. So none is destroyed early. Each covers a run of the
//! groups of one finest split, so there can be only a few, and they are reused.

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};

use cuda_sys::Library;
use cuda_sys::driver::{CUdevResource, CUdevResourceType, CUgreenCtx, CUgreenCtxCreate_flags};

use super::SPLIT;
use crate::cleanup::blocker;
use crate::device::{Device, get_or_make};
use crate::error::{Error, ErrorKind, Result, driver};
use crate::memory::with_reclaim;
use crate::process::{Raw, lock};

/// What a green context takes of the device.
const CONTEXT_BYTES: usize = 5 << 20;

/// The fewest multiprocessors that can be split off together, or those that no such group took.
#[derive(Clone, Copy, Debug)]
struct Group(CUdevResource);

// SAFETY: it is a description, whose one pointer we leave null.
unsafe impl Send for Group {}
// SAFETY: as for `Send`.
unsafe impl Sync for Group {}

impl Group {
    fn multiprocessors(&self) -> usize {
        // SAFETY: the field is plain numbers, and was zeroed before the driver wrote it.
        unsafe { self.0.__bindgen_anon_1.sm.smCount as usize }
    }
}

#[derive(Debug, Default)]
pub(crate) struct GreenContexts {
    groups: OnceLock<Vec<Group>>,
    /// Each with the indices of its groups.
    made: Mutex<Vec<(Range<usize>, Raw<CUgreenCtx>)>>,
    /// Held during a call on a green context, which the driver does not guard.
    pub(super) in_use: Mutex<()>,
}

impl GreenContexts {
    fn groups(&self, device: &Device) -> Result<&[Group]> {
        get_or_make(&self.groups, || split_finely(device)).map(Vec::as_slice)
    }

    /// The multiprocessors of each group.
    pub(super) fn group_sizes(&self, device: &Device) -> Result<Vec<usize>> {
        Ok(self.groups(device)?.iter().map(Group::multiprocessors).collect())
    }

    /// The green context of those groups. The primary context must be current.
    pub(super) fn get(&self, device: &Device, groups: Range<usize>) -> Result<Raw<CUgreenCtx>> {
        let find = || lock(&self.made).iter().find(|(of, _)| *of == groups).map(|&(_, raw)| raw);
        if let Some(raw) = find() {
            return Ok(raw);
        }
        let mut resources =
            Vec::from_iter(self.groups(device)?[groups.clone()].iter().map(|group| group.0));
        let flags = CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM.0 as _;
        let mut create = || {
            let _alone = lock(&self.in_use);
            if let Some(raw) = find() {
                return Ok(raw);
            }
            let (mut description, mut raw) = (null_mut(), null_mut());
            // SAFETY: the groups come from one split of this device, and the outputs are writable.
            unsafe {
                driver!(cuDevResourceGenerateDesc(
                    &mut description,
                    resources.as_mut_ptr(),
                    resources.len() as _
                ))?;
                driver!(cuGreenCtxCreate(&mut raw, description, device.context().handle(), flags))?;
            }
            lock(&self.made).push((groups.clone(), Raw::new(raw)));
            Ok(Raw::new(raw))
        };
        with_reclaim(device, CONTEXT_BYTES, || {
            blocker::with_device_stalled(device.ordinal(), SPLIT, &mut create)
        })
    }

    /// # Safety
    /// No stream or graph of the device is left.
    pub(crate) unsafe fn destroy_all(&self) {
        for (_, raw) in lock(&self.made).drain(..) {
            // SAFETY: it is ours, and the caller's promise.
            let _ = unsafe { driver!(cuGreenCtxDestroy(raw.get())) };
        }
    }
}

fn split_finely(device: &Device) -> Result<Vec<Group>> {
    // This is the newest function that we need.
    Library::Driver
        .check("cuGreenCtxStreamCreate")
        .map_err(|why| Error::new(ErrorKind::Unsupported, SPLIT, why.to_string()))?;
    let (mut all, mut rest) = (Group(CUdevResource::default()), CUdevResource::default());
    let kind = CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
    // SAFETY: `all` is writable.
    unsafe { driver!(cuDeviceGetDevResource(device.context().handle(), &mut all.0, kind)) }?;
    let mut count = all.multiprocessors() as u32;
    let mut groups = vec![CUdevResource::default(); count as usize];
    // SAFETY: `groups` has `count` places, and the other outputs are writable.
    unsafe {
        driver!(cuDevSmResourceSplitByCount(
            groups.as_mut_ptr(),
            &mut count,
            &all.0,
            &mut rest,
            0,
            1
        ))
    }?;
    groups.truncate(count as usize);
    Ok(groups
        .into_iter()
        .chain([rest])
        .map(Group)
        .filter(|group| group.multiprocessors() > 0)
        .collect())
}
