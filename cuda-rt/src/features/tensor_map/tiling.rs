//! A tensor's layout and its tile, and checking them against a view.

use cuda_sys::driver::{
    CUtensorMapDataType as RawElement, CUtensorMapFloatOOBfill as RawFill,
    CUtensorMapL2promotion as RawPromotion, CUtensorMapSwizzle as RawSwizzle,
};
use smallvec::{SmallVec, smallvec};

use super::CALL;
use crate::base::error::{Error, Result};

const MOST_DIMENSIONS: usize = 5;
const LARGEST_SIZE: u64 = 1 << 31;
const LARGEST_STRIDE_BYTES: u64 = (1 << 40) - 1;
const LARGEST_TILE: usize = 256;
const LARGEST_STEP: usize = 8;
/// Addresses, strides and the rows of a tile are multiples of this.
const GRANULE_BYTES: usize = 16;

type Sizes = SmallVec<[usize; MOST_DIMENSIONS]>;

/// The type of a tensor's elements, which decides how a store reduces. Any `Pod` of its size can
/// carry it, and 8-bit floats go as `U8`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "CUtensorMapDataType")]
#[allow(missing_docs, reason = "each is the number type of its name")]
pub enum Element {
    U8,
    U16,
    U32,
    I32,
    U64,
    I64,
    F16,
    BF16,
    F32,
    /// An `f32` in the buffer, which a load rounds to TensorFloat-32.
    TF32,
    F64,
}

impl Element {
    fn raw_and_bytes(self) -> (RawElement, usize) {
        match self {
            Self::U8 => (RawElement::CU_TENSOR_MAP_DATA_TYPE_UINT8, 1),
            Self::U16 => (RawElement::CU_TENSOR_MAP_DATA_TYPE_UINT16, 2),
            Self::U32 => (RawElement::CU_TENSOR_MAP_DATA_TYPE_UINT32, 4),
            Self::I32 => (RawElement::CU_TENSOR_MAP_DATA_TYPE_INT32, 4),
            Self::U64 => (RawElement::CU_TENSOR_MAP_DATA_TYPE_UINT64, 8),
            Self::I64 => (RawElement::CU_TENSOR_MAP_DATA_TYPE_INT64, 8),
            Self::F16 => (RawElement::CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2),
            Self::BF16 => (RawElement::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2),
            Self::F32 => (RawElement::CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 4),
            Self::TF32 => (RawElement::CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, 4),
            Self::F64 => (RawElement::CU_TENSOR_MAP_DATA_TYPE_FLOAT64, 8),
        }
    }

    fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::TF32 | Self::F64)
    }
}

/// The span within which a tile's 16-byte pieces are shuffled in shared memory, against bank
/// conflicts. A row of the tile must fit in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "CUtensorMapSwizzle")]
#[allow(missing_docs, reason = "each is a size")]
pub enum Swizzle {
    Bytes32,
    Bytes64,
    Bytes128,
}

/// How much the L2 cache fetches at once for a load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "CUtensorMapL2promotion")]
#[allow(missing_docs, reason = "each is a size")]
pub enum L2Promotion {
    Bytes64,
    Bytes128,
    Bytes256,
}

/// A tensor of 1 to 5 dimensions, and the tile that one bulk copy moves.
///
/// All numbers count elements. The innermost dimension comes first, as in a kernel's coordinates, so
/// a row-major matrix is `[columns, rows]`.
///
/// ```
/// use cuda_rt::tensor_map::{Element, Tiling};
///
/// // The first 100 columns of a matrix that has 128.
/// let tiling = Tiling::new(Element::BF16, &[100, 4096], &[64, 64]).strides(&[128]);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Tiling {
    element: Element,
    sizes: Sizes,
    tile: Sizes,
    strides: Option<Sizes>,
    steps: Option<Sizes>,
    swizzle: Option<Swizzle>,
    l2_promotion: Option<L2Promotion>,
    fills_with_nan: bool,
}

/// A [`Tiling`] that fits its view, in the driver's types.
pub(super) struct Checked {
    pub(super) element: RawElement,
    pub(super) rank: u32,
    pub(super) sizes: [u64; MOST_DIMENSIONS],
    pub(super) byte_strides: [u64; MOST_DIMENSIONS],
    pub(super) tile: [u32; MOST_DIMENSIONS],
    pub(super) steps: [u32; MOST_DIMENSIONS],
    pub(super) swizzle: RawSwizzle,
    pub(super) l2_promotion: RawPromotion,
    pub(super) fill: RawFill,
    /// From the first element to the end of the last one's granule.
    pub(super) spanned_bytes: usize,
}

impl Tiling {
    /// A tensor with no gaps. Each size is from 1 to 2³¹, and each of the tile's from 1 to 256. A row
    /// of the tile, and each stride, must be a multiple of 16 bytes.
    pub fn new(element: Element, sizes: &[usize], tile: &[usize]) -> Self {
        Self {
            element,
            sizes: sizes.into(),
            tile: tile.into(),
            strides: None,
            steps: None,
            swizzle: None,
            l2_promotion: None,
            fills_with_nan: false,
        }
    }

    /// Sets the stride of each dimension but the innermost, whose elements are always adjacent.
    #[doc(alias = "globalStrides")]
    pub fn strides(self, strides: &[usize]) -> Self {
        Self { strides: Some(strides.into()), ..self }
    }

    /// Sets a step, from 1 to 8, for each dimension but the innermost. With 2, a copy moves every other
    /// row of the tile.
    #[doc(alias = "elementStrides")]
    pub fn steps(self, steps: &[usize]) -> Self {
        Self { steps: Some(steps.into()), ..self }
    }

    /// Shuffles the tile in shared memory.
    pub fn swizzle(self, swizzle: Swizzle) -> Self {
        Self { swizzle: Some(swizzle), ..self }
    }

    /// Widens the fetches of the L2 cache.
    pub fn l2_promotion(self, promotion: L2Promotion) -> Self {
        Self { l2_promotion: Some(promotion), ..self }
    }

    /// Loads floats from outside the tensor as a NaN that tensor cores take for 0, instead of as 0.
    #[doc(alias = "CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA")]
    pub fn fill_with_nan(self) -> Self {
        Self { fills_with_nan: true, ..self }
    }

    /// Checks the tiling against a view at `address`. The driver checks neither the address nor the extent.
    pub(super) fn check(
        &self,
        address: u64,
        view_bytes: usize,
        element_bytes: usize,
    ) -> Result<Checked> {
        self.try_check(address, view_bytes, element_bytes).map_err(|why| Error::invalid(CALL, why))
    }

    fn try_check(
        &self,
        address: u64,
        view_bytes: usize,
        element_bytes: usize,
    ) -> Result<Checked, String> {
        let Self { element, sizes, tile, .. } = self;
        let (raw_element, bytes) = element.raw_and_bytes();
        let rank = sizes.len();
        if element_bytes != bytes {
            return Err(format!(
                "{element:?} has {bytes} bytes, and the view's elements {element_bytes}; cast it"
            ));
        }
        if self.fills_with_nan && !element.is_float() {
            return Err(format!("{element:?} has no NaN to fill with"));
        }
        if !(1..=MOST_DIMENSIONS).contains(&rank) {
            return Err(format!("a tensor has 1 to {MOST_DIMENSIONS} dimensions, and not {rank}"));
        }
        check_each("sizes", sizes, rank, LARGEST_SIZE)?;
        check_each("tile's sizes", tile, rank, LARGEST_TILE as u64)?;
        let steps = self.steps.clone().unwrap_or_else(|| smallvec![1; rank - 1]);
        check_each("steps", &steps, rank - 1, LARGEST_STEP as u64)?;
        let swizzle = self.check_tile_row(tile[0] * bytes)?;
        let strides = self.check_strides(bytes)?;
        if !address.is_multiple_of(GRANULE_BYTES as u64) {
            return Err(format!(
                "the view starts at {address:#x}, which is not aligned to {GRANULE_BYTES} bytes"
            ));
        }
        let outer = sizes[1..]
            .iter()
            .zip(&strides)
            .map(|(&size, &stride)| (size as u128 - 1) * stride as u128);
        // A store writes whole granules, also at the end of a row.
        let row = (sizes[0] as u128).next_multiple_of((GRANULE_BYTES / bytes) as u128);
        let spanned = outer.sum::<u128>() + row;
        let len = view_bytes / bytes;
        if spanned > len as u128 {
            return Err(format!(
                "sizes {sizes:?} with strides {strides:?} span {spanned} elements in rows of whole {GRANULE_BYTES}-byte pieces, and the view has {len}"
            ));
        }
        Ok(Checked {
            element: raw_element,
            rank: rank as u32,
            sizes: padded(sizes.iter().map(|&size| size as u64)),
            byte_strides: padded(strides.iter().map(|&stride| (stride * bytes) as u64)),
            tile: padded(tile.iter().map(|&size| size as u32)),
            steps: padded([1].iter().chain(&steps).map(|&step| step as u32)),
            swizzle,
            l2_promotion: match self.l2_promotion {
                None => RawPromotion::CU_TENSOR_MAP_L2_PROMOTION_NONE,
                Some(L2Promotion::Bytes64) => RawPromotion::CU_TENSOR_MAP_L2_PROMOTION_L2_64B,
                Some(L2Promotion::Bytes128) => RawPromotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                Some(L2Promotion::Bytes256) => RawPromotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            },
            fill: if self.fills_with_nan {
                RawFill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA
            } else {
                RawFill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
            },
            spanned_bytes: spanned as usize * bytes,
        })
    }

    /// Checks a row of the tile against the swizzle, and returns the swizzle in the driver's type.
    fn check_tile_row(&self, bytes: usize) -> Result<RawSwizzle, String> {
        let (raw, span) = match self.swizzle {
            None => (RawSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE, usize::MAX),
            Some(Swizzle::Bytes32) => (RawSwizzle::CU_TENSOR_MAP_SWIZZLE_32B, 32),
            Some(Swizzle::Bytes64) => (RawSwizzle::CU_TENSOR_MAP_SWIZZLE_64B, 64),
            Some(Swizzle::Bytes128) => (RawSwizzle::CU_TENSOR_MAP_SWIZZLE_128B, 128),
        };
        if !bytes.is_multiple_of(GRANULE_BYTES) {
            Err(format!(
                "a row of the tile has {bytes} bytes, which is no multiple of {GRANULE_BYTES}"
            ))
        } else if bytes > span {
            Err(format!("a row of the tile has {bytes} bytes, and the swizzle allows {span}"))
        } else {
            Ok(raw)
        }
    }

    /// Returns the strides that were set, or else those of a tensor with no gaps.
    fn check_strides(&self, element_bytes: usize) -> Result<Sizes, String> {
        let inner = &self.sizes[..self.sizes.len() - 1];
        let strides = self.strides.clone().unwrap_or_else(|| {
            let product = |count| inner[..count].iter().copied().fold(1, usize::saturating_mul);
            (1..=inner.len()).map(product).collect()
        });
        check_each("strides", &strides, inner.len(), LARGEST_STRIDE_BYTES / element_bytes as u64)?;
        let step = GRANULE_BYTES / element_bytes;
        if !strides.iter().all(|stride| stride.is_multiple_of(step)) {
            return Err(format!(
                "the strides {strides:?} must be multiples of {step} elements; pad the rows"
            ));
        }
        Ok(strides)
    }
}

/// Requires `count` numbers, each from 1 to `most`.
fn check_each(what: &str, numbers: &[usize], count: usize, most: u64) -> Result<(), String> {
    if numbers.len() != count {
        Err(format!("there are {} {what}, and should be {count}", numbers.len()))
    } else if numbers.iter().any(|&number| !(1..=most).contains(&(number as u64))) {
        Err(format!("the {what} {numbers:?} must each be from 1 to {most}"))
    } else {
        Ok(())
    }
}

fn padded<T: Default>(mut numbers: impl Iterator<Item = T>) -> [T; MOST_DIMENSIONS] {
    std::array::from_fn(|_| numbers.next().unwrap_or_default())
}
