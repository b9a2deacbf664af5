//! One device's kernels using another's memory.

use cuda_sys::driver::CUresult;

use super::pool::OrderedPool;
use super::virtual_range;
use crate::base::error::{Error, ErrorKind, Result, driver};
use crate::base::process;
use crate::device::Device;
use crate::track::blocker::DeviceWait;

impl Device {
    /// Whether [`Device::enable_peer_access`] can work for this pair. A device is no peer of itself.
    ///
    /// # Errors
    /// Only [those of any call](Error#errors-of-any-call).
    #[doc(alias = "cuDeviceCanAccessPeer")]
    pub fn can_access_peer(&self, peer: &Device) -> Result<bool> {
        process::check("Device::can_access_peer")?;
        let mut can = 0;
        // SAFETY: `can` is writable.
        unsafe {
            driver!(cuDeviceCanAccessPeer(
                &mut can,
                self.context().handle(),
                peer.context().handle()
            ))
        }?;
        Ok(can != 0)
    }

    /// Lets work on this device use `peer`'s buffers, while both are open. [`Stream::copy`] works
    /// without it, but through the host. The driver waits for this device's work.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) unless [`Device::can_access_peer`],
    /// [`WouldDeadlock`](ErrorKind::WouldDeadlock) behind this thread's gate, and
    /// [`Capture`](ErrorKind::Capture) during a capture.
    ///
    /// [`Stream::copy`]: crate::Stream::copy
    #[doc(
        alias = "cuCtxEnablePeerAccess",
        alias = "cudaDeviceEnablePeerAccess",
        alias = "cuMemPoolSetAccess"
    )]
    pub fn enable_peer_access(&self, peer: &Device) -> Result<()> {
        const CALL: &str = "Device::enable_peer_access";
        if !self.can_access_peer(peer)? {
            let why = format!("device {} is no peer of device {}", peer.ordinal(), self.ordinal());
            return Err(Error::new(ErrorKind::Unsupported, CALL, why));
        }
        // SAFETY: both contexts are alive.
        match self.with_device_wait(CALL, DeviceWait::Reconfigure, || unsafe {
            driver!(cuCtxEnablePeerAccess(peer.as_raw(), 0))
        }) {
            Err(error) if error.is(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) => {}
            result => result?,
        }
        let _current = peer.context().enter(CALL)?;
        OrderedPool::allow_peer(peer, self)?;
        virtual_range::allow_peer(peer.context().handle(), self.context().handle())?;
        peer.add_peer(self);
        Ok(())
    }
}
