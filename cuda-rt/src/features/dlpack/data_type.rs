//! The type of a tensor's elements.

use std::fmt;

/// The type of a tensor's elements, as DLPack describes it.
///
/// It is given beside the Rust type, so that any `Pod` of the right size, such as `half::bf16` or
/// `u16`, can carry it.
///
/// ```
/// use cuda_rt::dlpack::DataType;
///
/// assert_eq!(DataType::BF16.to_string(), "bfloat16");
/// assert_eq!(DataType { lanes: 4, ..DataType::F32 }.to_string(), "float32x4");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "DLDataType")]
#[repr(C)]
pub struct DataType {
    /// A `DLDataTypeCode`.
    pub code: u8,
    /// The bits in one lane.
    pub bits: u8,
    /// The lanes in one element: 1, unless it is a vector.
    pub lanes: u16,
}

macro_rules! scalars {
    ($($name:ident = $code:literal, $bits:literal, $what:literal;)*) => {
        impl DataType {
            $(#[doc = $what] pub const $name: Self = Self { code: $code, bits: $bits, lanes: 1 };)*
        }
    };
}

scalars! {
    I8 = 0, 8, "`i8`.";
    I16 = 0, 16, "`i16`.";
    I32 = 0, 32, "`i32`.";
    I64 = 0, 64, "`i64`.";
    U8 = 1, 8, "`u8`.";
    U16 = 1, 16, "`u16`.";
    U32 = 1, 32, "`u32`.";
    U64 = 1, 64, "`u64`.";
    F16 = 2, 16, "IEEE half precision.";
    F32 = 2, 32, "`f32`.";
    F64 = 2, 64, "`f64`.";
    BF16 = 4, 16, "The upper half of an `f32`.";
    BOOL = 6, 8, "A truth value in a byte, which `u8` can carry.";
}

impl DataType {
    /// The bytes in one element, if that is a whole number.
    pub(super) fn size(self) -> Option<usize> {
        let bits = usize::from(self.bits) * usize::from(self.lanes);
        (bits != 0 && bits.is_multiple_of(8)).then_some(bits / 8)
    }

    /// Checks that one element is exactly one `T`.
    pub(super) fn fits<T>(self) -> Result<(), String> {
        let size = size_of::<T>();
        if self.size() != Some(size) {
            let name = std::any::type_name::<T>();
            return Err(format!("`{name}` has {size} bytes, so it is not one element of {self}"));
        }
        Ok(())
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = ["int", "uint", "float", "handle", "bfloat", "complex", "bool"];
        match names.get(usize::from(self.code)) {
            Some(name) => write!(f, "{name}{}", self.bits)?,
            None => write!(f, "code{}_{}", self.code, self.bits)?,
        }
        if self.lanes != 1 {
            write!(f, "x{}", self.lanes)?;
        }
        Ok(())
    }
}
