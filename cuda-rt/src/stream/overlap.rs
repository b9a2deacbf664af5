//! Refusing work whose output shares a byte with another of its operands. No FFI here.
//!
//! The borrow checker keeps `&mut` apart from `&`, but a `SharedBuffer` is written through `&`. The
//! device's threads run in no order, so such work is right while it is small and wrong when it grows.
//!
//! `submit` calls [`check_uses`] for every operation, unless `Operation::may_overlap` is set. A use
//! covers the gaps between rows too. So an operation on strided data calls [`check`] with its exact
//! shapes instead, and sets that flag. Rows that interleave and share no byte then stay legal.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::base::error::{Error, Result};
use crate::device::Use;
use crate::track::Access;

/// The bytes that an operation reads or writes through one of its arguments.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operand {
    /// For errors, such as "the destination".
    name: &'static str,
    access: Access,
    start: u64,
    /// The bytes in one row.
    width: u64,
    /// The rows of a matrix, and the matrices of a batch.
    dimensions: [Dimension; 2],
}

/// `count` things that start `stride` bytes apart.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dimension {
    pub(crate) count: usize,
    pub(crate) stride: usize,
}

impl Dimension {
    pub(crate) const ONE: Self = Self { count: 1, stride: 0 };

    /// From the start of the first thing to the start of the last.
    fn reach(self) -> u64 {
        self.count.saturating_sub(1) as u64 * self.stride as u64
    }
}

impl Operand {
    /// One row of `width` bytes.
    #[inline]
    pub(crate) fn new(name: &'static str, access: Access, start: u64, width: u64) -> Self {
        Self { name, access, start, width, dimensions: [Dimension::ONE; 2] }
    }

    /// Narrows the operand to a `batch` of matrices, each with `rows` of `width` bytes. The caller has
    /// checked that they lie within the region.
    #[inline]
    pub(crate) fn strided(self, width: usize, rows: Dimension, batch: Dimension) -> Self {
        Self { width: width as u64, dimensions: [rows, batch], ..self }
    }

    #[inline]
    fn is_empty(&self) -> bool {
        self.width == 0 || self.dimensions.iter().any(|dimension| dimension.count == 0)
    }

    /// The address after the last byte. The operand is not empty.
    #[inline]
    fn end(&self) -> u64 {
        let [rows, batch] = self.dimensions;
        self.start + batch.reach() + rows.reach() + self.width
    }

    /// Neither operand is empty.
    ///
    /// A row of `self` starts at `self.start + i * stride`, summed over its dimensions. A row of `other`
    /// is counted back from its last row, so that its strides have the same sign. The two rows share a
    /// byte if the sum of all four products lies in one range.
    fn shares_a_byte_with(&self, other: &Self) -> bool {
        let least = i128::from(other.end() - other.width) - i128::from(self.start + self.width - 1);
        let most = i128::from(other.end() - 1) - i128::from(self.start);
        let mut dimensions = SmallVec::<[Dimension; 4]>::new();
        for dimension in self.dimensions.into_iter().chain(other.dimensions) {
            if dimension.reach() == 0 {
                continue;
            }
            match dimensions.iter_mut().find(|known| known.stride == dimension.stride) {
                Some(known) => known.count += dimension.count - 1,
                None => dimensions.push(dimension),
            }
        }
        dimensions.sort_unstable_by_key(|dimension| dimension.stride);
        has_offset_within(&dimensions, least, most)
    }
}

/// Whether some choice of one index in each dimension gives an offset from `least` to `most`.
///
/// The dimensions are sorted by stride. Of the largest, only those indices are tried from which the
/// others can reach the range. So matrices with equal strides take a few steps, whatever their size.
fn has_offset_within(dimensions: &[Dimension], least: i128, most: i128) -> bool {
    let Some((largest, others)) = dimensions.split_last() else {
        return least <= 0 && 0 <= most;
    };
    let stride = largest.stride as i128;
    let reach_of_others: i128 = others.iter().map(|other| i128::from(other.reach())).sum();
    let first = (least - reach_of_others + stride - 1).div_euclid(stride).max(0);
    let last = most.div_euclid(stride).min(largest.count as i128 - 1);
    (first..=last)
        .any(|index| has_offset_within(others, least - index * stride, most - index * stride))
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.end() {
            u64::MAX => write!(f, "{} (the whole buffer)", self.name),
            end => write!(f, "{} (addresses {:#x}..{end:#x})", self.name, self.start),
        }
    }
}

/// Fails if an output shares a byte with any other operand. It reorders `operands`.
pub(crate) fn check(call: &'static str, operands: &mut [Operand]) -> Result<()> {
    operands.sort_unstable_by_key(|operand| operand.start);
    // The earlier operands that may reach as far as the next one.
    let mut outputs = SmallVec::<[&Operand; 8]>::new();
    let mut inputs = SmallVec::<[&Operand; 8]>::new();
    for operand in operands.iter().filter(|operand| !operand.is_empty()) {
        check_against(call, operand, &mut outputs)?;
        if operand.access == Access::Write {
            check_against(call, operand, &mut inputs)?;
            outputs.push(operand);
        } else {
            inputs.push(operand);
        }
    }
    Ok(())
}

/// Also removes from `earlier` the operands that end before `operand` starts.
fn check_against(
    call: &'static str,
    operand: &Operand,
    earlier: &mut SmallVec<[&Operand; 8]>,
) -> Result<()> {
    earlier.retain(|other| other.end() > operand.start);
    if let Some(other) = earlier.iter().find(|other| operand.shares_a_byte_with(other)) {
        let why = format!("{other} and {operand} overlap; write to another buffer, or copy first");
        return Err(Error::invalid(call, why));
    }
    Ok(())
}

/// Like [`check`], for the uses of one operation.
pub(crate) fn check_uses(call: &'static str, uses: &[Use<'_>]) -> Result<()> {
    let mut uses = SmallVec::<[Use<'_>; 16]>::from_slice(uses);
    uses.sort_unstable_by_key(|used| Arc::as_ptr(used.resource));
    let by_resource = uses.chunk_by(|a, b| Arc::ptr_eq(a.resource, b.resource));
    for uses_of_one in by_resource.filter(|uses| uses.len() > 1) {
        let mut operands = Vec::from_iter(uses_of_one.iter().filter_map(operand_of));
        check(call, &mut operands)?;
    }
    Ok(())
}

fn operand_of(used: &Use<'_>) -> Option<Operand> {
    let access = used.access_to_data()?;
    let name = match access {
        Access::Read => "an input",
        Access::Write => "an output",
    };
    Some(Operand::new(name, access, used.range.start, used.range.end - used.range.start))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn random_operand(random: &mut fastrand::Rng) -> Operand {
        let access = if random.u8(..3) == 0 { Access::Write } else { Access::Read };
        let mut dimension = || Dimension { count: random.usize(..5), stride: random.usize(..24) };
        let rows = dimension();
        let batch = dimension();
        Operand::new("it", access, random.u64(..100), 0).strided(random.usize(..4), rows, batch)
    }

    fn addresses(operand: &Operand) -> HashSet<u64> {
        let [rows, batch] = operand.dimensions;
        let mut all = HashSet::new();
        for matrix in 0..batch.count {
            for row in 0..rows.count {
                let start = operand.start + (matrix * batch.stride + row * rows.stride) as u64;
                all.extend(start..start + operand.width);
            }
        }
        all
    }

    #[test]
    fn the_verdict_agrees_with_a_list_of_every_byte() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut refusals = 0;
        for _ in 0..20_000 {
            let mut operands = [(); 3].map(|()| random_operand(&mut random));
            let bytes = operands.each_ref().map(addresses);
            let conflicts = |[a, b]: [usize; 2]| {
                let is_written = [a, b].iter().any(|&at| operands[at].access == Access::Write);
                is_written && !bytes[a].is_disjoint(&bytes[b])
            };
            let overlaps = [[0, 1], [0, 2], [1, 2]].into_iter().any(conflicts);
            assert_eq!(check("", &mut operands).is_err(), overlaps, "{operands:?}");
            refusals += usize::from(overlaps);
        }
        assert!(refusals > 500, "only {refusals} cases overlapped");
    }

    /// A search of every row would not end within any test's time.
    #[test]
    fn huge_interleaved_batches_are_judged_without_visiting_their_rows() {
        let heads = Dimension { count: 1 << 12, stride: 64 };
        let tokens = Dimension { count: 1 << 40, stride: 1 << 19 };
        let at = |access, start| Operand::new("it", access, start, 0).strided(64, tokens, heads);
        assert!(check("", &mut [at(Access::Write, 0), at(Access::Read, 1 << 18)]).is_ok());
        assert!(check("", &mut [at(Access::Write, 0), at(Access::Read, (1 << 18) - 1)]).is_err());
    }
}
