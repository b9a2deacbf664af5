//! What `verify --json` prints. docs/bindings.md describes it.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::findings::{Examined, Findings, Remarks};
use crate::module::Module;

pub fn report(examined: &[Examined<'_>], findings: &Findings) -> Value {
    let checked = examined.iter().map(|one| {
        json!({
            "module": Module::of(one.header).path(),
            "header": one.header.path().to_string_lossy(),
            "version": one.header.version.to_string(),
            "target": one.compiler.target,
            "checks": one.answers.len(),
        })
    });
    json!({
        "ok": findings.problems.is_empty(),
        "differences": list(&findings.problems),
        "notes": list(&findings.notes),
        "checked": checked.collect::<Value>(),
    })
}

fn list(remarks: &Remarks) -> Value {
    let entry = |(remark, places): (&String, &BTreeSet<String>)| {
        let (item, message) = remark.split_once(": ").unwrap_or(("", remark));
        json!({ "item": item, "message": message, "where": places })
    };
    remarks.iter().map(entry).collect()
}
