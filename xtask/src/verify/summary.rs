//! Prints what was checked.

use std::collections::{BTreeMap, BTreeSet};

use super::findings::{Examined, Findings};
use crate::api::Aspect;
use crate::compiler::Compiler;
use crate::known;
use crate::libraries;
use crate::module::Module;

pub fn print(examined: &[Examined<'_>], compilers: &[Compiler], findings: &Findings) {
    print_differences(findings);
    println!(
        "\n{:14}{:>10}{:>9}{:>8}{:>11}  versions",
        "module", "functions", "records", "fields", "constants"
    );
    for module in Module::all() {
        let own: Vec<_> = examined.iter().filter(|one| Module::of(one.header) == module).collect();
        let versions: BTreeSet<_> = own.iter().map(|one| one.header.version).collect();
        let (Some(first), Some(last)) = (versions.first(), versions.last()) else { continue };
        let count = |aspect| {
            let asked = own.iter().flat_map(|one| &one.questions.asked);
            let items =
                asked.filter(|question| question.aspect == aspect).map(|question| &question.item);
            items.collect::<BTreeSet<_>>().len()
        };
        let [functions, records, fields, constants] =
            [Aspect::Signature, Aspect::Alignment, Aspect::Offset, Aspect::Value].map(count);
        println!(
            "{:14}{functions:10}{records:9}{fields:8}{constants:11}  {}, from {first} to {last}",
            module.path(),
            versions.len()
        );
    }
    println!("\n{:27}{:>8}  compiler", "target", "checks");
    for compiler in compilers {
        let own = examined.iter().filter(|one| one.compiler.target == compiler.target);
        let checks: usize = own.map(|one| one.answers.len()).sum();
        println!("{:27}{checks:8}  {}", compiler.target, compiler.name());
    }
    if compilers.len() == 1 {
        println!(
            "Other targets were not checked: install clang for aarch64 Linux and Windows MSVC."
        );
    }
    if let Some(newest) = examined.iter().rfind(|one| one.header.library == libraries::DRIVER) {
        print_batch_union(newest);
    }
}

fn print_differences(findings: &Findings) {
    println!("\nKnown differences between minors, where the bindings follow the newest:");
    for difference in known::DIFFERENCES {
        let met = difference.items.iter().filter(|item| findings.excused.contains(**item));
        match met.copied().collect::<Vec<_>>()[..] {
            [] => {}
            [first, _, _, ref rest @ ..] => {
                println!("  {first} and {} more: {}", rest.len() + 2, difference.reason)
            }
            ref few => println!("  {}: {}", few.join(", "), difference.reason),
        }
    }
}

fn print_batch_union(examined: &Examined<'_>) {
    let answers: Vec<_> = examined.questions.asked.iter().zip(&examined.answers).collect();
    let about = |item: &str, aspect| {
        let answer =
            answers.iter().find(|(question, _)| question.item == item && question.aspect == aspect);
        answer.map_or(0, |(_, answer)| **answer)
    };
    // Each offset of the form `record.field`, by record.
    let mut offsets: BTreeMap<&str, Vec<(&str, i64)>> = BTreeMap::new();
    for &(question, &offset) in
        answers.iter().filter(|(question, _)| question.aspect == Aspect::Offset)
    {
        if let Some((record, field)) = question.item.split_once('.') {
            offsets.entry(record).or_default().push((field, offset));
        }
    }
    let union = "CUstreamBatchMemOpParams_union";
    let (size, align) = (about(union, Aspect::Size), about(union, Aspect::Alignment));
    println!("\nCUstreamBatchMemOpParams: {size} bytes, align {align}");
    for &(member, offset) in offsets.get(union).into_iter().flatten() {
        let item = format!("{union}.{member}");
        let ty = answers
            .iter()
            .find_map(|(question, _)| question.sides.as_ref().filter(|_| question.item == item));
        let fields = match ty.and_then(|(_, rust)| offsets.get(rust.as_str())) {
            Some(fields) => {
                fields.iter().map(|(field, at)| format!("{field} {}", offset + at)).collect()
            }
            None => vec![offset.to_string()],
        };
        println!("  {member:19}{}", fields.join(", "));
    }
}
