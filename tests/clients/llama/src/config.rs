//! A checkpoint's `config.json`, as transformers 4 and 5 write it.

use std::f32::consts::TAU;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

/// Keeps every product of sizes within a `usize`.
const MAX_SIZE: usize = 1 << 20;

#[derive(Deserialize)]
struct File {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: usize,
    rms_norm_eps: f32,
    tie_word_embeddings: Option<bool>,
    rope_theta: Option<f32>,
    rope_scaling: Option<Value>,
    rope_parameters: Option<Value>,
}

/// Llama 3's rope scaling, which slows the long waves and leaves the short ones.
#[derive(Deserialize)]
struct Llama3 {
    factor: f32,
    low_freq_factor: f32,
    high_freq_factor: f32,
    original_max_position_embeddings: f32,
}

/// The model's sizes.
#[derive(Clone)]
pub struct Config {
    pub vocabulary: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub max_positions: usize,
    pub epsilon: f32,
    pub is_tied: bool,
    /// The angle by which each pair of a head turns from one position to the next.
    pub frequencies: Vec<f32>,
}

impl Config {
    pub fn parse(text: &str) -> Result<Self> {
        let json: Value = serde_json::from_str(text)?;
        ensure!(json["model_type"] == "llama", "model_type {} is not llama", json["model_type"]);
        for (key, supported) in [
            ("hidden_act", Value::from("silu")),
            ("attention_bias", false.into()),
            ("mlp_bias", false.into()),
            ("quantization_config", Value::Null),
        ] {
            let value = &json[key];
            ensure!(value.is_null() || *value == supported, "{key} {value} is not supported");
        }
        let file: File = serde_json::from_str(text)?;
        let (hidden, heads) = (file.hidden_size, file.num_attention_heads);
        let kv_heads = file.num_key_value_heads.unwrap_or(heads);
        for (key, size) in [
            ("vocab_size", file.vocab_size),
            ("hidden_size", hidden),
            ("intermediate_size", file.intermediate_size),
            ("num_hidden_layers", file.num_hidden_layers),
            ("num_attention_heads", heads),
            ("num_key_value_heads", kv_heads),
        ] {
            ensure!((1..=MAX_SIZE).contains(&size), "{key} is {size}, not 1 to {MAX_SIZE}");
        }
        ensure!(heads % kv_heads == 0, "{heads} heads cannot share {kv_heads} key-value heads");
        let head_size = file.head_dim.unwrap_or(hidden / heads);
        let supported = [32, 64, 128, 256];
        ensure!(supported.contains(&head_size), "head_dim {head_size} is not one of {supported:?}");
        Ok(Self {
            vocabulary: file.vocab_size,
            hidden,
            intermediate: file.intermediate_size,
            layers: file.num_hidden_layers,
            heads,
            kv_heads,
            head_size,
            max_positions: file.max_position_embeddings,
            epsilon: file.rms_norm_eps,
            is_tied: file.tie_word_embeddings.unwrap_or(false),
            frequencies: frequencies(&file, head_size)?,
        })
    }

    /// The sizes of one rank's share of each layer.
    pub fn split(&self, ranks: usize) -> Result<Self> {
        let Self { heads, kv_heads, intermediate, .. } = *self;
        ensure!(
            ranks > 0 && kv_heads % ranks == 0 && intermediate % ranks == 0,
            "{ranks} ranks cannot share {kv_heads} key-value heads and {intermediate} MLP units"
        );
        let [heads, kv_heads, intermediate] = [heads, kv_heads, intermediate].map(|n| n / ranks);
        Ok(Self { heads, kv_heads, intermediate, ..self.clone() })
    }
}

fn frequencies(file: &File, head_size: usize) -> Result<Vec<f32>> {
    let rope = file.rope_scaling.as_ref().or(file.rope_parameters.as_ref()).unwrap_or(&Value::Null);
    let theta = rope["rope_theta"].as_f64().map_or(file.rope_theta.unwrap_or(1e4), |x| x as f32);
    let scaling = match rope["rope_type"].as_str().or(rope["type"].as_str()) {
        None | Some("default") => None,
        Some("llama3") => Some(Llama3::deserialize(rope)?),
        Some(other) => bail!("rope scaling {other:?} is not supported, only \"llama3\""),
    };
    let frequency = |pair: usize| {
        let plain = 1.0 / theta.powf((2 * pair) as f32 / head_size as f32);
        let Some(scaling) = &scaling else { return plain };
        let turns = scaling.original_max_position_embeddings * plain / TAU;
        let band = scaling.high_freq_factor - scaling.low_freq_factor;
        let kept = ((turns - scaling.low_freq_factor) / band).clamp(0.0, 1.0);
        plain * (kept + (1.0 - kept) / scaling.factor)
    };
    let all: Vec<f32> = (0..head_size / 2).map(frequency).collect();
    ensure!(all.iter().all(|f| f.is_normal()), "rope_theta {theta} or its scaling is out of range");
    Ok(all)
}
