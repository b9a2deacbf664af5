//! Choosing the architecture to compile for.

use super::{COMPILE, raw};
use crate::base::error::{Error, ErrorKind, Result};
use crate::device::Device;

/// The first architecture with a target of its own, `sm_90a`.
pub(super) const FIRST_SPECIFIC: u32 = 90;

/// What [`Program::compile`](super::Program::compile) compiles for.
///
/// | Made from | Gives |
/// |---|---|
/// | `&Device` | A cubin for it. If it is newer than NVRTC, PTX for the nearest older architecture |
/// | [`Target::arch_specific`] | The same, with the instructions that only its architecture has |
/// | `"sm_90"`, `"sm_90a"`, `"sm_100f"` | A cubin |
/// | `"compute_80"`, `"compute_90a"` | PTX, which needs a driver at least as new as NVRTC |
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target(Choice);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Choice {
    Named(String),
    /// A device's compute capability, written as NVRTC does: 90 for 9.0.
    Capability(u32),
    /// The same, for its architecture-specific target.
    Specific(u32),
}

impl From<&str> for Target {
    fn from(architecture: &str) -> Self {
        Self(Choice::Named(architecture.into()))
    }
}

impl From<&Device> for Target {
    fn from(device: &Device) -> Self {
        Self(Choice::Capability(capability(device)))
    }
}

fn capability(device: &Device) -> u32 {
    let (major, minor) = device.compute_capability();
    major.saturating_mul(10).saturating_add(minor)
}

impl Target {
    /// The device's architecture-specific target, such as `sm_90a` for an H100, which `wgmma` and
    /// `setmaxnreg` need. The cubin runs on no other architecture.
    ///
    /// For a device before compute capability 9.0, or one that is newer than NVRTC, this is the same
    /// as `&device`.
    #[doc(alias = "sm_90a")]
    pub fn arch_specific(device: &Device) -> Self {
        Self(Choice::Specific(capability(device)))
    }

    /// The name of the cubin's architecture, whatever NVRTC knows.
    #[cfg(feature = "link")]
    pub(super) fn name(&self) -> String {
        match self.0 {
            Choice::Named(ref name) => name.clone(),
            Choice::Specific(number) if number >= FIRST_SPECIFIC => format!("sm_{number}a"),
            Choice::Capability(number) | Choice::Specific(number) => format!("sm_{number}"),
        }
    }

    /// The name of an architecture that this NVRTC knows.
    pub(super) fn architecture(&self) -> Result<String> {
        let known = raw::architectures()?;
        match &self.0 {
            Choice::Named(name) => named(name, &known),
            Choice::Capability(capability) => nearest(*capability, &known),
            Choice::Specific(capability) => specific(*capability, &known),
        }
    }
}

fn named(name: &str, known: &[u32]) -> Result<String> {
    let number = name.strip_prefix("sm_").or(name.strip_prefix("compute_"));
    let number = number.map(|rest| rest.trim_end_matches(|c: char| c.is_ascii_lowercase()));
    match number.and_then(|number| number.parse().ok()) {
        Some(number) if known.contains(&number) => Ok(name.into()),
        Some(_) => Err(unsupported(name, known)),
        None => {
            let message = format!(
                "{name:?} is not an architecture; write \"sm_90\" for a cubin, \
                 or \"compute_90\" for PTX"
            );
            Err(Error::invalid(COMPILE, message))
        }
    }
}

/// A driver that runs a device which NVRTC does not know is newer than NVRTC, and so takes NVRTC's PTX.
fn nearest(capability: u32, known: &[u32]) -> Result<String> {
    match known.iter().filter(|&&number| number <= capability).max() {
        Some(&exact) if exact == capability => Ok(format!("sm_{exact}")),
        Some(older) => Ok(format!("compute_{older}")),
        None => Err(unsupported(&format!("this sm_{capability} device"), known)),
    }
}

fn specific(capability: u32, known: &[u32]) -> Result<String> {
    if capability >= FIRST_SPECIFIC && known.contains(&capability) {
        return Ok(format!("sm_{capability}a"));
    }
    nearest(capability, known)
}

fn unsupported(what: &str, known: &[u32]) -> Error {
    let message = format!(
        "this NVRTC cannot compile for {what}, only for {known:?}; \
         set CUDA_SYS_NVRTC to the library of a toolkit that can"
    );
    Error::new(ErrorKind::Unsupported, COMPILE, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    const KNOWN: [u32; 4] = [75, 80, 86, 90];

    #[test]
    fn a_known_device_gets_a_cubin_and_a_newer_one_ptx() {
        let chosen = [86, 89, 120].map(|capability| nearest(capability, &KNOWN).unwrap());
        assert_eq!(chosen, ["sm_86", "compute_86", "compute_90"]);
    }

    #[test]
    fn only_a_known_device_from_hopper_on_has_a_specific_target() {
        let chosen = [86, 90, 120].map(|capability| specific(capability, &KNOWN).unwrap());
        assert_eq!(chosen, ["sm_86", "sm_90a", "compute_90"]);
    }

    #[test]
    fn a_device_that_nvrtc_has_dropped_is_unsupported() {
        let error = nearest(70, &KNOWN).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("sm_70"), "{error}");
    }
}
