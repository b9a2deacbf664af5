//! The bounds of Tile IR bytecode: a header, sections that each state their length, and an end mark.

use cuda_sys::Version;

use super::region::{damaged, region};

pub(super) const MAGIC: &[u8] = b"\x7fTileIR\0";

/// The magic number and the version.
const HEADER_SIZE: u64 = 12;
/// In a section's first byte: an alignment follows the length.
const ALIGNED: u8 = 0x80;
const END: u8 = 0;

/// Checks that every section lies inside `bytes`, and that a driver of this version loads Tile IR.
pub(super) fn check(bytes: &[u8], driver: Option<Version>) -> Result<(), String> {
    let mut cursor = Cursor { bytes, at: 0 };
    cursor.take(HEADER_SIZE)?;
    while let &[id] = cursor.take(1)?
        && id != END
    {
        let len = cursor.varint()?;
        if id & ALIGNED != 0 {
            let alignment = cursor.varint()?;
            if !alignment.is_power_of_two() {
                return Err(damaged(format!("a section of the Tile IR is aligned to {alignment}")));
            }
            cursor.take(cursor.at.wrapping_neg() % alignment)?;
        }
        cursor.take(len)?;
    }
    match driver {
        Some(driver) if driver < Version::new(13, 1) => Err(format!(
            "it is Tile IR, which needs a CUDA 13.1 driver, and this one is CUDA {driver}; \
             update the driver, or make a cubin of it with `tileiras`"
        )),
        _ => Ok(()),
    }
}

struct Cursor<'a> {
    bytes: &'a [u8],
    at: u64,
}

impl<'a> Cursor<'a> {
    fn take(&mut self, len: u64) -> Result<&'a [u8], String> {
        let taken = region(self.bytes, self.at, len, "a part of the Tile IR")?;
        self.at += len;
        Ok(taken)
    }

    /// An unsigned LEB128 number.
    fn varint(&mut self) -> Result<u64, String> {
        let mut value = 0;
        for shift in (0..63).step_by(7) {
            let byte = self.take(1)?[0];
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(damaged("a number in the Tile IR does not end"))
    }
}
