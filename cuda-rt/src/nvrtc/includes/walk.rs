//! The graph of all the headers that a program may reach.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::scan::{self, Directive, HeaderName, Name, Operand};
use super::{Files, Probe};
use crate::base::text;
use crate::nvrtc::job::Job;
use crate::nvrtc::{splice, standard};

/// Macros that differ from one compilation to the next.
const CLOCK_MACROS: [&str; 3] = ["__DATE__", "__TIME__", "__TIMESTAMP__"];

/// Before C++17 these trigraphs stand for `#` and `\`, so either can hide a directive.
const TRIGRAPHS: [&str; 2] = ["??=", "??/"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Provider {
    /// The source itself, or a header from `Program::header`.
    Given,
    Standard,
    UserFile,
    ToolkitFile,
}

impl Provider {
    pub(super) fn is_file(self) -> bool {
        matches!(self, Self::UserFile | Self::ToolkitFile)
    }

    pub(super) fn is_users(self) -> bool {
        matches!(self, Self::Given | Self::UserFile)
    }
}

/// The source, or one header.
pub(super) struct Node<'a> {
    /// What NVRTC knows the text by if it is in memory. For a file, that is its full path.
    pub(super) name: String,
    pub(super) provider: Provider,
    pub(super) text: Cow<'a, [u8]>,
    /// Whether NVRTC would reject or misread the file on disk.
    pub(super) is_misread: bool,
    pub(super) links: Vec<Link>,
    /// Whether the text has an `#include` whose operand is not a plain name.
    pub(super) has_computed_include: bool,
    /// Where its quoted includes are sought first.
    folder: PathBuf,
}

/// An `#include`, and the index of the node that it leads to.
pub(super) struct Link {
    pub(super) name: Name,
    pub(super) target: usize,
}

/// `__has_include`, or a macro that wraps it.
#[derive(Clone)]
pub(super) struct Operator {
    pub(super) name: String,
    /// How many nodes have been scanned for it.
    pub(super) scanned: usize,
}

pub(super) struct Walk<'a> {
    /// The first is the source itself.
    pub(super) nodes: Vec<Node<'a>>,
    /// The given and the standard headers, by name.
    pub(super) in_memory: HashMap<String, usize>,
    /// Each `-include` option's header, and its node.
    pub(super) pre_includes: Vec<(&'a str, usize)>,
    /// Each header that a macro may name, and its node.
    pub(super) computed: Vec<(String, usize)>,
    pub(super) operators: Vec<Operator>,
    pub(super) has_libcudacxx: bool,
    pub(super) job: &'a Job,
    user_folders: Vec<(&'a Path, Provider)>,
    toolkit: &'a [PathBuf],
    files: &'a mut Files,
    /// The files, by their folder's real path and their own name.
    on_disk: HashMap<(Vec<u8>, OsString), usize>,
    /// How many of the nodes have been scanned for `#include`s.
    visited: usize,
}

impl<'a> Walk<'a> {
    pub(super) fn new(job: &'a Job, toolkit: &'a [PathBuf], files: &'a mut Files) -> Self {
        files.users_paths.extend(job.search.folders.iter().cloned());
        let mut real = |folder: &Path| files.ask(Probe::RealPath, folder).map(<[u8]>::to_vec);
        let user_folders = job.search.folders.iter().map(|folder| {
            let own = real(folder);
            let is_toolkit = toolkit.iter().any(|other| real(other) == own);
            (&**folder, if is_toolkit { Provider::ToolkitFile } else { Provider::UserFile })
        });
        let mut walk = Self {
            nodes: Vec::new(),
            in_memory: HashMap::new(),
            pre_includes: Vec::new(),
            computed: Vec::new(),
            operators: vec![Operator { name: "__has_include".into(), scanned: 0 }],
            has_libcudacxx: false,
            job,
            user_folders: user_folders.collect(),
            toolkit,
            files,
            on_disk: HashMap::new(),
            visited: 0,
        };
        walk.add(String::new(), Path::new(&job.name), Provider::Given, job.source[..].into());
        for (name, text) in &job.headers {
            let index = walk.add(name.clone(), Path::new(name), Provider::Given, text[..].into());
            walk.in_memory.insert(name.clone(), index);
        }
        for name in &job.search.pre_includes {
            walk.add_pre_include(name, Some((Path::new(""), Provider::UserFile)));
        }
        for text in &job.options {
            walk.check_clock(text);
            if text.contains("__has_include") {
                walk.files.note_gap(|| format!("the option {text} asks about a header"));
            }
        }
        walk
    }

    /// Visits every node that is new, and those that their plain `#include`s lead to.
    pub(super) fn visit_new_nodes(&mut self) {
        while self.visited < self.nodes.len() {
            self.visit(self.visited);
            self.visited += 1;
        }
    }

    pub(super) fn add_pre_include(&mut self, name: &'a str, beside: Option<(&Path, Provider)>) {
        if let Some(target) = self.resolve(name, beside) {
            self.pre_includes.push((name, target));
        }
    }

    pub(super) fn add_standard(&mut self, name: &str) -> Option<usize> {
        if !self.in_memory.contains_key(name) {
            let text = standard::text(name)?.into_bytes().into();
            let index = self.add(name.into(), Path::new(name), Provider::Standard, text);
            self.in_memory.insert(name.into(), index);
        }
        self.in_memory.get(name).copied()
    }

    fn add(&mut self, name: String, path: &Path, provider: Provider, text: Cow<'a, [u8]>) -> usize {
        let folder = path.parent().unwrap_or(path).into();
        self.nodes.push(Node {
            name,
            provider,
            text,
            is_misread: false,
            links: Vec::new(),
            has_computed_include: false,
            folder,
        });
        self.nodes.len() - 1
    }

    fn visit(&mut self, index: usize) {
        if self.nodes[index].provider.is_users() && self.job.is_cached {
            let text = &self.nodes[index].text;
            let spliced = scan::spliced(text);
            let is_hidden_by_splice = plain_names(spliced.as_bytes()) != plain_names(text);
            let has_trigraph = TRIGRAPHS.iter().any(|trigraph| spliced.contains(trigraph));
            if is_hidden_by_splice || has_trigraph {
                self.note_unknown_header(index);
            }
            self.check_clock(&spliced);
        }
        for mention in scan::includes(&self.nodes[index].text) {
            let Operand::Name(name) = mention.operand else {
                // `note_found` follows the only such `#include` in our own headers.
                let node = &mut self.nodes[index];
                node.has_computed_include = node.provider != Provider::Standard;
                continue;
            };
            if let Some(target) = self.follow(index, mention.directive, &name.header) {
                self.nodes[index].links.push(Link { name, target });
            }
        }
    }

    /// Looks for a header that node `index` names. Gives its node if that is known for certain.
    pub(super) fn follow(
        &mut self,
        index: usize,
        directive: Directive,
        name: &HeaderName,
    ) -> Option<usize> {
        let node = &self.nodes[index];
        let folder = node.folder.clone();
        let provider =
            if node.provider.is_users() { Provider::UserFile } else { Provider::ToolkitFile };
        let beside = (&*folder, provider);
        if directive == Directive::IncludeNext {
            for (folder, provider) in self.folders().chain([beside]) {
                self.open(folder, &name.text, provider);
            }
            return None;
        }
        let looks_beside = name.is_quoted && self.job.search.looks_beside;
        self.resolve(&name.text, looks_beside.then_some(beside))
    }

    pub(super) fn note_unknown_header(&mut self, index: usize) {
        let file = if index == 0 { "the source" } else { &self.nodes[index].name };
        self.files.note_gap(|| format!("{file} names a header in a way that cannot be followed"));
    }

    fn check_clock(&mut self, text: &str) {
        if let Some(name) = CLOCK_MACROS.iter().find(|&name| text.contains(name)) {
            self.files.note_gap(|| format!("it uses {name}"));
        }
    }

    /// The `-I` folders, in order.
    fn folders<'b>(&self) -> impl Iterator<Item = (&'b Path, Provider)> + use<'a, 'b>
    where
        'a: 'b,
    {
        let toolkit = self.toolkit.iter().map(|folder| (&**folder, Provider::ToolkitFile));
        self.user_folders.clone().into_iter().chain(toolkit)
    }

    /// The node that a name leads to, if any.
    fn resolve(&mut self, name: &str, beside: Option<(&Path, Provider)>) -> Option<usize> {
        if self.job.headers.contains_key(name) {
            return self.in_memory.get(name).copied();
        }
        if Path::new(name).is_absolute() {
            return self.open(Path::new(""), name, Provider::UserFile);
        }
        let mut folders = beside.into_iter().chain(self.folders());
        // The standard headers come after these folders, and before the toolkit's.
        let own = usize::from(beside.is_some()) + self.user_folders.len();
        let mut open = |(folder, provider)| self.open(folder, name, provider);
        if let Some(found) = folders.by_ref().take(own).find_map(&mut open) {
            self.note_found(name);
            return Some(found);
        }
        if !standard::exists(name) {
            let found = folders.find_map(open)?;
            self.note_found(name);
            return Some(found);
        }
        // A program may ask `__has_include(<tuple>)`, and do without.
        if standard::is_forwarded(name) {
            let target = format!("cuda/std/{name}");
            if !self
                .folders()
                .any(|(folder, provider)| self.find(folder, &target, provider).is_some())
            {
                return None;
            }
        }
        self.add_standard(name)
    }

    /// Once a header of libcu++ has been found, our `stdint.h` includes one too.
    fn note_found(&mut self, name: &str) {
        if name.starts_with("cuda/std/") && !self.has_libcudacxx {
            let mut folders = self.folders();
            let stdint = folders.find_map(|(folder, provider)| {
                self.open(folder, standard::LIBCUDACXX_STDINT, provider)
            });
            if let Some(node) = stdint {
                self.computed.push((standard::LIBCUDACXX_STDINT.into(), node));
                self.has_libcudacxx = true;
            }
        }
    }

    /// The path of the file `name` in `folder`, if it is there.
    fn find(&mut self, folder: &Path, name: &str, provider: Provider) -> Option<PathBuf> {
        let path = folder.join(name);
        if provider == Provider::UserFile {
            self.files.users_paths.insert(path.clone());
        }
        // One answer about `cuda` saves hundreds about the files that would be in it.
        if let Some((first, _)) = name.split_once('/')
            && !first.is_empty()
        {
            self.files.ask(Probe::RealPath, folder.join(first))?;
        }
        self.files.ask(Probe::Stamp, &path).is_some().then_some(path)
    }

    /// The node of the file `name` in `folder`, which is added if it is new.
    fn open(&mut self, folder: &Path, name: &str, provider: Provider) -> Option<usize> {
        let path = self.find(folder, name, provider)?;
        let real_folder = self.files.ask(Probe::RealPath, Path::new(".").join(path.parent()?))?;
        let identity = (real_folder.to_vec(), path.file_name()?.into());
        let mut bytes = None;
        if provider == Provider::UserFile {
            // The cache needs the contents under each path that leads to the file.
            bytes = self.files.ask(Probe::Contents, &path).map(Cow::from);
        }
        if let Some(&index) = self.on_disk.get(&identity) {
            return Some(index);
        }
        if provider != Provider::UserFile {
            bytes = Probe::Contents.ask(&path).map(Cow::from);
        }
        let full_name = includable_name(&path);
        let contents = match bytes.and_then(|bytes| readable(&bytes, provider)) {
            Some(contents) if full_name.is_some() => contents,
            _ => {
                self.files.note_gap(|| format!("{} cannot be followed", path.display()));
                Readable::default()
            }
        };
        let name = full_name.unwrap_or_else(|| name.into());
        let index = self.add(name, &path, provider, contents.text.into());
        self.nodes[index].is_misread = contents.is_misread;
        self.on_disk.insert(identity, index);
        Some(index)
    }
}

/// For each `#include` and `__has_include` in `text`, the header's name if that is written plainly.
fn plain_names(text: &[u8]) -> Vec<Option<HeaderName>> {
    let mentions = scan::includes(text).into_iter().chain(scan::questions(text, "__has_include"));
    let plain_name = |mention: scan::Mention| match mention.operand {
        Operand::Name(name) => Some(name.header),
        _ => None,
    };
    mentions.map(plain_name).collect()
}

/// The full path of a file, if an `#include` can spell it.
fn includable_name(path: &Path) -> Option<String> {
    let name = std::path::absolute(path).ok()?.into_os_string().into_string().ok()?;
    if name.contains(['"', '\n']) { None } else { Some(name) }
}

/// What NVRTC should see of a file.
#[derive(Default)]
struct Readable {
    text: Vec<u8>,
    /// NVRTC would not get that text if it read the file itself.
    is_misread: bool,
}

/// `None` if the bytes are not text.
fn readable(bytes: &[u8], provider: Provider) -> Option<Readable> {
    let text = text::clean(bytes).ok()?;
    if provider == Provider::ToolkitFile {
        return Some(Readable { text, is_misread: false });
    }
    if let Err(why) = splice::check(&text) {
        // The file may never be included, so the compiler is left to refuse it.
        return Some(Readable { text: format!("#error {why}\n").into(), is_misread: true });
    }
    let is_crlf = |at: usize| bytes[at..].starts_with(b"\r\n");
    let with_lf = (0..bytes.len()).filter(|&at| !is_crlf(at)).map(|at| &bytes[at]);
    let is_misread = text != bytes && !with_lf.eq(&text);
    Some(Readable { text, is_misread })
}
