//! The green contexts of a device, which live as long as its primary context.
//!
//! Streams, graphs and libraries' state all point into a green context, and the driver crashes on
//! some of them once it has been destroyed. Making and destroying one also leaks 1.7 MB of host
//! memory. So none is destroyed early.
//!
//! Each covers a run of the groups of one finest split, so there can be only a few, and they are
//! reused.

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock};

use cuda_sys::Library;
use cuda_sys::driver::{CUdevResource, CUdevResourceType, CUgreenCtx, CUgreenCtxCreate_flags};

use super::SPLIT;
use crate::cleanup::blocker;
use crate::device::{Device, Green, StreamReserve, get_or_make};
use crate::error::{Error, ErrorKind, Result, driver};
use crate::memory::with_reclaim;
use crate::process::{Raw, lock};

/// What a green context takes of the device.
const CONTEXT_BYTES: usize = 5 << 20;
/// See [`StreamReserve`]. A new table has room for 39, so making these does not block.
const RESERVED_STREAMS: usize = 32;

type Made = (Raw<CUgreenCtx>, Arc<Green>);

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
    made: Mutex<Vec<(Range<usize>, Made)>>,
    /// Keeps two threads from making the same one.
    making: Mutex<()>,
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
    pub(super) fn get(&self, device: &Device, groups: Range<usize>) -> Result<Made> {
        let find =
            || lock(&self.made).iter().find(|(of, _)| *of == groups).map(|(_, made)| made.clone());
        let make = || {
            let _alone = lock(&self.making);
            if let Some(made) = find() {
                return Ok(made);
            }
            let made = create(device, &self.groups(device)?[groups.clone()])?;
            lock(&self.made).push((groups.clone(), made.clone()));
            Ok(made)
        };
        let stall_and_make = || blocker::with_device_stalled(device.ordinal(), SPLIT, make);
        find().map_or_else(|| with_reclaim(device, CONTEXT_BYTES, stall_and_make), Ok)
    }

    /// # Safety
    /// No stream or graph of the device is left, and its primary context is current.
    pub(crate) unsafe fn destroy_all(&self) {
        for (_, (raw, green)) in lock(&self.made).drain(..) {
            green.reserve.clear();
            // SAFETY: it is ours, and the caller's promise.
            let _ = unsafe { driver!(cuGreenCtxDestroy(raw.get())) };
        }
    }
}

/// It waits for the whole device.
fn create(device: &Device, groups: &[Group]) -> Result<Made> {
    let mut resources = Vec::from_iter(groups.iter().map(|group| group.0));
    let flags = CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM.0 as _;
    let (mut description, mut raw, mut context) = (null_mut(), null_mut(), null_mut());
    // SAFETY: the groups come from one split of this device, and the outputs are writable.
    unsafe {
        driver!(cuDevResourceGenerateDesc(
            &mut description,
            resources.as_mut_ptr(),
            resources.len() as _
        ))?;
        driver!(cuGreenCtxCreate(&mut raw, description, device.context().handle(), flags))?;
        driver!(cuCtxFromGreenCtx(&mut context, raw))
            .inspect_err(|_| _ = driver!(cuGreenCtxDestroy(raw)))?;
    }
    let (raw, in_use) = (Raw::new(raw), Arc::new(Mutex::new(())));
    let guarded = in_use.clone();
    let create_stream = move |stream: &mut _, flags, priority| {
        let _alone = lock(&guarded);
        // SAFETY: the green context outlives the device's streams, and `stream` is writable.
        unsafe { driver!(cuGreenCtxStreamCreate(stream, raw.get(), flags, priority)) }
    };
    let reserve = Arc::new(StreamReserve::new(RESERVED_STREAMS, Box::new(create_stream)));
    reserve.refill(RESERVED_STREAMS);
    let green = Green {
        context: Raw::new(context),
        multiprocessors: groups.iter().map(Group::multiprocessors).sum(),
        reserve,
        in_use,
    };
    Ok((raw, Arc::new(green)))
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
