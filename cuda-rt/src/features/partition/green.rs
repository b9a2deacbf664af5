//! The green contexts of a device, which live as long as its primary context.
//!
//! Replaying a graph crashes if the green context that it was captured on has been destroyed. Making and
//! destroying one also leaks 1.7 MB of host memory. So none is destroyed early, and they are reused.
//!
//! We split the device once into its smallest groups of multiprocessors. Each green context covers a run
//! of those groups, so there can be only a few. From CUDA 13.1 the multiprocessors that no group took
//! cannot be combined with groups. So the last partition is the remainder of a second split, which takes
//! only the groups before that partition.

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;

use cuda_sys::Library;
use cuda_sys::driver::{CUdevResource, CUdevResourceType, CUgreenCtxCreate_flags};
use rustc_hash::FxHashMap;

use super::SPLIT;
use crate::base::error::{Error, ErrorKind, Result, driver};
use crate::base::sync::{Mutex, Rank};
use crate::device::{Device, Local};
use crate::driver::Green;
use crate::track::blocker::{self, DeviceWait};

/// The blocks of a cluster that fit in a group, on a device that has clusters.
const CLUSTER_IN_A_GROUP: usize = 8;
/// The same for multiprocessors that are in no group. They come in pairs.
const CLUSTER_OUTSIDE_GROUPS: usize = 2;

/// The fewest multiprocessors that can be split off together, or those that no such group took.
#[derive(Clone, Copy, Debug)]
struct Group(CUdevResource);

// SAFETY: a `CUdevResource` is a description, whose one pointer we leave null.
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
    /// The multiprocessors that are in no group. There may be none.
    remainder: Group,
}

pub(super) struct GreenContexts {
    finest: Split,
    /// By the indices of their groups.
    made: Mutex<FxHashMap<Range<usize>, Arc<Green>>>,
}

impl Local for GreenContexts {
    fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            finest: split(device, usize::MAX)?,
            made: Mutex::new(Rank::Leaf, FxHashMap::default()),
        })
    }
}

impl GreenContexts {
    /// The multiprocessors of each group, and then of the remainder if there is one.
    pub(super) fn group_sizes(&self) -> Vec<usize> {
        let Split { groups, remainder } = &self.finest;
        let sizes = groups.iter().chain([remainder]).map(Group::multiprocessors);
        sizes.filter(|&size| size > 0).collect()
    }

    /// Makes the green context for a range of [`Self::group_sizes`].
    fn create(&self, device: &Device, range: Range<usize>) -> Result<Arc<Green>> {
        let Split { groups, remainder } = &self.finest;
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

    /// The green context of those groups.
    pub(super) fn get(&self, device: &Device, groups: Range<usize>) -> Result<Arc<Green>> {
        if let Some(green) = self.made.lock().get(&groups) {
            return Ok(green.clone());
        }
        let create = || self.create(device, groups.clone());
        let new = device.with_device_wait(SPLIT, DeviceWait::Load, create)?;
        // If another thread has made one meanwhile, all threads use that one.
        Ok(self.made.lock().entry(groups).or_insert(new).clone())
    }
}

/// Makes a green context, which waits for the whole device.
fn create(device: &Device, groups: &[Group], largest_cluster: usize) -> Result<Arc<Green>> {
    let mut resources = Vec::from_iter(groups.iter().map(|group| group.0));
    let flags = CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM.0 as _;
    let mut description = null_mut();
    let mut raw = null_mut();
    let mut context = null_mut();
    // SAFETY: the groups come from one split of this device, and the outputs are writable.
    unsafe {
        driver!(cuDevResourceGenerateDesc(
            &mut description,
            resources.as_mut_ptr(),
            resources.len() as _
        ))?;
        driver!(cuGreenCtxCreate(&mut raw, description, device.context().handle(), flags))?;
        if let Err(error) = driver!(cuCtxFromGreenCtx(&mut context, raw)) {
            let _ = driver!(cuGreenCtxDestroy(raw));
            return Err(error);
        }
    }
    let multiprocessors = groups.iter().map(Group::multiprocessors).sum();
    // SAFETY: the green context is new, and the primary context takes it next.
    let green = Arc::new(unsafe { Green::new(raw, context, multiprocessors, largest_cluster) });
    device.context().add_green(green.clone());
    blocker::top_up_spare_streams(device.context(), SPLIT);
    Ok(green)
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
