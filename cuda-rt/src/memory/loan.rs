//! An address, with the use that work makes of it.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use cuda_sys::driver::CUdeviceptr;

use super::{View, ViewMut};
use crate::device::{Resource, Use};
use crate::track::Access;

/// A buffer that [`Stream::lend`](crate::Stream::lend) lends or a kernel [reaches](crate::args::Reaching), and what for.
///
/// A reference to a texture, surface or array converts to one too, whose address is its handle.
pub struct Loan<'a> {
    pub(crate) address: CUdeviceptr,
    pub(crate) uses: Use<'a>,
    /// The texture or surface object through which the work gets at `uses`.
    pub(crate) object: Option<&'a Arc<Resource>>,
}

impl<'a> Loan<'a> {
    /// For work that only reads it.
    pub fn read<T: Pod>(view: impl Into<View<'a, T>>) -> Self {
        let region = view.into().region();
        Self { address: region.address, uses: region.read(), object: None }
    }

    /// For work that may write it.
    pub fn write<T: Pod>(view: impl Into<ViewMut<'a, T>>) -> Self {
        let region = view.into().region();
        Self { address: region.address, uses: region.write(), object: None }
    }

    pub(crate) fn all_uses(&self) -> impl Iterator<Item = Use<'a>> + Clone + use<'a> {
        self.object.map(|object| Use::whole(object, Access::Read)).into_iter().chain([self.uses])
    }
}

impl fmt::Debug for Loan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Loan({:?} at {:#x})", self.uses.access, self.address)
    }
}
