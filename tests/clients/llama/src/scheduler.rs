//! Continuous batching: requests join and leave between steps, and hold pages of the cache meanwhile.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use cuda_rt::PinnedBuffer;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::kernels::PAGE;
use crate::model::{Model, STEP_TOKENS, Step};
use crate::ranks::Workers;

/// One generated token, with the logits that it was chosen from if those were asked for.
pub struct Output {
    pub token: u32,
    pub logits: Vec<f32>,
}

pub struct Sequence {
    /// The prompt, and what has been generated.
    tokens: Vec<u32>,
    /// How many of them are in the cache.
    cached: usize,
    final_len: usize,
    pages: Vec<u32>,
    wants_logits: bool,
    outputs: UnboundedSender<Output>,
}

/// Takes requests, from any task.
#[derive(Clone)]
pub struct Client {
    queue: UnboundedSender<Sequence>,
    vocabulary: usize,
    max_len: usize,
}

impl Client {
    /// Also gives the queue for [`run`].
    pub fn new(model: &Model) -> (Self, UnboundedReceiver<Sequence>) {
        let ((queue, requests), config) = (unbounded_channel(), &model.network.config);
        let max_len = config.max_positions.min(model.pages() * PAGE);
        (Self { queue, vocabulary: config.vocabulary, max_len }, requests)
    }

    /// Asks for `count` greedy tokens after the prompt.
    pub fn generate(
        &self,
        prompt: Vec<u32>,
        count: usize,
        wants_logits: bool,
    ) -> Result<UnboundedReceiver<Output>> {
        let Self { vocabulary, max_len, .. } = *self;
        let final_len = prompt.len().saturating_add(count);
        ensure!(!prompt.is_empty() && count > 0, "a request needs a prompt, and a count above 0");
        ensure!(final_len <= max_len, "{final_len} tokens are more than the limit of {max_len}");
        for &token in &prompt {
            ensure!((token as usize) < vocabulary, "token {token} is not below {vocabulary}");
        }
        let ((outputs, receiver), pages) = (unbounded_channel(), Vec::new());
        let new = Sequence { tokens: prompt, cached: 0, final_len, pages, wants_logits, outputs };
        self.queue.send(new).ok().context("the engine has stopped")?;
        Ok(receiver)
    }
}

/// Serves requests in their order of arrival, until every [`Client`] is gone.
pub async fn run(
    model: &mut Model,
    workers: &mut Workers,
    mut requests: UnboundedReceiver<Sequence>,
) -> Result<()> {
    let (stream, vocabulary) = (model.stream.clone(), model.network.config.vocabulary);
    let mut free: Vec<u32> = (0..model.pages() as u32).collect();
    let (mut waiting, mut running) = (VecDeque::new(), Vec::new());
    loop {
        if waiting.is_empty() && running.is_empty() {
            let Some(request) = requests.recv().await else { return Ok(()) };
            waiting.push_back(request);
        }
        waiting.extend(std::iter::from_fn(|| requests.try_recv().ok()));
        // A sequence gets all its pages at once, so that it never has to give way.
        while running.len() < model.batch()
            && let Some(first) = waiting.front()
            && let Some(left) = free.len().checked_sub(first.final_len.div_ceil(PAGE))
            && let Some(first) = waiting.pop_front()
        {
            running.push(Sequence { pages: free.split_off(left), ..first });
        }

        let step = next_step(&mut running);
        workers.send(&step)?;
        model.run(&step)?;
        let host = PinnedBuffer::zeros(stream.device(), model.next.len())?;
        let next = stream.download_async(host, &model.next)?.await?;

        for (row, sequence) in running.iter_mut().enumerate().take(step.last.len()) {
            if sequence.cached < sequence.tokens.len() {
                continue;
            }
            let mut output = Output { token: next[row], logits: Vec::new() };
            if sequence.wants_logits {
                let logits = model.logits.slice(row * vocabulary..(row + 1) * vocabulary)?;
                output.logits = stream.download(&logits)?;
            }
            sequence.tokens.push(output.token);
            sequence.outputs.send(output).ok();
        }
        for done in running.extract_if(.., |sequence| sequence.tokens.len() == sequence.final_len) {
            free.extend(done.pages);
        }
        tokio::task::yield_now().await;
    }
}

/// Takes tokens that are not yet in the cache, from the oldest sequences first.
fn next_step(running: &mut [Sequence]) -> Step {
    let mut step = Step::default();
    for sequence in running {
        let end = sequence.tokens.len().min(sequence.cached + STEP_TOKENS - step.tokens.len());
        if end == sequence.cached {
            break;
        }
        let table = step.pages.len() as u32;
        let token = |position: usize| [sequence.tokens[position], position as u32, table];
        step.tokens.extend((sequence.cached..end).map(token));
        step.pages.extend(&sequence.pages[..end.div_ceil(PAGE)]);
        step.last.push(step.tokens.len() as u32 - 1);
        sequence.cached = end;
    }
    step
}
