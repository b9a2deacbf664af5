//! One rank's share of the weights, on the device.

use cuda_rt::half::bf16;
use cuda_rt::{DeviceBuffer, Result, Stream};

use crate::checkpoint::Checkpoint;

/// A row for each output, as PyTorch stores it.
pub type Weight = DeviceBuffer<bf16>;

/// A rank has some of the heads and some of the MLP's units: rows of `qkv` and `gate_up`, and the
/// matching columns of `output` and `down`.
pub struct Layer {
    pub attention_norm: Weight,
    pub qkv: Weight,
    pub output: Weight,
    pub mlp_norm: Weight,
    pub gate_up: Weight,
    pub down: Weight,
}

pub struct Weights {
    pub embedding: Weight,
    pub layers: Vec<Layer>,
    pub norm: Weight,
    /// `None` if it is tied to the embedding, and on all ranks but the first.
    pub head: Option<Weight>,
    pub frequencies: DeviceBuffer<f32>,
}

impl Weights {
    pub fn load(stream: &Stream, from: &Checkpoint, rank: usize, ranks: usize) -> Result<Self> {
        let whole = |name: &str| join(stream, &[from.rows(name, 0, 1)]);
        let layer = |index| {
            let name = |part: &str| format!("model.layers.{index}.{part}");
            let rows = |part| from.rows(&name(part), rank, ranks);
            let columns = |part| match ranks {
                1 => whole(&name(part)),
                _ => join(stream, &[&from.columns(&name(part), rank, ranks).concat()]),
            };
            let qkv = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"];
            Ok(Layer {
                attention_norm: whole(&name("input_layernorm"))?,
                qkv: join(stream, &qkv.map(rows))?,
                output: columns("self_attn.o_proj")?,
                mlp_norm: whole(&name("post_attention_layernorm"))?,
                gate_up: join(stream, &["mlp.gate_proj", "mlp.up_proj"].map(rows))?,
                down: columns("mlp.down_proj")?,
            })
        };
        Ok(Self {
            embedding: whole("model.embed_tokens")?,
            layers: (0..from.config.layers).map(layer).collect::<Result<_>>()?,
            norm: whole("model.norm")?,
            head: (rank == 0 && !from.config.is_tied).then(|| whole("lm_head")).transpose()?,
            frequencies: stream.upload(&from.config.frequencies)?,
        })
    }
}

/// Uploads the parts one after another. They are bytes, since a file need not align them.
fn join(stream: &Stream, parts: &[&[u8]]) -> Result<Weight> {
    let bytes: usize = parts.iter().map(|part| part.len()).sum();
    let mut weight = stream.alloc(bytes / size_of::<bf16>())?;
    let mut rest = weight.view_mut().cast()?;
    for part in parts {
        let to;
        (to, rest) = rest.split_at(part.len())?;
        stream.upload_into(to, part)?;
    }
    Ok(weight)
}
