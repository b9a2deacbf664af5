//! Gets NVRTC for the quickstart, on a Linux machine that may have nothing but Rust and a driver.
//!
//! pip comes first, since it knows the user's mirror and proxy. Without pip, the same release comes
//! from NVIDIA's own archive.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use xshell::{Shell, cmd};

use super::{Purpose, fetch_where, has_pip, toolkit_folder};
use crate::headers::Version;
use crate::support::cache;

/// This release serves every supported driver and GPU.
const VERSION: Version = Version { major: 12, minor: 9 };
const RELEASE: &str = "12.9.86";
const LIBRARY: &str = "lib/libnvrtc.so.12";

/// Fetches NVRTC unless it is there already, and returns its path.
pub fn fetch() -> Result<PathBuf> {
    if has_pip() {
        fetch_where(|pin| {
            pin.purpose == Purpose::Libraries
                && pin.package.contains("nvrtc")
                && pin.version == VERSION
        })?;
        return Ok(toolkit_folder(VERSION).join(LIBRARY));
    }
    let folder = cache().join(format!("nvrtc-{RELEASE}"));
    if !folder.exists() {
        let archive = Archive::for_this_machine()?;
        eprintln!("fetching {}", archive.url);
        archive
            .unpack_as(&folder)
            .context("could not fetch NVRTC; with pip on PATH, that is used")?;
    }
    Ok(folder.join(LIBRARY))
}

/// A tar file whose contents are all in one folder.
struct Archive {
    url: String,
    sha256: String,
}

impl Archive {
    fn for_this_machine() -> Result<Self> {
        let (platform, sha256) = match std::env::consts::ARCH {
            "x86_64" => {
                ("linux-x86_64", "82913658363892dbc0f2638b070476234476e06e084fed60db861cb7e161a6af")
            }
            "aarch64" => {
                ("linux-sbsa", "fb2d50c791465f333fc2236d2419170cf7a7886f48dd9b967a10f8233c686029")
            }
            other => bail!("NVIDIA has no NVRTC {RELEASE} for {other}"),
        };
        let folder = "https://developer.download.nvidia.com/compute/cuda/redist/cuda_nvrtc";
        let url = format!("{folder}/{platform}/cuda_nvrtc-{platform}-{RELEASE}-archive.tar.xz");
        Ok(Self { url, sha256: sha256.to_owned() })
    }

    /// `folder` appears whole or not at all.
    fn unpack_as(&self, folder: &Path) -> Result<()> {
        let Self { url, sha256 } = self;
        let sh = Shell::new()?;
        let partial = folder.with_extension("partial");
        sh.remove_path(&partial)?;
        sh.change_dir(sh.create_dir(&partial)?);
        cmd!(sh, "curl --fail --location --progress-bar --output archive {url}").quiet().run()?;
        let found = cmd!(sh, "sha256sum archive").read()?;
        ensure!(found.starts_with(sha256), "the download's SHA-256 is not {sha256}");
        cmd!(sh, "tar --extract --strip-components=1 --file archive").quiet().run()?;
        sh.remove_path("archive")?;
        Ok(std::fs::rename(&partial, folder)?)
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn an_archive_is_unpacked_only_if_its_hash_is_right() -> Result<()> {
        let sh = Shell::new()?;
        let scratch = sh.create_temp_dir()?;
        sh.change_dir(scratch.path());
        sh.write_file(format!("top/{LIBRARY}"), "code")?;
        cmd!(sh, "tar --create --xz --file top.tar.xz top").quiet().run()?;
        let url = format!("file://{}/top.tar.xz", scratch.path().display());
        let folder = scratch.path().join("nvrtc-1.2.3");

        let wrong = Archive { url: url.clone(), sha256: "0".repeat(64) };
        assert!(wrong.unpack_as(&folder).unwrap_err().to_string().contains("SHA-256"));
        assert!(!folder.exists());

        let sha256 = cmd!(sh, "sha256sum top.tar.xz").read()?[..64].to_owned();
        Archive { url, sha256 }.unpack_as(&folder)?;
        assert_eq!(sh.read_file(folder.join(LIBRARY))?, "code");
        assert_eq!(sh.read_dir(&folder)?.len(), 1);
        Ok(())
    }
}
