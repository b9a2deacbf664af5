//! The other ranks. Each is a child process, which reads NCCL's id and then the steps from its input.

use std::io::{self, Read, Write};
use std::process::{Child, Command, Stdio};
use std::{env, iter};

use anyhow::{Context, Result, ensure};
use cuda_rt::Device;
use cuda_rt::nccl::UniqueId;

use crate::model::{Model, Step};

#[derive(Default)]
pub struct Workers(Vec<Child>);

impl Workers {
    /// Starts the ranks from 1 on with this process's own arguments, and gives the id to join with.
    pub fn start(&mut self, ranks: usize) -> Result<UniqueId> {
        for rank in 1..ranks {
            let mut command = Command::new(env::current_exe()?);
            command.args(["--rank", &rank.to_string()]).args(env::args_os().skip(1));
            if rank >= Device::count()? {
                // NCCL lets ranks share a GPU only if it takes them for different machines.
                command.env("NCCL_HOSTID", format!("rank{rank}"));
            }
            self.0.push(command.stdin(Stdio::piped()).stdout(io::stderr()).spawn()?);
        }
        let id = UniqueId::new()?;
        self.write(&id.to_bytes())?;
        Ok(id)
    }

    pub fn send(&mut self, step: &Step) -> Result<()> {
        if self.0.is_empty() { Ok(()) } else { self.write(&serde_json::to_vec(step)?) }
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        for (rank, input) in iter::zip(1.., self.0.iter_mut().flat_map(|child| &mut child.stdin)) {
            input.write_all(bytes).with_context(|| format!("rank {rank} is lost"))?;
        }
        Ok(())
    }

    /// Ends their input, and closes this rank while they close theirs.
    pub fn finish(mut self, model: Model) -> Result<()> {
        self.0.iter_mut().for_each(|child| child.stdin = None);
        drop(model);
        for (rank, child) in iter::zip(1.., &mut self.0) {
            let status = child.wait()?;
            ensure!(status.success(), "rank {rank} ended with {status}");
        }
        Ok(())
    }
}

pub fn receive_id() -> Result<UniqueId> {
    let mut bytes = [0; 128];
    io::stdin().read_exact(&mut bytes).context("reading NCCL's id from rank 0")?;
    Ok(UniqueId::from_bytes(bytes))
}

/// Runs the first rank's steps until it has no more.
pub fn follow(mut model: Model) -> Result<()> {
    for step in serde_json::Deserializer::from_reader(io::stdin().lock()).into_iter() {
        model.run(&step?)?;
    }
    Ok(model.stream.synchronize()?)
}
