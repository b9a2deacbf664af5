//! A Hugging Face checkpoint folder, mapped into memory and checked against its config.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use serde::Deserialize;

use crate::config::Config;

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// Maps `model.safetensors`, or else the shards that its index names.
pub fn map_files(folder: &Path) -> Result<BTreeMap<String, Mmap>> {
    let mut names = BTreeSet::from(["model.safetensors".to_owned()]);
    let index = folder.join("model.safetensors.index.json");
    if index.exists() && !folder.join("model.safetensors").exists() {
        let index: Index = serde_json::from_slice(&fs::read(&index)?)
            .with_context(|| format!("reading {}", index.display()))?;
        names = index.weight_map.into_values().collect();
    }
    let map = |name: String| {
        let path = folder.join(&name);
        // SAFETY: nobody changes a checkpoint while it is being loaded.
        let map = File::open(&path).and_then(|file| unsafe { Mmap::map(&file) });
        Ok((name, map.with_context(|| format!("opening {}", path.display()))?))
    };
    names.into_iter().map(map).collect()
}

/// The bf16 tensors that the config calls for, each with the right shape.
pub struct Checkpoint<'a> {
    pub config: Config,
    tensors: BTreeMap<String, TensorView<'a>>,
}

impl<'a> Checkpoint<'a> {
    pub fn new(config: Config, files: &'a BTreeMap<String, Mmap>) -> Result<Self> {
        let mut found = BTreeMap::new();
        for (name, bytes) in files {
            let file =
                SafeTensors::deserialize(bytes).with_context(|| format!("reading {name}"))?;
            found.extend(file.tensors());
        }
        let mut tensors = BTreeMap::new();
        let mut take = |name: &str, shape: &[usize]| {
            let key = format!("{name}.weight");
            let tensor = found.remove(&key).with_context(|| format!("{key} is missing"))?;
            let (dtype, has) = (tensor.dtype(), tensor.shape());
            ensure!(dtype == Dtype::BF16, "{key} is {dtype:?}, and only BF16 is supported");
            ensure!(has == shape, "{key} has the shape {has:?}, but config.json gives {shape:?}");
            tensors.insert(name.to_owned(), tensor);
            Ok(())
        };
        let Config { vocabulary, hidden, intermediate, .. } = config;
        let [queries, keys] = [config.heads, config.kv_heads].map(|n| n * config.head_size);
        take("model.embed_tokens", &[vocabulary, hidden])?;
        take("model.norm", &[hidden])?;
        if !config.is_tied {
            take("lm_head", &[vocabulary, hidden])?;
        }
        for layer in 0..config.layers {
            for (name, shape) in [
                ("input_layernorm", &[hidden][..]),
                ("self_attn.q_proj", &[queries, hidden]),
                ("self_attn.k_proj", &[keys, hidden]),
                ("self_attn.v_proj", &[keys, hidden]),
                ("self_attn.o_proj", &[hidden, queries]),
                ("post_attention_layernorm", &[hidden]),
                ("mlp.gate_proj", &[intermediate, hidden]),
                ("mlp.up_proj", &[intermediate, hidden]),
                ("mlp.down_proj", &[hidden, intermediate]),
            ] {
                take(&format!("model.layers.{layer}.{name}"), shape)?;
            }
        }
        // Some checkpoints also hold what follows from the rest.
        let embedding = tensors["model.embed_tokens"].data();
        found.retain(|name, tensor| name != "lm_head.weight" || tensor.data() != embedding);
        if let Some(name) = found.keys().find(|name| !name.ends_with("rotary_emb.inv_freq")) {
            bail!("{name} is not part of the model that config.json describes");
        }
        Ok(Self { config, tensors })
    }

    /// The bytes of one of `ranks` equal blocks of a tensor's rows.
    pub fn rows(&self, name: &str, rank: usize, ranks: usize) -> &'a [u8] {
        block(self.tensors[name].data(), rank, ranks)
    }

    /// The bytes of one of `ranks` equal blocks of a matrix's columns, row by row.
    pub fn columns(&self, name: &str, rank: usize, ranks: usize) -> Vec<&'a [u8]> {
        let tensor = &self.tensors[name];
        let rows = tensor.data().chunks(tensor.data().len() / tensor.shape()[0]);
        rows.map(|row| block(row, rank, ranks)).collect()
    }
}

fn block(bytes: &[u8], rank: usize, ranks: usize) -> &[u8] {
    let len = bytes.len() / ranks;
    &bytes[rank * len..][..len]
}
