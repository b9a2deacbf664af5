//! What a device is, and its settings.

use cuda_sys::driver::{CUdevice, CUfunc_cache, CUlimit, CUuuid};

use super::Device;
use crate::base::error::{Error, ErrorKind, Result, driver};
use crate::base::limits::{CacheConfig, Limit};
use crate::base::process;
use crate::track::blocker::DeviceWait;

/// A property of a device, under its C name. Any number that the driver knows will do.
pub type DeviceAttribute = cuda_sys::driver::CUdevice_attribute;

/// A property of the link from one device to another, under its C name.
pub type PeerAttribute = cuda_sys::driver::CUdevice_P2PAttribute;

/// A device's memory in bytes, across all processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// Not allocated, nor kept by a pool.
    pub free: usize,
    /// All of it.
    pub total: usize,
}

/// What never changes, read once.
pub(super) struct Identity {
    name: String,
    uuid: [u8; 16],
    compute_capability: (u32, u32),
    holds_work_back: bool,
}

impl Identity {
    pub(super) fn read(device: CUdevice) -> Result<Self> {
        let mut name = [0u8; 256];
        let mut uuid = CUuuid::default();
        // SAFETY: both outputs are writable, `name` for the length given.
        unsafe {
            driver!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as _, device))?;
            driver!(cuDeviceGetUuid_v2(&mut uuid, device))?;
        }
        let major =
            attribute(device, DeviceAttribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor =
            attribute(device, DeviceAttribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        // No attribute names WDDM under WSL too, but it always lacks this.
        let concurrent = DeviceAttribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS;
        Ok(Self {
            holds_work_back: attribute(device, concurrent)? == 0,
            name: String::from_utf8_lossy(name.split(|&byte| byte == 0).next().unwrap_or(&[]))
                .into(),
            uuid: bytemuck::cast(uuid.bytes),
            compute_capability: (major.unsigned_abs(), minor.unsigned_abs()),
        })
    }
}

fn attribute(device: CUdevice, attribute: DeviceAttribute) -> Result<i32> {
    let mut value = 0;
    // SAFETY: `value` is writable.
    unsafe { driver!(cuDeviceGetAttribute(&mut value, attribute, device)) }?;
    Ok(value)
}

impl Device {
    /// The product name, such as `NVIDIA H100 80GB HBM3`.
    #[doc(alias = "cuDeviceGetName")]
    pub fn name(&self) -> &str {
        &self.shared().identity.name
    }

    /// The identifier that `nvidia-smi -L` shows. Unlike the ordinal, it is the same in every process.
    #[doc(alias = "cuDeviceGetUuid")]
    pub fn uuid(&self) -> [u8; 16] {
        self.shared().identity.uuid
    }

    /// Whether the driver may keep queued work from the device until its stream is queried, as
    /// Windows' WDDM does. Whoever waits for a signal from that work would then wait for ever.
    #[inline]
    pub(crate) fn holds_work_back(&self) -> bool {
        self.shared().identity.holds_work_back
    }

    /// Major and minor: `(9, 0)` for an H100.
    #[doc(alias = "cuDeviceComputeCapability")]
    pub fn compute_capability(&self) -> (u32, u32) {
        self.shared().identity.compute_capability
    }

    /// Reads any attribute.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if it is newer than the driver.
    #[doc(
        alias = "cuDeviceGetAttribute",
        alias = "cudaDeviceGetAttribute",
        alias = "cudaGetDeviceProperties"
    )]
    pub fn attribute(&self, which: DeviceAttribute) -> Result<i32> {
        process::check("Device::attribute")?;
        attribute(self.context().handle(), which)
    }

    /// Reads an attribute of the link from this device to `peer`, such as whether it carries atomics.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if `peer` is this device, or the attribute is newer
    /// than the driver.
    #[doc(alias = "cuDeviceGetP2PAttribute", alias = "cudaDeviceGetP2PAttribute")]
    pub fn peer_attribute(&self, peer: &Device, which: PeerAttribute) -> Result<i32> {
        const CALL: &str = "Device::peer_attribute";
        process::check(CALL)?;
        if self == peer {
            let why = format!("device {} has no link to itself; pass another", self.ordinal());
            return Err(Error::invalid(CALL, why));
        }
        let (mut value, from, to) = (0, self.context().handle(), peer.context().handle());
        // SAFETY: `value` is writable.
        unsafe { driver!(cuDeviceGetP2PAttribute(&mut value, which, from, to)) }?;
        Ok(value)
    }

    /// Fails with [`Unsupported`](ErrorKind::Unsupported) unless the device has the capability that
    /// `what` names. Returns the attribute's value.
    pub(crate) fn require(
        &self,
        call: &'static str,
        which: DeviceAttribute,
        what: &str,
    ) -> Result<usize> {
        match usize::try_from(self.capability(which)?) {
            Ok(value @ 1..) => Ok(value),
            _ => {
                let (name, (major, minor)) = (self.name(), self.compute_capability());
                let why = format!("{name}, of compute capability {major}.{minor}, lacks {what}");
                Err(Error::new(ErrorKind::Unsupported, call, why))
            }
        }
    }

    /// Reads a capability. A driver that has never heard of it does not have it.
    pub(crate) fn capability(&self, which: DeviceAttribute) -> Result<i32> {
        match self.attribute(which) {
            Err(error) if error.is(cuda_sys::driver::CUresult::CUDA_ERROR_INVALID_VALUE) => Ok(0),
            value => value,
        }
    }

    /// Free and total memory.
    ///
    /// # Errors
    /// Only [those of any call](crate::Error#errors-of-any-call).
    #[doc(alias = "cuMemGetInfo", alias = "cudaMemGetInfo", alias = "cuDeviceTotalMem")]
    pub fn memory(&self) -> Result<MemoryInfo> {
        let _current = self.context().enter("Device::memory")?;
        let mut info = MemoryInfo { free: 0, total: 0 };
        // SAFETY: both outputs are writable.
        unsafe { driver!(cuMemGetInfo_v2(&mut info.free, &mut info.total)) }?;
        Ok(info)
    }

    /// Reads a limit.
    ///
    /// # Errors
    /// [`UnsupportedLimit`](ErrorKind::UnsupportedLimit) if the device lacks it.
    #[doc(alias = "cuCtxGetLimit")]
    pub fn limit(&self, limit: Limit) -> Result<usize> {
        let _current = self.context().enter("Device::limit")?;
        let mut value = 0;
        // SAFETY: `value` is writable.
        unsafe { driver!(cuCtxGetLimit(&mut value, CUlimit(limit.raw() as _))) }
            .map_err(|error| error.with_detail(format_args!("reading {limit:?}")))?;
        Ok(value)
    }

    /// Sets a limit, and returns what the driver granted, which it may round. It waits for the
    /// device's work. [`Limit`] has the rules.
    ///
    /// # Errors
    /// [`UnsupportedLimit`](ErrorKind::UnsupportedLimit) if the device lacks it,
    /// [`InvalidInput`](ErrorKind::InvalidInput) or [`OutOfMemory`](ErrorKind::OutOfMemory) if the
    /// driver refuses the value, and those of [`Device::synchronize`].
    #[doc(alias = "cuCtxSetLimit")]
    pub fn set_limit(&self, limit: Limit, value: usize) -> Result<usize> {
        // SAFETY: it takes no pointer.
        self.with_device_wait("Device::set_limit", DeviceWait::Reconfigure, || unsafe {
            driver!(cuCtxSetLimit(CUlimit(limit.raw() as _), value))
        })
        .map_err(|error| error.with_detail(format_args!("setting {limit:?} to {value}")))?;
        self.limit(limit)
    }

    /// The preferred split between L1 cache and shared memory.
    ///
    /// # Errors
    /// Only [those of any call](crate::Error#errors-of-any-call).
    #[doc(alias = "cuCtxGetCacheConfig")]
    pub fn cache_config(&self) -> Result<CacheConfig> {
        let _current = self.context().enter("Device::cache_config")?;
        let mut config = CUfunc_cache(0);
        // SAFETY: `config` is writable.
        unsafe { driver!(cuCtxGetCacheConfig(&mut config)) }?;
        Ok(CacheConfig::from_raw(config.0 as _))
    }

    /// Sets the preferred split between L1 cache and shared memory.
    ///
    /// # Errors
    /// Those of [`Device::synchronize`], since the driver waits for the device's work.
    #[doc(alias = "cuCtxSetCacheConfig")]
    pub fn set_cache_config(&self, config: CacheConfig) -> Result<()> {
        let config = CUfunc_cache(config.raw() as _);
        // SAFETY: it takes no pointer.
        self.with_device_wait("Device::set_cache_config", DeviceWait::Reconfigure, || unsafe {
            driver!(cuCtxSetCacheConfig(config))
        })
    }
}
