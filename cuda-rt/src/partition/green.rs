//! The green contexts of a device, which live as long as its primary context.
//!
//! Streams, graphs and libraries' state all point into a green context, and the driver crashes on
//! some of them once it has been destroyed. Making and destroying one also leaks 1.7 MB of host
//! memory. So none is destroyed early.
//!
//! Each covers a run of the groups of one finest split, so there can be only a few, and they are
//! reused. From CUDA 13.1 the multiprocessors that no group took cannot be combined with groups. So the
//! last partition is the remainder of a second split, which takes only the groups before it.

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

/// The blocks of a cluster that fit in a group, on a device that has clusters.
const CLUSTER_IN_A_GROUP: usize = 8;
/// The same for multiprocessors that are in no group. They come in pairs.
const CLUSTER_OUTSIDE_GROUPS: usize = 2;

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
        unsafe { self.0.sm.smCount as usize }
    }
}

/// A device's multiprocessors, as the driver has divided them.
#[derive(Debug)]
struct Split {
    groups: Vec<Group>,
    /// It may be empty.
    remainder: Group,
}

#[derive(Debug, Default)]
pub(crate) struct GreenContexts {
    finest: OnceLock<Split>,
    /// Each with the indices of its groups.
    made: Mutex<Vec<(Range<usize>, Made)>>,
    /// Keeps two threads from making the same one.
    making: Mutex<()>,
}

impl GreenContexts {
    fn finest(&self, device: &Device) -> Result<&Split> {
        get_or_make(&self.finest, || split(device, usize::MAX))
    }

    /// The multiprocessors of each group, and then of the remainder if there is one.
    pub(super) fn group_sizes(&self, device: &Device) -> Result<Vec<usize>> {
        let Split { groups, remainder } = self.finest(device)?;
        let sizes = groups.iter().chain([remainder]).map(Group::multiprocessors);
        Ok(sizes.filter(|&size| size > 0).collect())
    }

    /// Makes the green context for a range of [`Self::group_sizes`].
    fn create(&self, device: &Device, range: Range<usize>) -> Result<Made> {
        let Split { groups, remainder } = self.finest(device)?;
        if range.end <= groups.len() {
            create(device, &groups[range], CLUSTER_IN_A_GROUP)
        } else if range.start == groups.len() {
            create(device, &[*remainder], CLUSTER_OUTSIDE_GROUPS)
        } else if range.start == 0 {
            create(device, &[whole(device)?], CLUSTER_IN_A_GROUP)
        } else {
            create(device, &[split(device, range.start)?.remainder], CLUSTER_IN_A_GROUP)
        }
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
            let made = self.create(device, groups.clone())?;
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
fn create(device: &Device, groups: &[Group], largest_cluster: usize) -> Result<Made> {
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
        largest_cluster,
        reserve,
        in_use,
    };
    Ok((raw, Arc::new(green)))
}

/// All the multiprocessors of a device.
fn whole(device: &Device) -> Result<Group> {
    // This is the newest function that we need.
    Library::Driver
        .check("cuGreenCtxStreamCreate")
        .map_err(|why| Error::new(ErrorKind::Unsupported, SPLIT, why.to_string()))?;
    let mut all = CUdevResource::default();
    let kind = CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
    // SAFETY: `all` is writable.
    unsafe { driver!(cuDeviceGetDevResource(device.context().handle(), &mut all, kind)) }?;
    Ok(Group(all))
}

/// Splits off at most so many groups, each as small as the device allows.
fn split(device: &Device, most_groups: usize) -> Result<Split> {
    let all = whole(device)?;
    let mut count = most_groups.min(all.multiprocessors()) as u32;
    let mut groups = vec![CUdevResource::default(); count as usize];
    let mut remainder = CUdevResource::default();
    // SAFETY: `groups` has `count` places, and the other outputs are writable.
    unsafe {
        driver!(cuDevSmResourceSplitByCount(
            groups.as_mut_ptr(),
            &mut count,
            &all.0,
            &mut remainder,
            0,
            1
        ))
    }?;
    groups.truncate(count as usize);
    Ok(Split { groups: groups.into_iter().map(Group).collect(), remainder: Group(remainder) })
}
