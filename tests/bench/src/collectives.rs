//! The host's cost of an eager all-reduce, between two processes on one GPU and the loopback.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use cuda_rt::nccl::{Communicator, Op, Reduce, UniqueId};
use cuda_rt::sys::nccl as sys;
use cuda_rt::{Device, Stream};

use crate::All;
use crate::measure::{Contender, compare, time};

/// The argument that makes this program a rank. Its own rank follows.
pub const CHILD: &str = "--rank";

const LOOPBACK: [(&str, &str); 6] = [
    ("NCCL_SOCKET_IFNAME", "=lo"),
    ("NCCL_SOCKET_FAMILY", "AF_INET"),
    ("NCCL_IB_DISABLE", "1"),
    ("NCCL_NET", "Socket"),
    ("NCCL_NET_PLUGIN", "none"),
    ("NCCL_RAS_ENABLE", "0"),
];

fn command(rank: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([CHILD, rank]).envs(LOOPBACK).env("NCCL_HOSTID", format!("rank{rank}"));
    command
}

pub fn run(_: &All) {
    assert!(command("0").status().unwrap().success());
}

/// Both ranks run the same rounds, and rank 0 prints them.
pub fn child(rank: usize) -> Result<(), Box<dyn std::error::Error>> {
    let (mut ids, mut peer) = ([[0; 128]; 2], None);
    if rank == 0 {
        ids = [UniqueId::new()?.to_bytes(), UniqueId::new()?.to_bytes()];
        let peer = peer.insert(command("1").stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?);
        peer.stdin.take().unwrap().write_all(ids.as_flattened())?;
    } else {
        std::io::stdin().read_exact(ids.as_flattened_mut())?;
    }
    let (device, id) = (Device::new(0)?, UniqueId::from_bytes(ids[0]));
    let ours = Communicator::new(&device, id, rank, 2, Duration::from_secs(60))?;
    let (stream, mut raw) = (Stream::new(&device)?, std::ptr::null_mut());
    let id = sys::ncclUniqueId { internal: ids[1].map(|byte| byte as _) };
    // SAFETY: `raw` is writable.
    unsafe { sys::ncclCommInitRank(&mut raw, 2, id, rank as _) }.result()?;

    let mut data = stream.zeros::<f32>(4096)?;
    let (at, len, on) = (data.as_raw(), data.len(), stream.as_raw());
    let (float, sum) = (sys::ncclDataType_t::ncclFloat32, sys::ncclRedOp_t::ncclSum);
    let mut plain = || {
        // SAFETY: the buffer has that length, and all work on it is on one stream.
        unsafe { sys::ncclAllReduce(at as _, at as _, len, float, sum, raw, on) }.result().unwrap()
    };
    let mut safe = || ours.run(&stream, [Op::all_reduce_in_place(&mut data, Reduce::Sum)]).unwrap();
    let round = |call: &mut dyn FnMut()| {
        stream.synchronize().unwrap();
        time(8, call)
    };
    let contenders: Vec<Contender<'_>> =
        vec![("raw", Box::new(|| round(&mut plain))), ("cuda-rt", Box::new(|| round(&mut safe)))];
    compare("the call for an all-reduce of 16 KiB", 21, None, contenders);
    stream.synchronize()?;
    // SAFETY: its work has ended.
    unsafe { sys::ncclCommDestroy(raw) }.result()?;
    assert!(peer.map(|mut peer| peer.wait()).transpose()?.is_none_or(|status| status.success()));
    Ok(())
}
