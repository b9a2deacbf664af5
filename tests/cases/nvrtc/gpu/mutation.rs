//! Cubins with one byte of their tables changed: each is refused or loads, and none ends the process.

use std::ops::Range;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use cuda_rt::nvrtc::Program;
use cuda_rt::{Device, Module};
use cuda_tests::{Case, Outcome, again, cases, role};

const SOURCE: &str = r#"
    __device__ int table[4] = {1, 2, 3, 4}, zeros[16];
    __constant__ int factor = 3;
    extern "C" __global__ void first(int *x, int n) {
        __shared__ int tile[64];
        tile[threadIdx.x] = table[n] * factor + zeros[n];
        __syncthreads();
        *x = tile[n];
    }
    extern "C" __global__ void second(int n) { if (n == 77) printf("%d", n); }"#;

const WORKERS: u64 = 4;
const SEEDS_EACH: u64 = 1500;
/// When workers stop, on a machine that is too slow for all the seeds.
const TIME: Duration = Duration::from_secs(8);

pub fn cases() -> Vec<Case> {
    cases![no_mutant_of_a_cubins_tables_crashes_the_driver.alone()]
}

fn field(cubin: &[u8], at: usize, width: usize) -> usize {
    cubin[at..at + width].iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte))
}

/// The name and place of the header, each section's header, and each section that is not code.
fn parts(cubin: &[u8]) -> Vec<(String, Range<usize>)> {
    let header = |index: usize| field(cubin, 40, 8) + 64 * index;
    let names = field(cubin, header(field(cubin, 62, 2)) + 24, 8);
    let segments = field(cubin, 32, 8);
    let mut parts = vec![
        ("the ELF header".into(), 0..64),
        ("the segment table".into(), segments..segments + 56 * field(cubin, 56, 2)),
    ];
    for at in (0..field(cubin, 60, 2)).map(header) {
        let name = cubin[names + field(cubin, at, 4)..].split(|&byte| byte == 0).next();
        let name = String::from_utf8_lossy(name.unwrap_or_default());
        parts.push((format!("the header of `{name}`"), at..at + 64));
        // Sections that are not loaded onto the device.
        if field(cubin, at + 8, 8) & 2 == 0 {
            let start = field(cubin, at + 24, 8);
            parts.push((format!("`{name}`"), start..start + field(cubin, at + 32, 8)));
        }
    }
    parts.retain(|(_, range)| !range.is_empty());
    parts
}

/// The mutant of this seed, and what was changed.
fn mutant(cubin: &[u8], seed: u64) -> (Vec<u8>, String) {
    let (mut random, mut parts) = (fastrand::Rng::with_seed(seed), parts(cubin));
    let (name, range) = parts.swap_remove(random.usize(..parts.len()));
    let (at, mut mutant) = (random.usize(range.clone()), cubin.to_vec());
    mutant[at] = match random.u8(..3) {
        0 => cubin[at] ^ 1 << random.u8(..8),
        1 => 0xff,
        _ => random.u8(..),
    };
    let (old, new) = (cubin[at], mutant[at]);
    (mutant, format!("seed {seed}: byte {} of {name}, {old:#x} to {new:#x}", at - range.start))
}

/// Loads mutants and looks up their kernels, printing each seed first. It launches none.
fn work(seeds: Range<u64>, time: Duration) -> Outcome {
    let (start, device, cubin) = (Instant::now(), Device::new(0)?, fs::read("cubin")?);
    for seed in seeds.take_while(|_| start.elapsed() < time) {
        // SAFETY: takes no pointer. If the driver hangs, the signal ends this process.
        unsafe { libc::alarm(4) };
        println!("seed {seed}");
        match Module::load(&device, mutant(&cubin, seed).0) {
            Ok(module) => {
                println!("loaded");
                _ = (module.kernel("first"), module.kernel("second"), module.global::<u8>("table"));
            }
            Err(error) if error.is_fatal() => return Err(error.into()),
            Err(error) if error.code().is_none() => println!("refused"),
            Err(_) => {}
        }
        // Unloads the module, so that a crash is laid to the right seed.
        device.synchronize()?;
    }
    Ok(())
}

/// Runs workers over `seeds`, each from where the last one died. Gives what they printed, and a
/// line for each death.
fn supervise(folder: &Path, cubin: &[u8], mut seeds: Range<u64>) -> io::Result<(String, String)> {
    let (start, mut printed, mut deaths) = (Instant::now(), String::new(), String::new());
    while let Some(left) = TIME.checked_sub(start.elapsed()) {
        let role = format!("{} {} {}", seeds.start, seeds.end, left.as_millis());
        let output = again(&role)?.current_dir(folder).output()?;
        let lines = String::from_utf8_lossy(&output.stdout);
        printed += &lines;
        if output.status.success() {
            break;
        }
        let error = String::from_utf8_lossy(&output.stderr);
        let seed = lines.lines().rev().find_map(|line| line.strip_prefix("seed ")?.parse().ok());
        let seed = seed.ok_or_else(|| io::Error::other(format!("no worker started: {error}")))?;
        let when = if lines.ends_with("loaded\n") { "after loading" } else { "while loading" };
        let signal = output.status.signal();
        deaths +=
            &format!("{}: signal {signal:?} {when} {}\n", mutant(cubin, seed).1, error.trim());
        seeds.start = seed + 1;
    }
    Ok((printed, deaths))
}

fn no_mutant_of_a_cubins_tables_crashes_the_driver() -> Outcome {
    if let Some(role) = role() {
        let numbers = role.split(' ').map(str::parse).collect::<Result<Vec<u64>, _>>()?;
        return work(numbers[0]..numbers[1], Duration::from_millis(numbers[2]));
    }
    let (cubin, folder) = (Program::new(SOURCE).compile(&Device::new(0)?)?, tempfile::tempdir()?);
    fs::write(folder.path().join("cubin"), &cubin)?;
    let (folder, cubin) = (folder.path(), cubin.as_ref());
    let (printed, deaths): (String, String) = thread::scope(|scope| {
        let seeds = (0..WORKERS).map(|worker| worker * SEEDS_EACH..(worker + 1) * SEEDS_EACH);
        let workers =
            Vec::from_iter(seeds.map(|seeds| scope.spawn(move || supervise(folder, cubin, seeds))));
        workers.into_iter().map(|worker| worker.join().unwrap()).collect::<io::Result<_>>()
    })?;
    let [tried, refused, loaded] =
        ["seed", "refused", "loaded"].map(|it| printed.matches(it).count());
    println!("of {tried} mutants we refused {refused}, and the driver loaded {loaded}");
    assert!(deaths.is_empty(), "these ended the process:\n{deaths}");
    assert!(refused >= 100 && loaded >= 100, "too few were tried");
    Ok(())
}
