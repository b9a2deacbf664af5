//! The names that an image defines and needs.

/// What was learnt of an image's names while checking it.
#[derive(Debug, Default)]
pub(crate) struct Symbols {
    /// `None` where only the driver can tell: in a fatbin, or in Tile IR.
    pub(crate) kernels: Option<Names>,
    /// The functions and variables that a cubin expects a linker to supply.
    pub(crate) undefined: Names,
    /// The names that a cubin or PTX defines for others, and not weakly.
    pub(crate) exported: Names,
    /// The trailer that followed the image, for `cuda_sys::signatures::find`. Empty if none did.
    pub(crate) signatures: String,
}

impl Symbols {
    /// Whether the image is known to have kernels, and none with this symbol.
    pub(crate) fn has_only_other_kernels(&self, symbol: &str) -> bool {
        let Some(kernels) = &self.kernels else { return false };
        kernels.iter().next().is_some() && kernels.iter().all(|kernel| kernel != symbol)
    }
}

/// A list of names, kept in one allocation so that it is no larger than the image's own.
#[derive(Debug, Default)]
pub(crate) struct Names(String);

impl Names {
    pub(crate) fn push(&mut self, name: &[u8]) -> Result<(), String> {
        let name = String::from_utf8_lossy(name);
        self.0.try_reserve(name.len() + 1).map_err(|why| why.to_string())?;
        self.0.extend([&*name, "\0"]);
        Ok(())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.split_terminator('\0')
    }
}
