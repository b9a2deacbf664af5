//! The id by which ranks find each other.

use std::fmt;

use cuda_sys::nccl::{self as sys, ncclUniqueId};

use super::{setup, status};
use crate::base::error::Result;
use crate::base::process;

/// Where the ranks of one communicator meet. One rank makes it, and sends its bytes to the others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[doc(alias = "ncclUniqueId")]
pub struct UniqueId([u8; 128]);

impl UniqueId {
    /// Loads NCCL, and has this process listen for the ranks. It serves for one communicator.
    ///
    /// # Errors
    /// [`LibraryNotFound`](crate::ErrorKind::LibraryNotFound) without libnccl, and
    /// [`Unsupported`](crate::ErrorKind::Unsupported) before NCCL 2.27. If NCCL finds no network to
    /// listen on, [`Error::log`](crate::Error::log) says why.
    #[doc(alias = "ncclGetUniqueId")]
    pub fn new() -> Result<Self> {
        const CALL: &str = "UniqueId::new";
        process::check(CALL)?;
        setup::check_version(CALL)?;
        let mut id = ncclUniqueId::default();
        // SAFETY: `id` is writable.
        status::call("ncclGetUniqueId", || unsafe { sys::ncclGetUniqueId(&mut id) })?;
        Ok(Self(bytemuck::cast(id.internal)))
    }

    /// The id that [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: [u8; 128]) -> Self {
        Self(bytes)
    }

    /// What to send to the other ranks. It holds the address that they connect to.
    pub fn to_bytes(self) -> [u8; 128] {
        self.0
    }

    pub(super) fn raw(self) -> ncclUniqueId {
        ncclUniqueId { internal: bytemuck::cast(self.0) }
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UniqueId").finish_non_exhaustive()
    }
}
