//! Following the headers that are named through macros, as CUTLASS, Thrust and libcu++ name theirs.

use std::collections::BTreeSet;

use super::macros::{self, Macros, Token};
use super::scan::{self, Directive, HeaderName, Operand};
use super::walk::{Operator, Walk};

/// A header that a macro names may define the macro that names the next. This is the longest such
/// chain that is followed.
const ROUND_LIMIT: usize = 32;
/// The most wrappers of `__has_include` that are followed. Each costs a pass over all the text.
const WRAPPER_LIMIT: usize = 16;

/// An `#include` whose operand is not a plain name.
struct Site {
    node: usize,
    directive: Directive,
    /// `None` if the operand cannot be read.
    operand: Option<Vec<Token>>,
    followed: BTreeSet<HeaderName>,
    /// Whether the last expansion may have missed a name.
    is_unknown: bool,
}

impl Walk<'_> {
    /// Visits every header that the program may reach.
    pub(super) fn run(&mut self) {
        let mut macros = Macros::default();
        for definition in &self.job.search.definitions {
            // `-DNAME` defines the macro as 1.
            let (name, body) = definition.split_once('=').unwrap_or((definition, "1"));
            macros.define(&format!("{name} {body}"));
        }
        let mut sites = Vec::new();
        // How many nodes have had their macros read.
        let mut read = 0;
        for _ in 0..ROUND_LIMIT {
            self.visit_new_nodes();
            // Most programs name no header through a macro, and their macros are never read.
            if self.nodes.iter().any(|node| node.has_computed_include) {
                for index in read..self.nodes.len() {
                    let text = scan::spliced(&self.nodes[index].text);
                    macros.read(&text);
                    if self.nodes[index].has_computed_include {
                        sites.extend(sites_in(index, &text));
                    }
                }
                read = self.nodes.len();
            }
            let known = self.nodes.len();
            for site in &mut sites {
                self.follow_site(site, &macros);
            }
            self.follow_questions();
            if self.nodes.len() == known {
                if let Some(site) = sites.iter().find(|site| site.is_unknown) {
                    self.note_unknown_header(site.node);
                }
                return;
            }
        }
        self.visit_new_nodes();
        self.note_unknown_header(0);
    }

    fn follow_site(&mut self, site: &mut Site, macros: &Macros) {
        let names = site.operand.as_ref().and_then(|operand| macros.header_names(operand));
        site.is_unknown = names.is_none();
        for name in names.into_iter().flatten() {
            if !site.followed.insert(name.clone()) {
                continue;
            }
            if let Some(target) = self.follow(site.node, site.directive, &name) {
                self.computed.push((name.text, target));
            }
        }
    }

    /// Looks for each header that `__has_include` asks about, directly or through a macro such as
    /// libcu++'s `_CCCL_HAS_INCLUDE`.
    fn follow_questions(&mut self) {
        let mut next = 0;
        while let Some(Operator { name: operator, scanned }) = self.operators.get(next).cloned() {
            let count = self.nodes.len();
            for index in scanned..count {
                for mention in scan::questions(&self.nodes[index].text, &operator) {
                    match mention.operand {
                        Operand::Name(name) => {
                            self.follow(index, mention.directive, &name.header);
                        }
                        Operand::ParameterOf(wrapper) if self.add_operator(&wrapper) => {}
                        // The toolkit asks only about what it goes on to include by name.
                        _ if !self.nodes[index].provider.is_users() => {}
                        _ => self.note_unknown_header(index),
                    }
                }
            }
            self.operators[next].scanned = count;
            next += 1;
        }
    }

    /// False if there are too many operators already.
    fn add_operator(&mut self, name: &str) -> bool {
        if self.operators.iter().any(|known| known.name == name) {
            return true;
        }
        let has_room = self.operators.len() < WRAPPER_LIMIT;
        if has_room {
            self.operators.push(Operator { name: name.into(), scanned: 0 });
        }
        has_room
    }
}

/// The sites in the spliced `text` of a node.
fn sites_in(node: usize, text: &str) -> Vec<Site> {
    let site = |mention: scan::Mention| match mention.operand {
        Operand::Computed(start) => Some(Site {
            node,
            directive: mention.directive,
            operand: macros::operand(&text[start..]),
            followed: BTreeSet::new(),
            is_unknown: false,
        }),
        _ => None,
    };
    scan::includes(text.as_bytes()).into_iter().filter_map(site).collect()
}
