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
        quoted_after(self.message, words)
    }

    /// The name, if the error is that an identifier is undefined.
    pub(super) fn undefined(&self) -> Option<&'a str> {
        self.name_after("identifier").filter(|_| self.message.ends_with("is undefined"))
    }
}

pub(super) fn errors(log: &str) -> impl Iterator<Item = Diagnostic<'_>> {
    log.lines().filter_map(Diagnostic::parse)
}

/// The header that NVRTC stopped at. This reads the log by itself, since the error for an `-include`
/// option has no place in a file, and so is no [`Diagnostic`].
pub(super) fn missing_header(log: &str) -> Option<&str> {
    log.lines().find_map(|line| {
        let (_, message) = line.split_once("error: ")?;
        quoted_after(message, "not open source file")
    })
}

fn quoted_after<'a>(message: &'a str, words: &str) -> Option<&'a str> {
    let (_, rest) = message.split_once(words)?;
    rest.strip_prefix(" \"")?.split('"').next()
}
