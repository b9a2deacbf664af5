//! Reads requests from standard input, and answers each from a task of its own.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use cuda_rt::bytemuck::cast_slice;
use serde::Deserialize;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::JoinSet;

use crate::model::Model;
use crate::ranks::Workers;
use crate::scheduler::{self, Client};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    prompt: Vec<u32>,
    count: usize,
    logits: Option<PathBuf>,
}

/// Serves until the input ends and all is answered.
pub fn serve(model: &mut Model, workers: &mut Workers) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let (client, requests) = Client::new(model);
    let accepting = runtime.spawn(accept(client));
    let result = runtime.block_on(async {
        scheduler::run(model, workers, requests).await?;
        accepting.await?
    });
    // After a failure, a read of the input may never end.
    runtime.shutdown_background();
    result
}

async fn accept(client: Client) -> Result<()> {
    let (mut lines, mut tasks) = (BufReader::new(tokio::io::stdin()).split(b'\n'), JoinSet::new());
    for id in 0u64.. {
        let Some(line) = lines.next_segment().await? else { break };
        let client = client.clone();
        tasks.spawn(async move {
            let reply = match answer(&client, &line).await {
                Ok(tokens) => json!({ "id": id, "tokens": tokens }),
                Err(error) => json!({ "id": id, "error": format!("{error:#}") }),
            };
            writeln!(io::stdout(), "{reply}")
        });
        while let Some(written) = tasks.try_join_next() {
            written??;
        }
    }
    Ok(tasks.join_all().await.into_iter().collect::<io::Result<()>>()?)
}

async fn answer(client: &Client, line: &[u8]) -> Result<Vec<u32>> {
    let Request { prompt, count, logits } = serde_json::from_slice(line)?;
    let mut file = logits.map(File::create).transpose().context("creating the file of logits")?;
    let (mut outputs, mut tokens) = (client.generate(prompt, count, file.is_some())?, Vec::new());
    while let Some(output) = outputs.recv().await {
        tokens.push(output.token);
        if let Some(file) = &mut file {
            file.write_all(cast_slice(&output.logits))?;
        }
    }
    ensure!(tokens.len() == count, "the engine has stopped");
    Ok(tokens)
}
