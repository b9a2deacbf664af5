//! Tensor maps, with kernels that make bulk copies through them.

use std::thread;

use cuda_rt::ErrorKind::InvalidInput;
use cuda_rt::args::ArgList;
use cuda_rt::tensor_map::{Element, L2Promotion, Swizzle, TensorMap, Tiling};
use cuda_rt::{DeviceBuffer, Kernel, LaunchConfig, Result, Stream, TypedKernel};
use cuda_tests::{Case, Outcome, cases};

use crate::support::{Gpu, SLOW, assert_same, hopper_or_later, load, refused, stirred};

pub fn cases() -> Vec<Case> {
    let cases = cases![
        tiles_cover_a_padded_tensor_and_nothing_else,
        a_store_pads_its_row_to_16_bytes_within_the_view,
        a_tile_arrives_swizzled_stepped_and_filled,
        maps_are_ordered_and_keep_their_buffers,
        threads_replay_and_retarget_graphs_of_maps,
        maps_are_made_and_used_behind_a_gate.unsanitized(),
        every_element_and_rank_is_encoded,
        what_does_not_fit_the_view_is_refused,
    ];
    cases.into_iter().map(|case| case.needs_hardware(hopper_or_later)).collect()
}

/// No tile divides these, and the rows and planes have gaps.
const SIZES: [usize; 3] = [68, 37, 3];
const STRIDES: [usize; 2] = [76, 76 * 40];
const LEN: usize = STRIDES[1] * 3;

struct Rig {
    gpu: Gpu,
    peek: Kernel,
    stir_tiles: TypedKernel<fn(TensorMap, TensorMap, u32)>,
}

impl Rig {
    fn new() -> Result<Self> {
        let gpu = Gpu::new()?;
        let module = load(&gpu.device, include_str!("../../../harness/tensor_maps.cu"))?;
        Ok(Self {
            peek: module.kernel("peek")?,
            stir_tiles: module.typed_kernel("stir_tiles")?,
            gpu,
        })
    }

    fn stir(&self, stream: &Stream, to: &mut TensorMap, from: &TensorMap, salt: u32) -> Result<()> {
        // SAFETY: both maps have the tiles that the kernel expects.
        unsafe { self.stir_tiles.launch(stream, all_tiles(), (to, from, salt)) }
    }
}

fn all_tiles() -> LaunchConfig {
    LaunchConfig::new((3, 3, 3), 1)
}

fn padded() -> Tiling {
    Tiling::new(Element::U32, &SIZES, &[32, 16, 1]).strides(&STRIDES)
}

fn ramp(first: u32) -> Vec<u32> {
    (first..).take(LEN).collect()
}

/// A buffer of zeros, after the tensor in it has got that of `ramp(first)` stirred with each salt.
fn expected(first: u32, salts: &[u32]) -> Vec<u32> {
    let is_inside = |at| at % STRIDES[0] < SIZES[0] && at % STRIDES[1] / STRIDES[0] < SIZES[1];
    let element =
        |(at, value)| if is_inside(at) { salts.iter().copied().fold(value, stirred) } else { 0 };
    ramp(first).into_iter().enumerate().map(element).collect()
}

fn tiles_cover_a_padded_tensor_and_nothing_else() -> Outcome {
    let rig = Rig::new()?;
    let (stream, input) = (&rig.gpu.stream, rig.gpu.stream.upload(&ramp(1))?);
    for tiling in
        [padded(), padded().swizzle(Swizzle::Bytes128).l2_promotion(L2Promotion::Bytes256)]
    {
        let output = stream.zeros::<u32>(4 + LEN)?;
        let mut to = TensorMap::tiled(output.slice(4..)?, &tiling)?;
        rig.stir(stream, &mut to, &TensorMap::tiled(&input, &tiling)?, 9)?;
        assert_same(&stream.download(&output)?, &[vec![0; 4], expected(1, &[9])].concat(), tiling);
    }
    Ok(())
}

fn a_store_pads_its_row_to_16_bytes_within_the_view() -> Outcome {
    let rig = Rig::new()?;
    let (stream, tiling) =
        (&rig.gpu.stream, Tiling::new(Element::U32, &[5, 1, 1], &[32, 16, 1]).strides(&[8, 8]));
    let (input, output) = (stream.upload(&[1u32; 8])?, stream.zeros::<u32>(9)?);
    refused(TensorMap::tiled(output.slice(..7)?, &tiling), InvalidInput, &["span 8 elements"]);
    let mut to = TensorMap::tiled(output.slice(..8)?, &tiling)?;
    rig.stir(stream, &mut to, &TensorMap::tiled(&input, &tiling)?, 2)?;
    assert_eq!(stream.download(&output)?, [7, 7, 7, 7, 7, 2, 2, 2, 0]);
    Ok(())
}

fn a_tile_arrives_swizzled_stepped_and_filled() -> Outcome {
    let rig = Rig::new()?;
    let (stream, input) = (&rig.gpu.stream, rig.gpu.stream.upload(&Vec::from_iter(0..64 * 64u32))?);
    let peek = |tiling: Tiling, words: u32, [x, y]: [i32; 2]| {
        let (mut out, map) =
            (stream.alloc::<u32>(words as usize)?, TensorMap::tiled(&input, &tiling)?);
        let mut args = ArgList::new();
        args.push(&mut out).push(&map).push(words).push(x).push(y);
        // SAFETY: the tile has that many words.
        unsafe { stream.launch(&rig.peek, LaunchConfig::new(1, 1), &args) }?;
        drop(args);
        stream.download(&out)
    };
    let tiles = |element, width, height| Tiling::new(element, &[64, 64, 1], &[width, height, 1]);
    for (swizzle, width) in [(Swizzle::Bytes32, 8), (Swizzle::Bytes64, 16), (Swizzle::Bytes128, 32)]
    {
        // The index of a 16-byte piece is mixed with that of its 128-byte line.
        let plain = (0..width * 8).map(|at| at ^ (at / 32 % (width / 4) * 4));
        let expected = Vec::from_iter(plain.map(|at| at / width * 64 + at % width));
        let tiling = tiles(Element::U32, width as usize, 8).swizzle(swizzle);
        assert_same(&peek(tiling, width * 8, [0, 0])?, &expected, swizzle);
    }
    let every_other_row = tiles(Element::U32, 4, 4).steps(&[2, 1]);
    assert_eq!(peek(every_other_row, 8, [4, 1])?, [68, 69, 70, 71, 196, 197, 198, 199]);
    assert_eq!(peek(tiles(Element::U32, 4, 2), 8, [60, 63])?, [4092, 4093, 4094, 4095, 0, 0, 0, 0]);
    let outside = peek(tiles(Element::F32, 4, 1).fill_with_nan(), 4, [0, -1])?;
    assert!(outside.iter().all(|&bits| f32::from_bits(bits).is_nan()), "{outside:x?}");
    Ok(())
}

fn maps_are_ordered_and_keep_their_buffers() -> Outcome {
    let rig = Rig::new()?;
    let (stream, slow, other) = (&rig.gpu.stream, rig.gpu.new_stream()?, rig.gpu.new_stream()?);
    let (mut input, output) = (stream.upload(&ramp(1))?, stream.zeros::<u32>(LEN)?);
    let mut middle = TensorMap::tiled(&stream.zeros::<u32>(LEN)?, &padded())?;
    rig.gpu.spin(&slow, SLOW)?;
    rig.stir(&slow, &mut middle, &TensorMap::tiled(&input, &padded())?, 2)?;
    stream.fill(&mut input, 0)?;
    rig.stir(&other, &mut TensorMap::tiled(&output, &padded())?, &middle, 3)?;
    drop(middle);
    assert_same(&rig.gpu.new_stream()?.download(&output)?, &expected(1, &[2, 3]), "the output");
    Ok(())
}

fn threads_replay_and_retarget_graphs_of_maps() -> Outcome {
    let rig = Rig::new()?;
    let serve = |id: u32| -> Result<()> {
        let (stream, fork) = (rig.gpu.new_stream()?, rig.gpu.new_stream()?);
        let (mut input, output) = (stream.alloc::<u32>(LEN)?, stream.zeros::<u32>(LEN)?);
        let map = |buffer: &DeviceBuffer<u32>| TensorMap::tiled(buffer, &padded());
        let (mut graph, ()) = stream.capture(|stream| {
            let mut middle = map(&stream.alloc(LEN)?)?;
            rig.stir(stream, &mut middle, &map(&input)?, id)?;
            rig.stir(&fork, &mut map(&output)?, &middle, 7)
        })?;
        for first in 0..10 {
            fork.upload_into(&mut input, &ramp(first))?;
            stream.replay(&graph)?;
            assert_same(&fork.download(&output)?, &expected(first, &[id, 7]), (id, first));
        }
        let (mut to, from) = (map(&output)?, map(&stream.upload(&ramp(500))?)?);
        // SAFETY: as for the captured launch, and the graph has no parallel branch.
        unsafe { graph.set_launch(1, all_tiles(), (&mut to, &from, 8u32)) }?;
        drop((to, from));
        stream.replay(&graph)?;
        assert_same(&fork.download(&output)?, &expected(500, &[8]), id);
        Ok(())
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..6).map(|id| scope.spawn(move || serve(id))));
        Ok(threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))?)
    })
}

fn maps_are_made_and_used_behind_a_gate() -> Outcome {
    let rig = Rig::new()?;
    let stream = &rig.gpu.stream;
    let (gate, output) = (stream.gate()?, stream.zeros::<u32>(LEN)?);
    let from = TensorMap::tiled(&stream.upload(&ramp(1))?, &padded())?;
    rig.stir(stream, &mut TensorMap::tiled(&output, &padded())?, &from, 4)?;
    drop(from);
    gate.open();
    assert_same(&stream.download(&output)?, &expected(1, &[4]), "the output");
    Ok(())
}

fn every_element_and_rank_is_encoded() -> Outcome {
    use Element::*;
    let buffer = Gpu::new()?.stream.alloc::<u64>(256)?;
    let mut encodings = std::collections::HashSet::new();
    for element in [U8, U16, U32, I32, U64, I64, F16, BF16, F32, TF32, F64] {
        for rank in 1..=5 {
            let sizes = &[16, 2, 2, 2, 2][..rank];
            let (tiling, view) = (Tiling::new(element, sizes, sizes), buffer.view());
            let map = match element {
                U8 => TensorMap::tiled(view.cast::<u8>()?, &tiling),
                U16 | F16 | BF16 => TensorMap::tiled(view.cast::<u16>()?, &tiling),
                U32 | I32 | F32 | TF32 => TensorMap::tiled(view.cast::<u32>()?, &tiling),
                _ => TensorMap::tiled(view, &tiling),
            }?;
            assert!(encodings.insert(map.as_raw().opaque), "{tiling:?} is encoded as another is");
        }
    }
    Ok(())
}

fn what_does_not_fit_the_view_is_refused() -> Outcome {
    let buffer = Gpu::new()?.stream.alloc::<u32>(1024)?;
    let new = |sizes: &[usize], tile: &[usize]| Tiling::new(Element::U32, sizes, tile);
    let whole = || new(&[32, 32], &[16, 16]);
    TensorMap::tiled(&buffer, &whole())?;
    for (tiling, words) in [
        (new(&[32, 33], &[16, 16]), "span 1056 elements"),
        (whole().strides(&[36]), "span 1148 elements"),
        (new(&[1 << 31; 5], &[4; 5]), "strides"),
        (new(&[4, 1 << 31, 1 << 31], &[4; 3]).strides(&[1 << 37; 2]), "the view has 1024"),
        (new(&[], &[]), "1 to 5 dimensions"),
        (new(&[4; 6], &[4; 6]), "1 to 5 dimensions"),
        (new(&[32, 0], &[16, 16]), "from 1 to"),
        (new(&[32, 32], &[16]), "should be 2"),
        (new(&[32, 32], &[16, 257]), "from 1 to 256"),
        (new(&[32, 32], &[3, 16]), "12 bytes"),
        (new(&[30, 30], &[16, 16]), "pad the rows"),
        (whole().swizzle(Swizzle::Bytes32), "allows 32"),
        (whole().steps(&[9]), "from 1 to 8"),
        (whole().fill_with_nan(), "no NaN"),
        (Tiling::new(Element::F16, &[32], &[16]), "cast it"),
    ] {
        refused(TensorMap::tiled(&buffer, &tiling), InvalidInput, &[words]);
    }
    refused(TensorMap::tiled(buffer.slice(1..)?, &new(&[4], &[4])), InvalidInput, &["aligned"]);
    Ok(())
}
