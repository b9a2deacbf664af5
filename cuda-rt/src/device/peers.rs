//! Which devices may use each other's memory.

use super::Device;
use crate::base::error::{Error, Result};
use crate::base::process;

impl Device {
    /// Notes that work on `user` can now address this device's memory.
    pub(crate) fn add_peer(&self, user: &Device) {
        let mut peers = self.shared().peers.lock();
        peers.retain(|known| known.is_open() && !known.is(user.context()));
        peers.push(user.context().id());
    }
}

/// Whether work on `user` can address memory of `owner`.
pub(crate) fn can_reach(user: &Device, owner: &Device) -> bool {
    user == owner || owner.shared().peers.lock().iter().any(|peer| peer.is(user.context()))
}

/// Fails unless [`can_reach`].
#[inline]
pub(crate) fn check_reach(call: &'static str, user: &Device, owner: &Device) -> Result<()> {
    if user == owner { Ok(()) } else { check_peer(call, user, owner) }
}

#[cold]
fn check_peer(call: &'static str, user: &Device, owner: &Device) -> Result<()> {
    process::check(call)?;
    if can_reach(user, owner) {
        return Ok(());
    }
    let (user, owner) = (user.ordinal(), owner.ordinal());
    let why = format!(
        "the memory is on device {owner} and the stream on device {user}; copy it, or enable peer access"
    );
    Err(Error::invalid(call, why))
}
