//! Reading NVRTC's log.

/// One error of the log.
pub(super) struct Diagnostic<'a> {
    pub(super) file: &'a str,
    pub(super) line: u32,
    pub(super) message: &'a str,
}

impl<'a> Diagnostic<'a> {
    /// Reads a line like `a.cu(3): error: message`, or `a.cu(3): catastrophic error: message`.
    fn parse(text: &'a str) -> Option<Self> {
        let (place, rest) = text.split_once("): ")?;
        let (file, line) = place.rsplit_once('(')?;
        let (severity, message) = rest.split_once(": ")?;
        // The source lines that the log quotes are indented.
        let is_error = severity.contains("error") && !text.starts_with(' ');
        is_error.then_some(Self { file, line: line.parse().ok()?, message })
    }

    /// The name in quotes that follows `words` in the message.
    pub(super) fn name_after(&self, words: &str) -> Option<&'a str> {
        self.message.split_once(words)?.1.strip_prefix(" \"")?.split('"').next()
    }

    /// The name, if the error is that an identifier is undefined.
    pub(super) fn undefined(&self) -> Option<&'a str> {
        self.name_after("identifier").filter(|_| self.message.ends_with("is undefined"))
    }
}

pub(super) fn errors(log: &str) -> impl Iterator<Item = Diagnostic<'_>> {
    log.lines().filter_map(Diagnostic::parse)
}

/// The header that NVRTC stopped at. That of an `-include` option has no place in a file.
pub(super) fn missing_header(log: &str) -> Option<&str> {
    let errors = log.lines().filter_map(|line| line.split_once("error: "));
    errors
        .filter_map(|(_, error)| error.split_once("not open source file \"")?.1.split('"').next())
        .next()
}
