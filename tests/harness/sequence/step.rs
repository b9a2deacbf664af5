//! Work that can be captured: how it is queued, and what it does to the host's model.

use cuda_rt::{Result, Rows, Stream};
use fastrand::Rng;

use super::Kernels;
use super::buffers::{Locked, Part};
use crate::guards::{Ending, lent_copy};

/// Up to about half a millisecond on a real device.
const MOST_CYCLES: u32 = 1_000_000;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Fill,
    /// A pattern of three words, which no memset can write.
    FillPattern,
    Upload,
    Copy,
    CopyRows,
    /// Within one buffer, from the front of a part to its back.
    CopyWithin,
    Mix,
    Stir,
    /// Through a temporary that both streams use, dropped at once.
    Detour,
    /// A copy by foreign work, under guards.
    Lent(Ending),
    HandOver,
    Dawdle,
}

const KINDS: [Kind; 17] = {
    use Kind::*;
    [
        Fill,
        FillPattern,
        Upload,
        Copy,
        CopyRows,
        CopyWithin,
        Mix,
        Mix,
        Mix,
        Stir,
        Detour,
        Lent(Ending::Dropped),
        Lent(Ending::Forgotten),
        Lent(Ending::AddressKept),
        HandOver,
        HandOver,
        Dawdle,
    ]
};

/// One call, or a few. It writes its first part and may read the others, all `len` words long.
#[derive(Clone, Debug)]
pub(super) struct Step {
    kind: Kind,
    pub(super) parts: [Part; 3],
    len: usize,
    salt: u32,
    /// Which of two streams it runs on.
    side: usize,
}

/// A stream, and the kernels of its device.
pub(super) type Lane<'a> = (&'a Stream, &'a Kernels);

pub(super) fn noise(salt: u32, len: usize) -> Vec<u32> {
    (0..len as u32).map(|i| (i ^ salt).wrapping_mul(0x9e37_79b9)).collect()
}

impl Step {
    /// The parts start at 0, and are of different buffers.
    pub(super) fn random(rng: &mut Rng, mut parts: [Part; 3]) -> Self {
        let most = parts.iter().map(|part| part.buffer.len).min().unwrap();
        let len = if rng.bool() { most } else { rng.usize(..=most) };
        for part in &mut parts {
            part.start = rng.usize(..=part.buffer.len - len);
        }
        Self {
            kind: rng.choice(KINDS).unwrap(),
            parts,
            len,
            salt: rng.u32(..),
            side: rng.usize(..2),
        }
    }

    fn rows(&self) -> Rows {
        Rows { count: (self.len / 7).min(9), width: 3, to_stride: 5, from_stride: 7 }
    }

    fn pattern(&self) -> [u32; 3] {
        [self.salt, 1, 2]
    }

    pub(super) fn queue(&self, lanes: [Lane; 2], locked: &mut Locked) -> Result<()> {
        let Self { len, salt, .. } = *self;
        let ((stream, kernels), (other, other_kernels)) = (lanes[self.side], lanes[1 - self.side]);
        let (to, a, b) = locked.three(&self.parts);
        let [to_range, a_range, b_range] =
            self.parts.each_ref().map(|part| part.start..part.start + len);
        let to = to.on_device_mut().slice_mut(to_range)?;
        let (a, b) = (a.on_device().slice(a_range)?, b.on_device().slice(b_range)?);
        match self.kind {
            Kind::Fill => stream.fill(to, salt),
            Kind::FillPattern => stream.fill(to.slice(..len / 3 * 3)?.cast()?, self.pattern()),
            Kind::Upload => stream.upload_into(to, &noise(salt, len)),
            Kind::Copy => stream.copy(to, a),
            Kind::CopyRows => stream.copy_2d(to, a, self.rows()),
            Kind::CopyWithin => {
                let (front, back) = to.slice(..len / 2 * 2)?.split_at(len / 2)?;
                stream.copy(back, &front)
            }
            Kind::Mix => kernels.mix(stream, to, [a, b], salt),
            Kind::Stir => kernels.stir(stream, to, salt),
            Kind::Detour => {
                let mut temporary = stream.alloc(len)?;
                stream.copy(&mut temporary, a)?;
                other_kernels.stir(other, temporary.view_mut(), salt)?;
                stream.copy(to, &temporary)
            }
            Kind::Lent(ending) => lent_copy(stream, to.view(), a, ending),
            Kind::HandOver => stream.hand_over(&to).and_then(|()| stream.hand_over(a)),
            Kind::Dawdle => kernels.dawdle(stream, salt % MOST_CYCLES),
        }
    }

    pub(super) fn model(&self, locked: &mut Locked) {
        let Self { len, salt, .. } = *self;
        let (to, a, b) = locked.three(&self.parts);
        let [to_range, a_range, b_range] =
            self.parts.each_ref().map(|part| part.start..part.start + len);
        let (to, a, b) = (&mut to.model[to_range], &a.model[a_range], &b.model[b_range]);
        let stir = |word: u32| word.wrapping_mul(5).wrapping_add(salt);
        match self.kind {
            Kind::Fill => to.fill(salt),
            Kind::FillPattern => to.as_chunks_mut().0.fill(self.pattern()),
            Kind::Upload => to.copy_from_slice(&noise(salt, len)),
            Kind::Copy | Kind::Lent(_) => to.copy_from_slice(a),
            Kind::CopyRows => {
                let Rows { count, width, to_stride, from_stride } = self.rows();
                for row in 0..count {
                    to[row * to_stride..][..width]
                        .copy_from_slice(&a[row * from_stride..][..width]);
                }
            }
            Kind::CopyWithin => to.copy_within(..len / 2, len / 2),
            Kind::Mix => (0..len)
                .for_each(|i| to[i] = a[i].wrapping_mul(3).wrapping_add(b[i]).wrapping_add(salt)),
            Kind::Stir => (0..len).for_each(|i| to[i] = stir(to[i])),
            Kind::Detour => (0..len).for_each(|i| to[i] = stir(a[i])),
            Kind::HandOver | Kind::Dawdle => {}
        }
    }
}
